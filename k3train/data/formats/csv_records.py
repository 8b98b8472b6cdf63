"""Reads CSV and TSV, a row at a time. Every cell is a string.

The parser is Python's, because it is strict: pyarrow's takes all that follows an unclosed quote for one cell.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from k3train.data.formats import records
from k3train.data.formats.decoding import DAMAGE, lines
from k3train.data.formats.records import BadRecord, Choose, Record, TooLarge

_MAX_LINES, _MAX_CELLS = 1_500_000, 2**18  # of a row. A book of 60 MB has about 1,200,000 lines.
_QUOTING = "Put a cell that holds quotes, separators or line ends in quotes, and double those inside it."
_AMBIGUOUS = (
    "a cell starts with a quote that a later line closes, and each of these lines has the header's number of "
    "tabs, so it cannot be known whether they are one row or several. Save the file as CSV or JSON Lines."
)


class _Layout(NamedTuple):
    separator: str
    first_line: int = 1
    spaced: bool = False  # a space follows each separator
    quoted: bool = True


class _Parser:
    """The rows that are not blank. `line` is where the latest begins."""

    def __init__(self, file: IO[str], layout: _Layout) -> None:
        self._file, self._layout = file, layout
        self.line, self._size, self._spanned, self._cells = layout.first_line, 0, 0, 0
        self._tabs: int | None = None

    def could_be_rows(self, width: int) -> bool:
        """Whether the latest has several lines, each of which would be a whole row of TSV without quoting."""
        return self._spanned > 1 and self._tabs == width - 1

    def _count_cells(self, line: str) -> None:
        """The parser would make all of them first. A row's later lines start inside quotes."""
        separator, spaces = re.escape(self._layout.separator), " *" * self._layout.spaced
        quotes = f'(?:{spaces}"[^"]*+(?:""[^"]*+)*+)?' * self._layout.quoted
        cells = re.finditer(f"{quotes}[^{separator}]*+({separator})?", '"' * (self._spanned > 1) + line)
        self._cells += sum(bool(cell.lastindex) for cell in itertools.islice(cells, _MAX_CELLS))
        if self._cells >= _MAX_CELLS:
            raise TooLarge("cells", _MAX_CELLS)

    def _lines(self) -> Iterator[str]:
        self._file.seek(0)
        for line in itertools.islice(lines(self._file), self._layout.first_line - 1, None):
            if line is None or (size := self._size + len(line)) > records.MAX_RECORD:
                raise TooLarge
            self._size, self._spanned = size, self._spanned + 1
            if self._spanned == 1:
                self._tabs = line.count("\t") if self._layout.separator == "\t" else None
            elif self._spanned > _MAX_LINES:
                raise TooLarge("lines", _MAX_LINES)
            elif self._tabs is not None and line != "\n" and line.count("\t") != self._tabs:
                self._tabs = None
            if size > _MAX_CELLS and (self._spanned == 1 or ('"' in line and '"' in line.replace('""', ""))):
                self._count_cells(line)
            yield line

    def __iter__(self) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD))
        reader = csv.reader(
            self._lines(),
            delimiter=self._layout.separator,
            skipinitialspace=self._layout.spaced,
            quoting=csv.QUOTE_MINIMAL if self._layout.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        for cells in reader:
            if any(map(str.strip, cells)):
                yield cells
            self.line, self._size, self._spanned, self._cells = self.line + self._spanned, 0, 0, 0


def _is_quoted(rows: _Parser) -> bool:
    """TSV is written with CSV's quotes, or with none. Only the second kind has cells like `"No," I said`."""
    try:
        for _ in rows:
            pass
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def _layout(file: IO[str], usual_separator: str) -> _Layout:
    """The header shows it. A spreadsheet's separator depends on the user's language."""
    header = file.read(2**16).lstrip("\n").partition("\n")[0]
    if header[:-1] == "sep=":
        return _Layout(header[-1], first_line=2)
    unquoted = "x".join(header.split('"')[::2])
    separator = max(usual_separator + ",;\t|", key=unquoted.count)
    return _Layout(separator, spaced=0 < unquoted.count(separator) == unquoted.count(separator + " "))


def _records(rows: _Parser, choose: Choose) -> Iterator[Record | BadRecord]:
    following = iter(rows)
    if not (names := [name.strip() for name in next(following, [])]):
        return
    lowered = [name.lower() for name in names]
    if isinstance(choose(names), BadRecord) and not isinstance(choose(lowered), BadRecord):
        names = lowered
    if isinstance(columns := records.chosen(names, choose), BadRecord):
        if records.first_invalid("".join(names)) is not None:
            columns = records.not_unicode("").ending_the_file()
        yield columns._replace(place=f"line {rows.line} (the header)")
        return
    blank, places = dict.fromkeys(names), {name: names.index(name) for name in columns.names}
    needed = max(number for number, name in enumerate(names, 1) if name or name in places)
    for cells in following:
        if rows.could_be_rows(len(names)):
            yield BadRecord(f"line {rows.line}", _AMBIGUOUS, ends_file=True)
            return
        if len(cells) < needed or any(cells[len(names) :]):
            problem = f"the header has {len(names)} cells, and this row {len(cells)}. {_QUOTING}"
            yield BadRecord(f"line {rows.line}", problem)
        else:
            yield Record(f"line {rows.line}", blank | {name: cells[at] for name, at in places.items()})


def read_csv(file: IO[str], usual_separator: str, choose: Choose) -> Iterator[Record | BadRecord]:
    rows = _Parser(file, layout := _layout(file, usual_separator))
    try:
        if layout.separator == "\t":
            rows = _Parser(file, layout._replace(quoted=_is_quoted(rows)))
        yield from _records(rows, choose)
    except TooLarge as error:
        problem = records.too_long("", *error.args).problem
        yield BadRecord(
            f"line {rows.line}", f"an unclosed quote, or {problem}", ends_file=True, oversized=True
        )
    except csv.Error as error:
        cause = "is never closed" if "end of data" in str(error) else "is closed in the middle of a cell"
        yield BadRecord(f"line {rows.line}", f"a quote {cause}. {_QUOTING}", ends_file=True)
    except DAMAGE as error:
        yield records.damaged(f"line {rows.line}", error)
