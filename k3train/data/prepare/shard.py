"""Writes one shard of a token store, so that it can restart wherever it was stopped."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from k3train import storage
from k3train.data.formats.documents import Cursor, Texts
from k3train.data.formats.files import InputFile
from k3train.data.sources import store
from k3train.data.sources.fingerprint import Fingerprint
from k3train.data.sources.media import COLUMNS, shift
from k3train.data.sources.sides import draws_of
from k3train.data.sources.tokenizing import Tokenized, tokenize_batches
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

COMMIT_TOKENS = 2**23
_COMMIT_BYTES = 2**27

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Mark:
    """A point up to which the shard is safely written."""

    cursor: Cursor = dataclasses.field(default_factory=Cursor)
    stamp: str = ""  # of the settings, and of the files read so far
    tokens: int = 0
    fingerprint: Fingerprint = Fingerprint()
    done: bool = False
    curation: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    content: str = ""  # of a finished shard's files, for other machines to compare with their copies
    images: int = 0  # a chunk of video counts as one
    image_bytes: int = 0
    frames: int = 0


def stamps_of(plan: str, files: Sequence[InputFile]) -> list[str]:
    """For each file, a hash that changes when it, or any before it, is written. At least one."""

    def extend(stamp: str, file: InputFile) -> str:
        return hashlib.sha256(f"{stamp} {file.size} {file.version}".encode()).hexdigest()

    return list(itertools.accumulate(files, extend, initial=plan))[1:] or [plan]


def read_marks(folder: epath.Path, plan: str) -> list[Mark]:
    """The newest comes last. One from an earlier file is kept, in case the newest's file is corrected."""
    path = folder / store.PROGRESS
    try:
        saved = json.loads(storage.read_bytes(path)) if storage.exists(path) else {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it and make that shard again.") from error
    return [
        Mark(**mark | {"cursor": Cursor(**mark["cursor"]), "fingerprint": Fingerprint(*mark["fingerprint"])})
        for mark in (saved["marks"] if saved.get("plan") == plan else [])
    ]


def write_marks(folder: epath.Path, plan: str, marks: Sequence[Mark]) -> None:
    saved = {"plan": plan, "marks": [dataclasses.asdict(mark) for mark in marks]}
    storage.write_atomically(folder / store.PROGRESS, json.dumps(saved))


class ShardWriter:
    """Goes on from the newest mark whose files have not changed since."""

    def __init__(
        self, folder: epath.Path, plan: str, stamps: Sequence[str], content: str, has_draws: bool
    ) -> None:
        self._has_draws = has_draws
        self._folder, self._plan, self._stamps, self._content = folder, plan, stamps, content
        found = read_marks(folder, plan)
        self._marks = [mark for mark in found if mark.stamp in (stamps[-1:] if mark.done else stamps)]
        if self.mark.done and self.mark.content != content:  # Other files, with the same sizes and times.
            self._marks = []
        if self._marks != found:
            logger.warning("An input file has changed since the last run, so its part is made again.")
            write_marks(folder, plan, self._marks)

    @property
    def mark(self) -> Mark:
        return self._marks[-1] if self._marks else Mark()

    def _commit(self, mark: Mark) -> None:
        self._marks = [old for old in self._marks if old.cursor.file < mark.cursor.file][-1:] + [mark]
        write_marks(self._folder, self._plan, self._marks)

    def write(
        self, batches: Iterable[Texts], tokenizer: Tokenizer, report: Callable[[int, int], None]
    ) -> None:
        """Appends the batches after `mark`, reporting the bytes read and the tokens made so far."""

        def append(part: Tokenized, draws: np.ndarray, cursor: Cursor) -> None:
            old = self.mark
            store.write_at(self._folder / "tokens", old.tokens, part.tokens)
            store.write_at(self._folder / "ends", old.fingerprint.documents, part.ends + old.tokens)
            if self._has_draws:
                assert len(draws) == len(part.ends)
                store.write_at(self._folder / "draws", old.fingerprint.documents, draws)
            stamp = self._stamps[min(cursor.file, len(self._stamps) - 1)]
            mark = Mark(cursor, stamp, old.tokens + len(part.tokens), old.fingerprint.then(part.fingerprint))
            table, files, frames = part.media
            if len(table):
                table = table + shift(old.tokens, old.image_bytes)
                store.write_at(self._folder / "items", old.images * COLUMNS, table.ravel())
                store.write_at(self._folder / "images", old.image_bytes, files)
            items, size = old.images + len(table), old.image_bytes + len(files)
            most = max(old.frames, frames)
            self._commit(dataclasses.replace(mark, images=items, image_bytes=size, frames=most))

        held: list[Tokenized] = []
        size, draws = 0, []
        for batch, tokenized in tokenize_batches(batches, tokenizer):
            held.append(tokenized)
            draws.append(draws_of(batch.texts))
            size += len(tokenized.tokens)
            report(batch.bytes_read, self.mark.tokens + size)
            if size >= COMMIT_TOKENS or sum(len(part.media.files) for part in held) >= _COMMIT_BYTES:
                append(Tokenized.join(held), np.concatenate(draws), batch.cursor)
                held, size, draws = [], 0, []
        if held:
            append(Tokenized.join(held), np.concatenate(draws), batch.cursor)

    def finish(self, cursor: Cursor, curation: list[dict[str, Any]]) -> None:
        self._commit(
            dataclasses.replace(
                self.mark,
                cursor=cursor,
                stamp=self._stamps[-1],
                done=True,
                curation=curation,
                content=self._content,
            )
        )
