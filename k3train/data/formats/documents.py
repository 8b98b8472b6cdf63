"""The documents of files, in batches and from any point on: records' texts and images, or plain text."""

import dataclasses
import enum
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from k3train.console import log
from k3train.data.formats import records
from k3train.data.formats.decoding import lines
from k3train.data.formats.files import InputFile
from k3train.data.formats.interleaved import FIELDS, PARALLEL_TEXTS, MediaRecord, file_reader, load, record_of
from k3train.data.formats.readers import Reader, suffix_of
from k3train.data.formats.records import BadRecord, Columns, Record
from k3train.data.formats.webdataset import read_tar
from k3train.data.threads import parallel_map
from k3train.errors import InputError

BATCH_CHARACTERS = 2**20
_SKIPS_SHOWN = 10
# A longer text file becomes several documents, so that it streams. Each ends with a line.
TEXT_DOCUMENT = 2**23

_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object", str: "a string"}
# An object that fills the first line, or that goes on beyond what is looked at.
_JSON_LINES = re.compile(r'\{[ \t]*"(.*\}[ \t\x1a]*(\n|\Z)|.{4000,}\Z)')
_JSON = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BINARY = (
    "a binary file, or UTF-16 without a byte-order mark. Save it as UTF-8 or leave it out, with a glob if it "
    "is in a folder; give Megatron data by its own prefix."
)

ORIGINAL_HASH = "original_sha256"
"""The field of a record that was made from another document, with the hash of that one's text."""

_warned: list[str] = []


class Derived(str):
    """A text that is held out exactly when its original is."""

    original: str


class Origin(NamedTuple):
    path: str
    place: str  # such as "line 7" or "row 7"
    is_plain: bool = False  # a piece of a text file, whose place is its first line

    @property
    def where(self) -> str:
        """Fit to be written as UTF-8, whatever bytes the path has."""
        return ", ".join(filter(None, (self.path, self.place))).encode(errors="replace").decode()


def _warn_of_images(path: str) -> None:
    """Once in a process."""
    if not _warned:
        _warned.append(path)
        log.warning(
            "%s has images, and only its text is read. Images need model.vision, and are not kept by "
            "--text-only or by curation.",
            path,
        )


def _kind_of(value: Any) -> str:
    other = "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}"
    return next((name for kind, name in _KINDS.items() if isinstance(value, kind)), other)


def _is_binary(head: str, encoding: str) -> bool:
    # Exports leave the odd NUL in real text. An encoding names its byte order if the file starts with zeros.
    zeros = head.count("\0")
    has_invalid = zeros > 0 and records.first_invalid(head) is not None
    return zeros > len(head) / 50 or has_invalid or encoding.endswith(("-le", "-be"))


class DocumentReader(Reader[str | MediaRecord]):
    """`origin` is that of the latest document."""

    def __init__(self, file: InputFile, text_field: str, images: bool = False, read_on: bool = False) -> None:
        super().__init__(file, read_on)
        self._field, self._images = text_field, images
        self.origin = Origin(file.path, "")

    def choose(self, names: list[str]) -> Columns | BadRecord:
        media = [name for name in FIELDS if name in names and name != self._field]
        if media and not self._images:
            _warn_of_images(self.file.path)
        text = PARALLEL_TEXTS if media and self._field not in names else self._field
        if text not in names:
            return records.missing_field("", self._field, names)
        own = [ORIGINAL_HASH] * (ORIGINAL_HASH in names and text != ORIGINAL_HASH)
        return Columns([text, *own, *media], media=True) if media and self._images else Columns([text, *own])

    def _text(self, place: str, fields: dict[str, Any]) -> str | BadRecord:
        if self._field not in fields:
            return records.missing_field(place, self._field, fields)
        if isinstance(text := fields[self._field], bytes):
            text = text.decode(errors="surrogateescape")
        if not isinstance(text, str):
            return BadRecord(place, f"{self._field!r} is {_kind_of(text)}. Make it a string.")
        if len(text) > records.MAX_RECORD:
            return records.too_long(place)
        if records.first_invalid(text) is not None:
            return records.not_unicode(place)
        if not (original := fields.get(ORIGINAL_HASH)):
            return text
        if not (isinstance(original, str) and re.fullmatch("[0-9a-fA-F]{64}", original)):
            return BadRecord(place, f"{ORIGINAL_HASH!r} must be 64 hexadecimal digits.")
        (derived := Derived(text)).original = original
        return derived

    def convert(self, record: Record) -> str | MediaRecord | BadRecord:
        place, fields = record
        self.origin = Origin(self.file.path, place)
        if not isinstance(fields, dict):
            advice = f"Make it an object with the text in {self._field!r}."
            return BadRecord(place, f"the record is {_kind_of(fields)}. {advice}")
        return record_of(place, fields, self._text(place, fields))

    def is_json(self, head: str) -> bool:
        """Notebooks and the like are indented JSON under names of their own, and are text."""
        suffix = suffix_of(self.file.path)
        return suffix != "txt" and bool((_JSON_LINES if suffix[:1].isalpha() else _JSON).match(head))

    def read_plain(self, text: io.TextIOWrapper) -> Iterator[str | BadRecord]:
        line = 1
        while document := text.read(TEXT_DOCUMENT):
            if line == 1 and _is_binary(document[:8192], text.encoding):
                yield BadRecord("", _BINARY, ends_file=True)
                return
            rest = "" if document.endswith("\n") else next(lines(text), "")
            if rest is None or len(document) + len(rest) > records.MAX_RECORD:
                start = line + document.count("\n")
                yield records.too_long(f"line {start}").ending_the_file()
                return
            if (invalid := records.first_invalid(document := document + rest)) is None:
                self.origin = Origin(self.file.path, f"line {line}", is_plain=True)
                yield document
            else:
                start = line + document.count("\n", 0, invalid)
                yield records.not_unicode(f"line {start}")
            line += document.count("\n")

    def read_tar(self, content: IO[bytes]) -> Iterator[str | MediaRecord | BadRecord]:
        for place, record in read_tar(content, self._field, self._images):
            self.origin = Origin(self.file.path, place)
            yield record


