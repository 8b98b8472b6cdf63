"""The documents of one file: its records' texts, with their images if they have any, or its plain text."""

import io
import logging
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from k3train.data.formats import records
from k3train.data.formats.decoding import lines
from k3train.data.formats.files import InputFile
from k3train.data.formats.interleaved import FIELDS, PARALLEL_TEXTS, MediaRecord, record_of
from k3train.data.formats.readers import Reader, suffix_of
from k3train.data.formats.records import BadRecord, Columns, Record
from k3train.data.formats.webdataset import read_tar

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

logger = logging.getLogger(__name__)
_warned: list[str] = []


class Origin(NamedTuple):
    path: str
    place: str  # such as "line 7" or "row 7"
    is_plain: bool = False  # a piece of a text file, whose place is its first line


def warn_of_images(path: str) -> None:
    """Once in a process."""
    if not _warned:
        _warned.append(path)
        logger.warning(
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
            warn_of_images(self.file.path)
        text = PARALLEL_TEXTS if media and self._field not in names else self._field
        if text not in names:
            return records.missing_field("", self._field, names)
        return Columns([text, *media], media=True) if media and self._images else Columns([text])

    def _text(self, place: str, fields: dict[str, Any]) -> str | BadRecord:
        if self._field not in fields:
            return records.missing_field(place, self._field, fields)
        if isinstance(text := fields[self._field], bytes):
            text = text.decode(errors="surrogateescape")
        if not isinstance(text, str):
            return BadRecord(place, f"{self._field!r} is {_kind_of(text)}. Make it a string.")
        if len(text) > records.MAX_RECORD:
            return records.too_long(place)
        return text if records.first_invalid(text) is None else records.not_unicode(place)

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
