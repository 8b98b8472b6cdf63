"""The documents of many files, in batches, from any point on."""

import collections
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from k3train.data.formats.document_files import DocumentReader, Origin, warn_of_images
from k3train.data.formats.files import InputFile
from k3train.data.formats.interleaved import Pending, beside, load
from k3train.data.formats.records import BadRecord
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


class Texts(NamedTuple):
    texts: list[Any]  # strings; if images are read, `Interleaved` too
    cursor: Cursor  # just after them
    bytes_read: int
    origins: Sequence[Origin] = ()  # of each text
    skip_bad: bool = False


def usable_cores() -> int:
    # A cluster's scheduler grants a job some of the machine's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _without_images(reader: DocumentReader, path: str) -> Iterator[tuple[Origin, Any]]:
    for record in reader:
        if isinstance(record, Pending):
            warn_of_images(path)
        yield reader.origin, record.text if isinstance(record, Pending) else record


def _with_images(reader: DocumentReader, path: str, done: int) -> Iterator[tuple[Origin, Any]]:
    """Images are read and decoded on every core, except those of the first `done` records."""
    records = ((reader.origin, record) for record in reader)
    read, cores = beside(os.path.dirname(path) or "."), usable_cores()
    yield from itertools.islice(records, done)
    waiting: collections.deque[tuple[Origin, Any]] = collections.deque()

    def oldest() -> tuple[Origin, Any]:
        origin, record = waiting.popleft()
        return origin, record.result() if isinstance(record, Future) else record

    with ThreadPoolExecutor(cores) as pool:
        for origin, record in records:
            waiting.append(
                (origin, pool.submit(load, record, read) if isinstance(record, Pending) else record)
            )
            while waiting and (len(waiting) > 2 * cores or not isinstance(waiting[0][1], Future)):
                yield oldest()
        while waiting:
            yield oldest()


def read_documents(
    files: Sequence[InputFile],
    text_field: str,
    *,
    skip_bad: bool = False,
    start: Cursor | None = None,
    images: bool = False,
) -> Iterator[Texts]:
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
        records = _with_images(reader, path, at.records) if images else _without_images(reader, path)
        for number, (origin, record) in enumerate(records, 1):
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
                    yield Texts(texts, dataclasses.replace(at), so_far, origins, skip_bad)
                    texts, origins, size = [], [], 0
        bytes_before += files[index].size
    yield Texts(texts, at, bytes_before, origins, skip_bad)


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
