"""The documents of many files, in batches, from any point on."""

import collections
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from k3train.data.files import InputFile
from k3train.data.interleaved import Pending, beside, load
from k3train.data.readers import Reader, warn_of_images
from k3train.data.records import Bad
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


def usable_cores() -> int:
    # A cluster's scheduler grants a job some of the machine's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _without_images(reader: Reader, path: str) -> Iterator[Any]:
    for record in reader:
        if isinstance(record, Pending):
            warn_of_images(path)
        yield record.text if isinstance(record, Pending) else record


def _with_images(reader: Reader, path: str, done: int) -> Iterator[Any]:
    """Images are read and decoded on every core, except those of the first `done` records."""
    records, read, cores = iter(reader), beside(os.path.dirname(path) or "."), usable_cores()
    yield from itertools.islice(records, done)
    waiting: collections.deque[Any] = collections.deque()
    with ThreadPoolExecutor(cores) as pool:
        for record in records:
            waiting.append(pool.submit(load, record, read) if isinstance(record, Pending) else record)
            while waiting and (len(waiting) > 2 * cores or not isinstance(waiting[0], Future)):
                yield oldest.result() if isinstance(oldest := waiting.popleft(), Future) else oldest
        yield from (x.result() if isinstance(x, Future) else x for x in waiting)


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
    size = 0
    for index in range(at.file, len(files)):
        if index != at.file:
            at.file, at.records = index, 0
        reader, path = Reader(files[index], text_field, images), files[index].path
        records = _with_images(reader, path, at.records) if images else _without_images(reader, path)
        for number, record in enumerate(records, 1):
            # A file that fails before the point it reached last time must not pass for finished.
            failed_early = number < at.records and isinstance(record, Bad) and record.ends_file
            if number <= at.records and not failed_early:
                continue
            at.records += 1
            if isinstance(record, Bad):
                at.skipped += 1
                _skip(record, path, skip_bad, at.skipped)
            elif isinstance(record, str) and (not record or record.isspace()):
                at.empty += 1
            else:
                texts.append(record)
                size += len(record)
                if size >= BATCH_CHARACTERS:
                    yield Texts(texts, dataclasses.replace(at), bytes_before + reader.bytes_read())
                    texts, size = [], 0
        bytes_before += files[index].size
    yield Texts(texts, at, bytes_before)


def _skip(record: Bad, path: str, allowed: bool, count: int) -> None:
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
