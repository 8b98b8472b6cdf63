"""Reads CSV and TSV, a row at a time. Every cell is a string.

The parser is Python's, because it is strict: pyarrow's takes all that follows an unclosed quote for one cell.
"""

import csv
import itertools
from collections.abc import Iterator
from typing import IO

from k3train.data import records
from k3train.data.decoding import DAMAGE, lines
from k3train.data.records import Bad, Choose, Found

_QUOTING = "Put a cell that holds quotes, separators or line ends in quotes, and double those inside it."


class _Rows:
    """The rows that are not blank. `line` is where the latest begins."""

    def __init__(self, file: IO[str], separator: str, quoted: bool, first_line: int) -> None:
        self._file, self._separator, self._quoted = file, separator, quoted
        self.line, self._skipped, self._size = first_line, first_line - 1, 0

    def _lines(self) -> Iterator[str]:
        self._file.seek(0)
        for line in itertools.islice(lines(self._file), self._skipped, None):
            if line is None or (size := self._size + len(line)) > records.MAX_RECORD:
                raise OverflowError
            self._size = size
            yield line

    def __iter__(self) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD))
        quoting = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        reader = csv.reader(self._lines(), delimiter=self._separator, quoting=quoting, strict=True)  # type: ignore[arg-type]
        for cells in reader:
            if any(map(str.strip, cells)):
                yield cells
            self.line, self._size = self._skipped + reader.line_num + 1, 0


def _is_quoted(rows: _Rows) -> bool:
    """TSV is written with CSV's quotes, or with none. Only the second kind has cells like `"No," I said`."""
    try:
        for _ in rows:
            pass
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def _separator(file: IO[str], usual: str) -> tuple[str, int]:
    """That of the header, and the line where the table starts. Spreadsheets' depends on the language."""
    header = file.read(2**16).lstrip("\n").partition("\n")[0]
    if header[:-1] == "sep=":
        return header[-1], 2
    unquoted = "".join(header.split('"')[::2])
    return max(usual + ",;\t|", key=unquoted.count), 1


def _found(rows: _Rows, choose: Choose) -> Iterator[Found | Bad]:
    following = iter(rows)
    if not (names := [name.strip() for name in next(following, [])]):
        return
    if isinstance(columns := records.chosen(names, choose), Bad):
        if records.first_invalid("".join(names)) is not None:
            columns = records.not_unicode("").ending_the_file()
        yield columns._replace(place=f"line {rows.line} (the header)")
        return
    blank, places = dict.fromkeys(names), {name: names.index(name) for name in columns.names}
    needed = max(number for number, name in enumerate(names, 1) if name or name in places)
    for cells in following:
        if len(cells) < needed or any(cells[len(names) :]):
            problem = f"the header has {len(names)} cells, and this row {len(cells)}. {_QUOTING}"
            yield Bad(f"line {rows.line}", problem)
        else:
            yield Found(f"line {rows.line}", blank | {name: cells[at] for name, at in places.items()})


def read_csv(file: IO[str], usual_separator: str, choose: Choose) -> Iterator[Found | Bad]:
    separator, first_line = _separator(file, usual_separator)
    rows = _Rows(file, separator, True, first_line)
    try:
        if separator == "\t":
            rows = _Rows(file, separator, _is_quoted(rows), first_line)
        yield from _found(rows, choose)
    except OverflowError:
        problem = records.too_long("").problem
        yield Bad(f"line {rows.line}", f"an unclosed quote, or {problem}", ends_file=True, oversized=True)
    except csv.Error as error:
        cause = "is never closed" if "end of data" in str(error) else "is closed in the middle of a cell"
        yield Bad(f"line {rows.line}", f"a quote {cause}. {_QUOTING}", ends_file=True)
    except DAMAGE as error:
        yield records.damaged(f"line {rows.line}", error)
