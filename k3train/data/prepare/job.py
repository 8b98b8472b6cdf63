"""Turns files of documents, conversations or preference pairs into a token store."""

import collections
import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from etils import epath
from rich import progress

from k3train import storage
from k3train.chat.xtml import marks_of
from k3train.console import console, log
from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import InputFile
from k3train.data.formats.readers import format_of
from k3train.data.formats.splits import find_splits
from k3train.data.prepare.chats import format_by_fields, tokenize_examples
from k3train.data.prepare.curation import curate
from k3train.data.prepare.curation_plan import Curation
from k3train.data.prepare.manifest import claim, complete, release, totals
from k3train.data.prepare.shard import Commit, ShardWriter, read_commits, stamps_of
from k3train.data.sources import store
from k3train.data.sources.tokenizing import tokenize_batches
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import SAVED_TOKENIZER, load_tokenizer, with_chat_tokens


@dataclasses.dataclass(frozen=True)
class Job:
    inputs: Sequence[str]
    out: str
    tokenizer: str = "bytes"
    text_field: str = "text"
    skip_bad: bool = False
    shard: int = 0
    shards: int = 1
    curation: Curation | None = None
    text_only: bool = False
    format: str = "auto"  # or text, chat or pairs

    @property
    def holds(self) -> str | None:
        """What the store holds, if not documents."""
        return {"chat": "conversations", "pairs": "pairs"}.get(self.format)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _names(files: Sequence[InputFile]) -> list[str]:
    return [os.path.basename(file.path) for file in files]


def new_manifest(
    job: Job, files: Sequence[InputFile], tokenizer: Tokenizer, validation: Sequence[InputFile] = ()
) -> dict[str, Any]:
    separator = {"id": tokenizer.eos_id, "rule": "after each document"}
    return {
        "format": store.FORMAT,
        "version": store.VERSION if job.holds else store.TEXT_VERSION,
        "complete": False,
        "tokenizer": {
            "name": job.tokenizer,
            "identity": tokenizer.identity,
            "vocab_size": tokenizer.vocab_size,
        },
        **({"holds": job.holds} if job.holds else {"separator": separator}),
        "sources": list(job.inputs),
        # What every run and machine must agree on. Folders are left out, since mount points differ.
        "settings": {
            "list of input files": _digest(_names(files)),
            **({"list of validation files": _digest(_names(validation))} if validation else {}),
            "tokenizer": tokenizer.identity,
            "text field": job.text_field,
            "number of shards": job.shards,
            "curation": job.curation and job.curation.identity(),
            **({"use of --text-only": True} if job.text_only else {}),
            **({"--format": job.format} if job.holds else {}),
        },
    }


