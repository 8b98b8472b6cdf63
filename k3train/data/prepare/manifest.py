"""A token store's manifest while it is made: claimed by one job, and completed from its shards."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from k3train import storage
from k3train.data.prepare.shard import Commit
from k3train.data.sources import chat_store, store
from k3train.data.sources.base import block_documents
from k3train.data.sources.fingerprint import Fingerprint
from k3train.data.sources.hash_split import held_tokens
from k3train.errors import InputError


def _write(root: epath.Path, manifest: dict[str, Any]) -> dict[str, Any]:
    storage.write_atomically(root / store.MANIFEST, json.dumps(manifest, indent=2))
    return manifest


def claim(root: epath.Path, new: dict[str, Any]) -> dict[str, Any]:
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
        return _write(root, new)
    before, now = old["settings"], new["settings"]
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise InputError(
            f"--out: {root} holds a token store with another {' and '.join(changed)}. Give a new folder, or "
            "delete this one first."
        )
    return old


def release(root: epath.Path, manifest: dict[str, Any]) -> None:
    """Lets any job claim the folder. Curation's work stays, for one that can use it."""
    if storage.exists(root / store.VALIDATION):
        storage.remove(root / store.VALIDATION)
    if storage.exists(store.shard_folder(root, 0) / "curation"):
        _write(root, manifest | {"released": True})
        return
    if storage.exists(root / "shards"):
        storage.remove(root / "shards")
    (root / store.MANIFEST).unlink()


def totals(commits: Sequence[Commit]) -> dict[str, Any]:
    stages = [
        {"stage": same[0]["stage"]} | {key: sum(s[key] for s in same) for key in ("documents", "removed")}
        for same in zip(*(commit.curation for commit in commits), strict=True)
    ]
    return {
        "documents": sum(commit.fingerprint.documents for commit in commits),
        "tokens": sum(commit.tokens for commit in commits),
        "images": sum(commit.images for commit in commits),
        "skipped": sum(commit.cursor.skipped for commit in commits),
        "empty": sum(commit.cursor.empty for commit in commits),
        "equal": sum(commit.cursor.equal for commit in commits),
        "curation": stages,
    }


def _write_blocks(root: epath.Path, version: int, documents: list[int], tokens: list[int]) -> dict[str, Any]:
    """For shards with so many documents and tokens. Returns what the manifest must hold."""
    ends, hashes = store.document_ends(root, documents, tokens), store.sharded(root, "draws", documents)
    # A block starts where the document before it ends.
    store.write_at(root / "blocks", 0, np.append(0, ends.take(block_documents(len(ends))[1:] - 1)))
    if version < 3:
        return {}
    # Only blocks of several documents need counting.
    shares = store.USUAL_SHARES if len(block_documents(len(ends))) <= len(ends) else ()
    if shares:
        store.write_at(root / "held", 0, held_tokens(ends, hashes, shares).ravel())
    return {"shard_documents": documents, "held_shares": list(shares)}


def complete(root: epath.Path, manifest: dict[str, Any], commits: Sequence[Commit]) -> dict[str, Any]:
    """Joins finished shards into a store that can be trained on. Doing it twice is harmless."""
    fingerprint = Fingerprint.join(commit.fingerprint for commit in commits)
    documents, tokens = [c.fingerprint.documents for c in commits], [c.tokens for c in commits]
    manifest = manifest | totals(commits)
    if "holds" in manifest:
        manifest |= chat_store.write_index(root, manifest["holds"] == "pairs", documents, tokens)
    else:
        manifest |= _write_blocks(root, manifest["version"], documents, tokens)
    manifest |= {"complete": True, "fingerprint": fingerprint.hex(), "shard_tokens": tokens}
    if manifest["images"]:
        manifest |= {
            "version": max(manifest["version"], 2),
            "frames": max(c.frames for c in commits),
            "shard_images": [c.images for c in commits],
            "shard_image_bytes": [c.image_bytes for c in commits],
        }
    return _write(root, manifest)
