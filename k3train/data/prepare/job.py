"""Turns files of documents into a token store."""

import collections
import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from rich import progress

from k3train import storage
from k3train.console import console
from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import InputFile
from k3train.data.formats.readers import format_of
from k3train.data.formats.splits import find_splits
from k3train.data.prepare.curation import curate
from k3train.data.prepare.curation_plan import Curation
from k3train.data.prepare.shard import Mark, ShardWriter, read_marks, stamps_of
from k3train.data.sources import store
from k3train.data.sources.base import block_documents
from k3train.data.sources.fingerprint import Fingerprint
from k3train.data.sources.sides import held_tokens
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import SAVED_TOKENIZER, load_tokenizer

logger = logging.getLogger(__name__)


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


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _share(files: Sequence[InputFile], shard: int, shards: int) -> Sequence[InputFile]:
    # Consecutive files, so that the store is the same however it was split.
    return files[len(files) * shard // shards : len(files) * (shard + 1) // shards]


def _content(job: Job, files: Sequence[InputFile]) -> str:
    return _digest([file.sampled() for file in files]) if job.shards > 1 else ""


def _names(files: Sequence[InputFile]) -> str:
    return _digest([os.path.basename(file.path) for file in files])


def new_manifest(
    job: Job, files: Sequence[InputFile], tokenizer: Tokenizer, validation: Sequence[InputFile] = ()
) -> dict[str, Any]:
    return {
        "format": store.FORMAT,
        "version": store.VERSION,
        "complete": False,
        "tokenizer": {
            "name": job.tokenizer,
            "identity": tokenizer.identity,
            "vocab_size": tokenizer.vocab_size,
        },
        "separator": {"id": tokenizer.eos_id, "rule": "after each document"},
        "sources": list(job.inputs),
        # What every run and machine must agree on. Folders are left out, since mount points differ.
        "settings": {
            "list of input files": _names(files),
            **({"list of validation files": _names(validation)} if validation else {}),
            "tokenizer": tokenizer.identity,
            "text field": job.text_field,
            "number of shards": job.shards,
            "curation": job.curation and job.curation.identity(),
            **({"use of --text-only": True} if job.text_only else {}),
        },
    }


def _claim(root: epath.Path, new: dict[str, Any]) -> dict[str, Any]:
    """The manifest at `root`, written now if there is none."""
    if not storage.is_bucket(root) and (file := next(filter(os.path.isfile, root.parents), None)):
        raise InputError(f"--out: {file} is a file, so {root} cannot be made. Give a new or empty folder.")
    in_use = storage.exists(root) and not (
        storage.is_dir(root) and all(p.name.startswith(".") for p in storage.listing(root))
    )
    old = store.read_manifest(root) if in_use else None
    if in_use and old is None:
        raise InputError(f"--out: {root} exists and is not a token store. Give a new or empty folder.")
    if old is None or old.get("released"):
        storage.write_atomically(root / store.MANIFEST, json.dumps(new, indent=2))
        return new
    before, now = old["settings"], new["settings"]
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise InputError(
            f"--out: {root} holds a token store with another {' and '.join(changed)}. Give a new folder, or "
            "delete this one first."
        )
    return old


def _progress_bar() -> progress.Progress:
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TextColumn("{task.fields[tokens]:,} tokens"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    return progress.Progress("Tokenising", *columns, console=console, refresh_per_second=2)


def _curation_key(job: Job, curation: Curation, files: Sequence[InputFile]) -> str:
    """Changes with all that the stages before the classifier depend on."""
    names = [os.path.basename(file.path) for file in files]
    return stamps_of(_digest([names, job.text_field, curation.identity()["stages"]]), files)[-1][:16]


def _write_shard(
    job: Job, root: epath.Path, plan: str, files: Sequence[InputFile], tokenizer: Tokenizer, has_draws: bool
) -> Mark:
    folder, stamps, text_field = store.shard_folder(root, job.shard), stamps_of(plan, files), job.text_field
    work = folder / "curation"
    # Deduplication looks at all the files, so a change to any of them voids every mark.
    writer = ShardWriter(
        folder, plan, stamps[-1:] if job.curation else stamps, _content(job, files), has_draws
    )
    if not writer.mark.done:
        kinds = collections.Counter(format_of(file.path) for file in files)
        logger.info(
            "Input files: %s.", ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "none"
        )
        if writer.mark.tokens:
            logger.info("Going on after %s tokens.", f"{writer.mark.tokens:,}")
        curated = job.curation and curate(
            job.curation, files, text_field, job.skip_bad, work / _curation_key(job, job.curation, files)
        )
        if curated:
            files, text_field = curated.files, "text"
        with _progress_bar() as bar:
            task = bar.add_task("", total=sum(file.size for file in files), tokens=0)
            batches = read_documents(
                files, text_field, skip_bad=job.skip_bad, start=writer.mark.cursor, images=not job.text_only
            )
            writer.write(batches, tokenizer, lambda read, made: bar.update(task, completed=read, tokens=made))
        cursor = writer.mark.cursor
        if curated:  # The tokenizer may have skipped more.
            cursor = dataclasses.replace(curated.cursor, skipped=curated.cursor.skipped + cursor.skipped)
        writer.finish(cursor, curated.stages if curated else [])
    if storage.exists(work):
        storage.remove(work)
    return writer.mark


def _counts(marks: Sequence[Mark]) -> dict[str, Any]:
    stages = [
        {"stage": same[0]["stage"]} | {key: sum(s[key] for s in same) for key in ("documents", "removed")}
        for same in zip(*(mark.curation for mark in marks), strict=True)
    ]
    return {
        "documents": sum(mark.fingerprint.documents for mark in marks),
        "tokens": sum(mark.tokens for mark in marks),
        "images": sum(mark.images for mark in marks),
        "skipped": sum(mark.cursor.skipped for mark in marks),
        "empty": sum(mark.cursor.empty for mark in marks),
        "curation": stages,
    }


def complete(root: epath.Path, manifest: dict[str, Any], marks: Sequence[Mark]) -> dict[str, Any]:
    """Joins finished shards into a store that can be trained on. Doing it twice is harmless."""
    fingerprint = Fingerprint()
    for mark in marks:
        fingerprint = fingerprint.then(mark.fingerprint)
    documents, tokens = [m.fingerprint.documents for m in marks], [m.tokens for m in marks]
    ends, draws = store.ends_of(root, documents, tokens), store.draws_in(root, documents)
    # A block starts where the document before it ends.
    store.write_at(root / "blocks", 0, np.append(0, ends.take(block_documents(len(ends))[1:] - 1)))
    manifest = manifest | _counts(marks)
    if manifest["version"] >= 3:
        # Only blocks of several documents need counting.
        shares = store.USUAL_SHARES if len(block_documents(len(ends))) <= len(ends) else ()
        if shares:
            store.write_at(root / "held", 0, held_tokens(ends, draws, shares).ravel())
        manifest |= {"shard_documents": documents, "held_shares": list(shares)}
    manifest |= {
        "complete": True,
        "fingerprint": fingerprint.hex(),
        "shard_tokens": tokens,
    }
    if manifest["images"]:
        manifest |= {
            "version": max(manifest["version"], 2),
            "frames": max(m.frames for m in marks),
            "shard_images": [m.images for m in marks],
            "shard_image_bytes": [m.image_bytes for m in marks],
        }
    storage.write_atomically(root / store.MANIFEST, json.dumps(manifest, indent=2))
    return manifest


def _check_unchanged(root: epath.Path, plan: str, job: Job, files: Sequence[InputFile]) -> None:
    marks = read_marks(store.shard_folder(root, job.shard), plan)
    if not marks or marks[-1].stamp != stamps_of(plan, files)[-1]:
        raise InputError(
            f"--out: {root} is a finished token store, and an input file has been written since it was made. "
            "Give a new folder, or delete this one first."
        )


def _check_same_inputs(job: Job, files: Sequence[InputFile], marks: Sequence[Mark]) -> None:
    if stale := [
        f"--shard {shard}/{job.shards}"
        for shard, mark in enumerate(marks)
        if shard != job.shard and mark.content != _content(job, _share(files, shard, job.shards))
    ]:
        raise InputError(
            f"--out: {job.out} holds shards made from other files than {', '.join(job.inputs)} now has. "
            f"Run {', '.join(stale)} again, with the same inputs on every machine."
        )


def prepare(job: Job) -> dict[str, Any]:
    """Makes the job's shard, and completes the store if it was the last. The counts are the store's if it
    is `complete`, and otherwise this shard's."""
    if not job.out:  # An unset shell variable, which would name the current folder.
        raise InputError("--out is empty. Name a folder.")
    root = storage.as_path(job.out)
    files, validation = find_splits(job.inputs, outside=str(root))
    return _prepare(job, root, files, validation, load_tokenizer(job.tokenizer))


def _prepare_validation(job: Job, root: epath.Path, files: Sequence[InputFile], tokenizer: Tokenizer) -> None:
    """Whole and uncurated, by the first shard before its own part: a store is never complete without it."""
    if files and job.shard == 0:
        inputs, out = [file.path for file in files], root / store.VALIDATION
        own = dataclasses.replace(job, inputs=inputs, out=str(out), shards=1, curation=None)
        _prepare(own, out, files, (), tokenizer)


def _prepare(
    job: Job,
    root: epath.Path,
    files: Sequence[InputFile],
    validation: Sequence[InputFile],
    tokenizer: Tokenizer,
) -> dict[str, Any]:
    mine = _share(files, job.shard, job.shards)
    new = new_manifest(job, files, tokenizer, validation)
    manifest, plan = _claim(root, new), _digest(new["settings"])
    if manifest["complete"]:
        _check_unchanged(root, plan, job, mine)
        _prepare_validation(job, root, validation, tokenizer)
        logger.info("%s is already complete.", root)
        if manifest.get("images"):
            logger.info("Image files were not read again. To take in changed ones, prepare a new store.")
        return manifest
    try:
        _prepare_validation(job, root, validation, tokenizer)
        own = _write_shard(job, root, plan, mine, tokenizer, manifest["version"] >= 3)
        marks = [(read_marks(store.shard_folder(root, i), plan) or [Mark()])[-1] for i in range(job.shards)]
        if waiting := [str(i) for i, mark in enumerate(marks) if not mark.done]:
            logger.info("Shard %d is done. Still to finish: %s.", job.shard, ", ".join(waiting))
            return manifest | _counts([own])
        _check_same_inputs(job, files, marks)
        if not any(mark.tokens for mark in marks):
            raise InputError(f"No document is left of {', '.join(job.inputs)}: {_losses(_counts(marks))}.")
    except InputError:
        # No tokens were made, and the corrected command would be refused as another job.
        marks = read_marks(store.shard_folder(root, job.shard), plan)
        if job.shards == 1 and not any(mark.tokens for mark in marks):
            _release(root, manifest)
        raise
    listing = [{"path": file.path, "bytes": file.size} for file in files]
    storage.write_atomically(root / store.FILES, json.dumps(listing, indent=0))
    storage.write_atomically(root / SAVED_TOKENIZER, json.dumps(tokenizer.to_json()))
    if validation and (own_split := store.read_manifest(root / store.VALIDATION)):
        manifest = manifest | {"validation": {key: own_split[key] for key in ("documents", "tokens")}}
    elif validation:
        raise InputError(f"--out: {root / store.VALIDATION} is missing. Run shard 0 again.")
    return complete(root, manifest, marks)


def _losses(counts: dict[str, Any]) -> str:
    removed = [f"{stage['removed']:,} removed by {stage['stage']}" for stage in counts["curation"]]
    return ", ".join([f"{counts['empty']:,} empty", f"{counts['skipped']:,} skipped", *removed])


def _release(root: epath.Path, manifest: dict[str, Any]) -> None:
    """Lets any job claim the folder. Curation's work stays, for one that can use it."""
    if storage.exists(root / store.VALIDATION):
        storage.remove(root / store.VALIDATION)
    if storage.exists(store.shard_folder(root, 0) / "curation"):
        storage.write_atomically(root / store.MANIFEST, json.dumps(manifest | {"released": True}, indent=2))
        return
    if storage.exists(root / "shards"):
        storage.remove(root / "shards")
    (root / store.MANIFEST).unlink()
