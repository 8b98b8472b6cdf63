"""The documents of many files, in batches, from any point on."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from k3train.data.formats.document_files import DocumentReader, Origin, warn_of_images
from k3train.data.formats.files import InputFile
from k3train.data.formats.interleaved import MediaRecord, file_reader, load
from k3train.data.formats.records import BadRecord
from k3train.data.threads import parallel_map
from k3train.errors import InputError

BATCH_CHARACTERS = 2**20
_SKIPS_SHOWN = 10

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Cursor:
    """How far the reading has come, and what it has left out."""

    file: int = 0
    records: int = 0  # of that file
    skipped: int = 0  # bad records; the unreadable rest of a file counts as one
    empty: int = 0  # records with nothing but white space


class DocumentBatch(NamedTuple):
    texts: list[Any]  # strings; if images are read, `Interleaved` too
    cursor: Cursor  # just after them
    bytes_read: int
    origins: Sequence[Origin] = ()  # of each text
    skip_bad: bool = False


def _documents(reader: DocumentReader, images: bool, done: int) -> Iterator[tuple[Origin, Any]]:
    """Images are read and decoded on every core, except those of the first `done` records."""
    records = ((reader.origin, record) for record in reader)
    read = file_reader(os.path.dirname(reader.file.path) or ".")

    def loaded(item: tuple[Origin, Any]) -> tuple[Origin, Any]:
        origin, record = item
        if not isinstance(record, MediaRecord):
            return item
        if not images:
            warn_of_images(origin.path)
        return origin, load(record, read) if images else record.text

    yield from itertools.islice(records, done)
    yield from parallel_map(loaded, records, lambda item: images and isinstance(item[1], MediaRecord))


def read_documents(
    files: Sequence[InputFile],
    text_field: str,
    *,
    skip_bad: bool = False,
    start: Cursor | None = None,
    images: bool = False,
) -> Iterator[DocumentBatch]:
    """The last batch, which may be empty, has the final counts."""
    at = dataclasses.replace(start or Cursor())
    bytes_before = sum(file.size for file in files[: at.file])
    texts: list[Any] = []
    origins: list[Origin] = []
    size = 0
    for index in range(at.file, len(files)):
        if index != at.file:
            at.file, at.records = index, 0
        reader, path = DocumentReader(files[index], text_field, images, skip_bad), files[index].path
        for number, (origin, record) in enumerate(_documents(reader, images, at.records), 1):
            # A file that fails before the point it reached last time must not pass for finished.
            failed_early = number < at.records and isinstance(record, BadRecord) and record.ends_file
            if number <= at.records and not failed_early:
                continue
            at.records += 1
            if isinstance(record, BadRecord):
                at.skipped += 1
                skip(record, path, skip_bad, at.skipped)
            elif isinstance(record, str) and (not record or record.isspace()):
                at.empty += 1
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
        logger.warning("Skipped the rest of %s", message)
    elif count <= _SKIPS_SHOWN:
        logger.warning(
            "Skipped %s%s", message, "\nFurther bad records are only counted." * (count == _SKIPS_SHOWN)
        )