def _progress_bar() -> progress.Progress:
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TextColumn("{task.fields[tokens]:,} tokens"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    return progress.Progress("Tokenising", *columns, console=console, refresh_per_second=2)


class _StoreBuilder:
    """One machine's part in making the store of `files`."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, files: Sequence[InputFile], validation: Sequence[InputFile] = ()
    ) -> None:
        self._job, self._tokenizer, self._files, self._validation = job, tokenizer, files, validation
        self._root, new = storage.as_path(job.out), new_manifest(job, files, tokenizer, validation)
        self._manifest, self._plan = claim(self._root, new), _digest(new["settings"])

    def _files_of(self, shard: int) -> Sequence[InputFile]:
        # Consecutive files, so that the store is the same however it was split.
        count, shards = len(self._files), self._job.shards
        return self._files[count * shard // shards : count * (shard + 1) // shards]

    def _content(self, shard: int) -> str:
        return _digest([file.sampled() for file in self._files_of(shard)]) if self._job.shards > 1 else ""

    def _last_commit(self, shard: int) -> Commit:
        return (read_commits(store.shard_folder(self._root, shard), self._plan) or [Commit()])[-1]

    def _write_validation(self) -> None:
        """Whole and uncurated, by the first shard before its own: a store is never complete without it."""
        if self._validation and self._job.shard == 0:
            inputs, out = [file.path for file in self._validation], str(self._root / store.VALIDATION)
            job = dataclasses.replace(self._job, inputs=inputs, out=out, shards=1, curation=None)
            _StoreBuilder(job, self._tokenizer, self._validation).build()

    def _tokenize(self, writer: ShardWriter, files: Sequence[InputFile], work: epath.Path) -> None:
        job, text_field, curated = self._job, self._job.text_field, None
        kinds = collections.Counter(format_of(file.path) for file in files)
        log.info("Input files: %s.", ", ".join(f"{n:,} {kind}" for kind, n in kinds.items()) or "none")
        if writer.last.tokens:
            log.info("Going on after %s tokens.", f"{writer.last.tokens:,}")
        if job.curation:
            # Its folder's name changes with all that the stages before the classifier depend on.
            key = stamps_of(_digest([_names(files), text_field, job.curation.identity()["stages"]]), files)[
                -1
            ]
            curated = curate(job.curation, files, text_field, job.skip_bad, work / key[:16])
            files, text_field = curated.files, "text"
        with _progress_bar() as bar:
            task = bar.add_task("", total=sum(file.size for file in files), tokens=0)
            start, skip_bad, images = writer.last.cursor, job.skip_bad, not job.text_only
            if job.holds:
                batches = tokenize_examples(files, self._tokenizer, job.holds == "pairs", skip_bad, start)
            else:
                texts = read_documents(files, text_field, skip_bad=skip_bad, start=start, images=images)
                batches = tokenize_batches(texts, self._tokenizer)
            for read, made in writer.write(batches):
                bar.update(task, completed=read, tokens=made)
        cursor = writer.last.cursor
        if curated:  # The tokenizer may have skipped more.
            cursor = dataclasses.replace(curated.cursor, skipped=curated.cursor.skipped + cursor.skipped)
        writer.finish(cursor, curated.stages if curated else [])

    def _write_shard(self) -> None:
        job, files = self._job, self._files_of(self._job.shard)
        folder, stamps = store.shard_folder(self._root, job.shard), stamps_of(self._plan, files)
        # Deduplication looks at all the files, so a change to any of them voids every commit.
        stamps = stamps[-1:] if job.curation else stamps
        writer = ShardWriter(folder, self._plan, stamps, self._content(job.shard), self._manifest["version"])
        if not writer.last.done:
            self._tokenize(writer, files, folder / "curation")
        if storage.exists(folder / "curation"):
            storage.remove(folder / "curation")

    def _check(self, commits: Sequence[Commit]) -> None:
        """Of all the shards, which are done."""
        job, counts = self._job, totals(commits)
        stale = [i for i, own in enumerate(commits) if i != job.shard and own.content != self._content(i)]
        if flags := ", ".join(f"--shard {shard}/{job.shards}" for shard in stale):
            raise InputError(
                f"--out: {job.out} holds shards made from other files than {', '.join(job.inputs)} now has. "
                f"Run {flags} again, with the same inputs on every machine."
            )
        if not counts["tokens"]:
            removed = [f"{stage['removed']:,} removed by {stage['stage']}" for stage in counts["curation"]]
            removed += [f"{counts['equal']:,} with equal sides"] * bool(counts["equal"])
            losses = ", ".join([f"{counts['empty']:,} empty", f"{counts['skipped']:,} skipped", *removed])
            raise InputError(f"No document is left of {', '.join(job.inputs)}: {losses}.")

    def _already_complete(self) -> dict[str, Any]:
        shard = self._job.shard
        if self._last_commit(shard).stamp != stamps_of(self._plan, self._files_of(shard))[-1]:
            raise InputError(
                f"--out: {self._root} is a finished token store, and an input file has been written since it "
                "was made. Give a new folder, or delete this one first."
            )
        self._write_validation()
        log.info("%s is already complete.", self._root)
        if self._manifest.get("images"):
            log.info("Image files were not read again. To take in changed ones, prepare a new store.")
        return self._manifest

    def build(self) -> dict[str, Any]:
        job, root, manifest = self._job, self._root, self._manifest
        if manifest["complete"]:
            return self._already_complete()
        try:
            self._write_validation()
            self._write_shard()
            commits = list(map(self._last_commit, range(job.shards)))
            if waiting := [str(i) for i, commit in enumerate(commits) if not commit.done]:
                log.info("Shard %d is done. Still to finish: %s.", job.shard, ", ".join(waiting))
                return manifest | totals([commits[job.shard]])
            self._check(commits)
        except InputError:
            # No tokens were made, and the corrected command would be refused as another job.
            if job.shards == 1 and not self._last_commit(0).tokens:
                release(root, manifest)
            raise
        listing = [{"path": file.path, "bytes": file.size} for file in self._files]
        storage.write_atomically(root / store.FILES, json.dumps(listing, indent=0))
        storage.write_atomically(root / SAVED_TOKENIZER, json.dumps(self._tokenizer.to_json()))
        if self._validation:
            if not (own := store.read_manifest(root / store.VALIDATION)):
                raise InputError(f"--out: {root / store.VALIDATION} is missing. Run shard 0 again.")
            manifest = manifest | {"validation": {key: own[key] for key in ("documents", "tokens")}}
        return complete(root, manifest, commits)


def _with_format(job: Job, files: Sequence[InputFile]) -> Job:
    for_text = job.text_field != Job.text_field or job.curation or job.text_only
    if job.holds and for_text:
        raise InputError(f"--format {job.format}: --text-field, --text-only and curation are for documents.")
    if job.format == "auto" and not for_text:
        job = dataclasses.replace(job, format=format_by_fields(files))
        if job.holds:
            log.info("Going by their fields, the records are %s.", job.holds)
    return job


def prepare(job: Job) -> dict[str, Any]:
    """Makes the job's shard, and completes the store if it was the last. The counts are the store's if it
    is `complete`, and otherwise this shard's."""
    if not job.out:  # An unset shell variable, which would name the current folder.
        raise InputError("--out is empty. Name a folder.")
    files, validation = find_splits(job.inputs, outside=str(storage.as_path(job.out)))
    job, tokenizer = _with_format(job, files), load_tokenizer(job.tokenizer)
    if job.holds:
        marks_of(tokenizer := with_chat_tokens(tokenizer))
    return _StoreBuilder(job, tokenizer, files, validation).build()