@dataclasses.dataclass
class Cursor:
    """How far the reading has come, and what it has left out."""

    file: int = 0
    records: int = 0  # of that file
    skipped: int = 0  # bad records; the unreadable rest of a file counts as one
    empty: int = 0  # records with nothing but white space
    equal: int = 0  # preference pairs whose sides are the same


class LeftOut(enum.Enum):
    """Why a conversation or a pair that is well formed has nothing to learn from."""

    EMPTY = "an empty prompt or reply"
    EQUAL = "equal sides"


class DocumentBatch(NamedTuple):
    texts: list[Any]  # strings; if images are read, `Interleaved` too; or else examples
    cursor: Cursor  # just after them
    bytes_read: int
    origins: Sequence[Origin] = ()  # of each text
    skip_bad: bool = False


def _documents(reader: DocumentReader, images: bool, done: int) -> Iterator[tuple[Origin, Any]]:
    """Images are read and decoded on every core, except those of the first `done` records."""
    found = ((reader.origin, record) for record in reader)
    read = file_reader(os.path.dirname(reader.file.path) or ".")

    def loaded(item: tuple[Origin, Any]) -> tuple[Origin, Any]:
        origin, record = item
        if not isinstance(record, MediaRecord):
            return item
        if not images:
            _warn_of_images(origin.path)
        return origin, load(record, read) if images else record.text

    yield from itertools.islice(found, done)
    yield from parallel_map(loaded, found, lambda item: images and isinstance(item[1], MediaRecord))


def read_documents(
    files: Sequence[InputFile],
    text_field: str,
    *,
    skip_bad: bool = False,
    start: Cursor | None = None,
    images: bool = False,
) -> Iterator[DocumentBatch]:
    def open_file(file: InputFile, done: int) -> tuple[Reader, Iterator[tuple[Origin, Any]]]:
        reader = DocumentReader(file, text_field, images, skip_bad)
        return reader, _documents(reader, images, done)

    return read_batches(files, open_file, skip_bad, start)


def read_batches(
    files: Sequence[InputFile],
    open_file: Callable[[InputFile, int], tuple[Reader, Iterator[tuple[Origin, Any]]]],
    skip_bad: bool,
    start: Cursor | None,
) -> Iterator[DocumentBatch]:
    """The last batch, which may be empty, has the final counts.

    `open_file` is told how many of the file's records will be passed over.
    """
    at = dataclasses.replace(start or Cursor())
    bytes_before = sum(file.size for file in files[: at.file])
    texts: list[Any] = []
    origins: list[Origin] = []
    size = 0
    for index in range(at.file, len(files)):
        if index != at.file:
            at.file, at.records = index, 0
        (reader, found), path = open_file(files[index], at.records), files[index].path
        for number, (origin, record) in enumerate(found, 1):
            # A file that fails before the point it reached last time must not pass for finished.
            failed_early = number < at.records and isinstance(record, BadRecord) and record.ends_file
            if number <= at.records and not failed_early:
                continue
            at.records += 1
            if isinstance(record, BadRecord):
                at.skipped += 1
                skip(record, path, skip_bad, at.skipped)
            elif record is LeftOut.EMPTY or (isinstance(record, str) and (not record or record.isspace())):
                at.empty += 1
            elif record is LeftOut.EQUAL:
                at.equal += 1
            else:
                texts.append(record)
                origins.append(origin)
                size += len(record)
                if size >= BATCH_CHARACTERS:
                    so_far = bytes_before + reader.bytes_read()
                    yield DocumentBatch(texts, dataclasses.replace(at), so_far, origins, skip_bad)
                    texts, origins, size = [], [], 0
        bytes_before += files[index].size
    yield DocumentBatch(texts, at, bytes_before, origins, skip_bad)


def skip(record: BadRecord, path: str, allowed: bool, count: int) -> None:
    """Stops at the `count`th bad record, or logs it if skipping is allowed."""
    message = record.message(path)
    if not allowed:
        raise InputError(
            f"{message} (`k3train prepare --skip-bad` leaves out and counts what it cannot read.)"
        )
    if record.ends_file:
        log.warning("Skipped the rest of %s", message)
    elif count <= _SKIPS_SHOWN:
        log.warning(
            "Skipped %s%s", message, "\nFurther bad records are only counted." * (count == _SKIPS_SHOWN)
        )
