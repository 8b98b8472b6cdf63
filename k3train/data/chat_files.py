"""The whole records of a JSON, JSON Lines or Parquet file, each with its place in the file."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from k3train.data import records
from k3train.data.decoding import DAMAGE, as_text, decompress, peek
from k3train.data.files import InputFile
from k3train.data.json_records import BLANK, Scanner, malformed
from k3train.data.readers import ARCHIVE, format_of
from k3train.data.records import Bad

_NOT_CHAT = (
    "not JSON or Parquet, so it holds no conversations. Leave it out, with a glob if it is in a folder; or, "
    "to train on plain documents, set data.format=text."
)


class Found(NamedTuple):
    place: str
    value: Any


def _lines(text: IO[str]) -> Iterator[Found | Bad]:
    for number, line in enumerate(text, 1):
        try:
            if line := line.strip(BLANK):
                yield Found(f"line {number}", json.loads(line))
        except (ValueError, RecursionError) as error:
            yield malformed(number, error)


def _values(text: IO[str]) -> Iterator[Found | Bad]:
    scanner = Scanner(text)
    try:
        while scanner.peek():
            if not scanner.accept("["):
                yield Found(f"line {scanner.line}", scanner.value())
                continue
            # An array is often a single line, so its records are numbered too.
            count = 0
            while not scanner.accept("]"):
                yield Found(f"line {scanner.line} (record {(count := count + 1)})", scanner.value())
                if not scanner.accept(",") and scanner.peek() != "]":
                    raise ValueError("Expecting ',' or ']'" if scanner.peek() else "the array is cut short")
    except OverflowError:
        yield records.too_long(f"line {scanner.line}").ending_the_file()
    except (ValueError, RecursionError) as error:
        yield malformed(scanner.line, error).ending_the_file()


def _json(text: IO[str], kind: str) -> Iterator[Found | Bad]:
    first = next((line for line in text if line.strip(BLANK)), "").strip(BLANK)
    text.seek(0)
    if first.startswith("[") or first == "{" or (kind == "JSON" and not first.endswith("}")):
        yield from _values(text)
    elif first.startswith("{") or kind == "JSON Lines":
        yield from _lines(text)
    elif first:
        yield Bad("", _NOT_CHAT, ends_file=True)


def _parquet(content: IO[bytes]) -> Iterator[Found | Bad]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(content.read()), page_checksum_verification=True)
        rows = (row for batch in table.iter_batches(256, use_threads=False) for row in batch.to_pylist())
        yield from (Found(f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        yield records.damaged("", error)


def read_records(file: InputFile) -> Iterator[Found | Bad]:
    """A file that cannot be read to its end ends with a `Bad` record."""
    kind = format_of(file.path)
    try:
        if not file.size and ARCHIVE.search(file.path.lower()):
            raise EOFError("it has no bytes")
        with contextlib.ExitStack() as stack:
            content = stack.enter_context(decompress(stack.enter_context(file.open())))
            if kind == "Parquet" or peek(content, 5) == b"PAR1\x15":
                yield from _parquet(content)
            else:
                yield from _json(stack.enter_context(as_text(content)), kind)
    except DAMAGE as error:
        yield records.damaged("", error)
