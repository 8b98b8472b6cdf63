"""Opens a file, and hands it to the one reader that its format has."""

import abc
import contextlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Generic, TypeVar

from k3train import storage
from k3train.data.formats import records
from k3train.data.formats.csv_records import read_csv
from k3train.data.formats.decoding import DAMAGE, as_text, decompress, peek
from k3train.data.formats.files import InputFile
from k3train.data.formats.json_records import read_json, text_head
from k3train.data.formats.records import BadRecord, Columns, Record

FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines"), "JSON Lines"),
    **dict.fromkeys(("parquet", "pq", "parq"), "Parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "Arrow"),
    **dict.fromkeys(("tar", "tgz"), "WebDataset"),
    "json": "JSON",
    "csv": "CSV",
    "tsv": "TSV",
}
ARCHIVE = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_SIGNATURES = {b"PAR1\x15": "Parquet", b"ARROW1\0\0": "Arrow", b"\xff\xff\xff\xff": "Arrow"}

Item = TypeVar("Item")


def suffix_of(path: str) -> str:
    """In lower case, without its dot, and before that of any compression."""
    return os.path.splitext(ARCHIVE.sub("", path.lower()))[1][1:]


def format_of(path: str) -> str:
    return FORMATS.get(suffix_of(path), "text")


class Reader(abc.ABC, Generic[Item]):
    """Iterates over a file's records. A subclass says what one use of files, such as chat, makes of them.

    A file that cannot be read ends with a `BadRecord` record. An oversized one ends it too, unless `read_on`.
    """

    def __init__(self, file: InputFile, read_on: bool = False) -> None:
        self.file, self._read_on = file, read_on
        self._raw: IO[bytes] | None = None

    @abc.abstractmethod
    def choose(self, names: list[str]) -> Columns | BadRecord:
        """Which columns of a table to read."""

    def convert(self, record: Record) -> Any:
        """What a JSON value or a table's row gives."""
        return record

    @abc.abstractmethod
    def is_json(self, head: str) -> bool:
        """Whether a file whose name gives no format, and whose text starts so, holds JSON records."""

    @abc.abstractmethod
    def read_plain(self, text: io.TextIOWrapper) -> Iterator[Item | BadRecord]:
        """What a file gives that has none of the formats."""

    @abc.abstractmethod
    def read_tar(self, content: IO[bytes]) -> Iterator[Item | BadRecord]:
        """What a WebDataset gives."""

    def bytes_read(self) -> int:
        """How far into the file as stored the reader is, for progress bars."""
        if self._raw is None:
            return 0
        return self.file.size if self._raw.closed else self._raw.tell()

    def _table(
        self, kind: str, content: IO[bytes], stack: contextlib.ExitStack
    ) -> Iterator[Record | BadRecord]:
        from k3train.data.formats.table_records import read_table

        # Parquet is read from its end, which a compressed stream cannot seek cheaply, and Arrow is mapped.
        if content is not self._raw or (kind == "Arrow" and not isinstance(content, io.BufferedReader)):
            stream, content = content, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(stream, content)
            content.seek(0)
        return read_table(kind, content, self.choose)

    def _records(self, stack: contextlib.ExitStack) -> Iterator[Item | BadRecord]:
        self._raw = stack.enter_context(self.file.open())
        if not self.file.size and ARCHIVE.search(self.file.path.lower()):
            # What a failed download leaves: even an archive of nothing has a header.
            raise EOFError("it has no bytes")
        content = stack.enter_context(decompress(self._raw))
        head = peek(content, 8)
        signed = (kind for signature, kind in _SIGNATURES.items() if head.startswith(signature))
        kind = next(signed, format_of(self.file.path))
        if kind == "WebDataset":
            return self.read_tar(content)
        if kind in ("Parquet", "Arrow"):
            found = self._table(kind, content, stack)
        else:
            text = stack.enter_context(as_text(content))
            if kind == "text" and not self.is_json(text_head(text)):
                return self.read_plain(text)
            if kind in ("CSV", "TSV"):
                found = read_csv(text, "," if kind == "CSV" else "\t", self.choose)
            else:
                found = read_json(text, named_as_lines=kind == "JSON Lines")
        return (record if isinstance(record, BadRecord) else self.convert(record) for record in found)

    def __iter__(self) -> Iterator[Item | BadRecord]:
        try:
            with contextlib.ExitStack() as stack:
                for record in self._records(stack):
                    if isinstance(record, BadRecord) and record.oversized and not self._read_on:
                        yield record.ending_the_file()
                        return
                    yield record
        except Exception as error:  # Each storage client has its own family of exceptions.
            if isinstance(fault := storage.fault(self.file.path, error), storage.Unavailable):
                raise fault from error
            if not isinstance(error, DAMAGE):
                raise
            yield records.damaged("", error)
