"""Writes one shard of a token store, so that it can restart wherever it was stopped."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from k3train import storage
from k3train.console import log
from k3train.data.formats.documents import Cursor, DocumentBatch
from k3train.data.formats.files import InputFile
from k3train.data.sources import store
from k3train.data.sources.fingerprint import Fingerprint
from k3train.data.sources.media import COLUMNS, shift
from k3train.data.sources.tokenizing import Tokenized
from k3train.errors import InputError

COMMIT_TOKENS = 2**23
_COMMIT_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Commit:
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


def read_commits(folder: epath.Path, plan: str) -> list[Commit]:
    """The newest comes last. One from an earlier file is kept, in case the newest's file is corrected."""
    path = folder / store.PROGRESS
    try:
        saved = json.loads(storage.read_bytes(path)) if storage.exists(path) else {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it and make that shard again.") from error
    return [
        Commit(
            **commit
            | {"cursor": Cursor(**commit["cursor"]), "fingerprint": Fingerprint(*commit["fingerprint"])}
        )
        for commit in (saved["marks"] if saved.get("plan") == plan else [])
    ]


def write_commits(folder: epath.Path, plan: str, commits: Sequence[Commit]) -> None:
    saved = {"plan": plan, "marks": [dataclasses.asdict(commit) for commit in commits]}
    storage.write_atomically(folder / store.PROGRESS, json.dumps(saved))


class ShardWriter:
    """Goes on from the newest commit whose files have not changed since."""

    def __init__(
        self, folder: epath.Path, plan: str, stamps: Sequence[str], content: str, version: int
    ) -> None:
        self._has_hashes = version >= 3  # An unfinished store keeps the version that it began with.
        self._folder, self._plan, self._stamps, self._content = folder, plan, stamps, content
        found = read_commits(folder, plan)
        self._commits = [
            commit for commit in found if commit.stamp in (stamps[-1:] if commit.done else stamps)
        ]
        if self.last.done and self.last.content != content:  # Other files, with the same sizes and times.
            self._commits = []
        if self._commits != found:
            log.warning("An input file has changed since the last run, so its part is made again.")
            write_commits(folder, plan, self._commits)

    @property
    def last(self) -> Commit:
        return self._commits[-1] if self._commits else Commit()

    def _commit(self, **changes: Any) -> None:
        commit = dataclasses.replace(self.last, **changes)
        self._commits = [old for old in self._commits if old.cursor.file < commit.cursor.file][-1:] + [commit]
        write_commits(self._folder, self._plan, self._commits)

    def _append(self, part: Tokenized, cursor: Cursor) -> None:
        old, (table, files, frames) = self.last, part.media
        store.write_at(self._folder / "tokens", old.tokens, part.tokens)
        store.write_at(self._folder / "ends", old.fingerprint.documents, part.ends + old.tokens)
        if self._has_hashes:
            store.write_at(self._folder / "draws", old.fingerprint.documents, part.hashes)
        if len(table):
            table = table + shift(old.tokens, old.image_bytes)
            store.write_at(self._folder / "items", old.images * COLUMNS, table.ravel())
            store.write_at(self._folder / "images", old.image_bytes, files)
        self._commit(
            cursor=cursor,
            stamp=self._stamps[min(cursor.file, len(self._stamps) - 1)],
            tokens=old.tokens + len(part.tokens),
            fingerprint=Fingerprint.join([old.fingerprint, part.fingerprint]),
            images=old.images + len(table),
            image_bytes=old.image_bytes + len(files),
            frames=max(old.frames, frames),
        )

    def write(self, batches: Iterable[tuple[DocumentBatch, Tokenized]]) -> Iterator[tuple[int, int]]:
        """Appends the batches after `last`, yielding the bytes read and the tokens made so far."""
        parts: list[Tokenized] = []
        for batch, tokenized in batches:
            parts.append(tokenized)
            size = sum(len(part.tokens) for part in parts)
            yield batch.bytes_read, self.last.tokens + size
            if size >= COMMIT_TOKENS or sum(len(part.media.files) for part in parts) >= _COMMIT_BYTES:
                self._append(Tokenized.join(parts), batch.cursor)
                parts = []
        if parts:
            self._append(Tokenized.join(parts), batch.cursor)

    def finish(self, cursor: Cursor, curation: list[dict[str, Any]]) -> None:
        self._commit(
            cursor=cursor, stamp=self._stamps[-1], done=True, curation=curation, content=self._content
        )
