"""The token store: its layout, and reading it.

manifest.json              version, tokenizer, separator, sources; the counts once it is complete
k3train-tokenizer.json     the tokenizer itself
files.json                 every input file
blocks/                    the first token of each block
shards/N/tokens/           documents end to end, with the separator after each
shards/N/ends/             the position after each document
shards/N/items/, images/   if there are images: the table and the files of `k3train.data.media`
rows/                      if there are images: where rows start, for the configs that it was packed for
shards/N/progress.json     where the making of this shard can restart
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from k3train import storage
from k3train.data.source import Source
from k3train.data.tokenizers import Tokenizer
from k3train.errors import InputError

FORMAT = "k3train token store"
VERSION = 1
# A store that has images, which an older k3train would take for text.
IMAGES_VERSION = 2
MANIFEST = "manifest.json"

# Arrays are Zarr v3: files of four million elements, each read in checksummed pages.
_FILE = 2**22
_FILES = {"name": "regular", "configuration": {"chunk_shape": [_FILE]}}
_PAGES = {
    "name": "sharding_indexed",
    "configuration": {
        "chunk_shape": [2**13],
        "index_location": "start",
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, "crc32c"],
    },
}
_CACHE_BYTES = 2**28
# Below this many tokens blocks are so short that a request for each costs more than reading them all.
_READ_WHOLE = 2**25


def shard_folder(root: epath.Path, shard: int) -> epath.Path:
    return root / "shards" / f"{shard:05d}"


def _spec(path: epath.Path) -> dict[str, Any]:
    # By default a lost file would read as zeros.
    strict = {"fill_missing_data_reads": False, "store_data_equal_to_fill_value": True}
    return {"driver": "zarr3", "kvstore": storage.kvstore(path), **strict}


def _reason(error: Exception) -> str:
    """TensorStore's message, without the details that it appends in brackets."""
    return re.split(r" \[[\w ]+='", str(error))[0]


def write_at(path: epath.Path, start: int, values: np.ndarray) -> None:
    """Makes `values` the end of the array at `path`, which is created if `start` is 0.

    Files are encoded in memory and put whole, because TensorStore's own updates need conditional writes,
    which not every S3 server has.
    """
    first, stop = start - start % _FILE, start + len(values)
    metadata = {"shape": [stop], "chunk_grid": _FILES, "codecs": [_PAGES]}
    spec = {**_spec(path), "kvstore": "memory://", "metadata": metadata}
    staged = ts.open(spec, create=True, dtype=values.dtype).result()
    if first < start:
        try:
            values = np.concatenate([open_array(path)[first:start].read().result(), values])
        except (ValueError, IndexError) as error:
            raise InputError(
                f"{path} cannot be continued: {_reason(error)}. If that persists, delete {path.parent}."
            ) from error
    staged[first:stop].write(values).result()
    files = staged.kvstore
    assert files is not None
    # The shape goes first: should a job run twice, a shortened array is then an error, never padding.
    for key in sorted(files.list().result(), reverse=True):
        storage.write_atomically(path / key.decode(), files[key])


def open_array(path: epath.Path, context: ts.Context | None = None) -> ts.TensorStore:
    return ts.open({**_spec(path), "recheck_cached_data": False}, read=True, context=context).result()


def cached_context() -> ts.Context:
    return ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})


def damaged(path: epath.Path, error: Exception) -> InputError:
    return InputError(f"The token store {path} cannot be read: {_reason(error)}. Copy it again.")


def read_edges(root: epath.Path) -> np.ndarray:
    try:
        return open_array(root / "blocks").read().result()
    except ValueError as error:
        raise damaged(root, error) from error


def read_manifest(root: epath.Path) -> dict[str, Any] | None:
    """The manifest, or None if `root` is not a token store."""
    path = root / MANIFEST
    if not path.exists():
        if (root / "blocks" / "zarr.json").exists():
            raise InputError(f"{path} is missing. Copy the whole token store again.")
        return None
    content = path.read_bytes()
    if FORMAT.encode() not in content[:100]:
        return None
    try:
        manifest = json.loads(content)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Copy the token store again.") from error
    if manifest.get("version") not in (VERSION, IMAGES_VERSION):
        raise InputError(
            f"{path} has format version {manifest.get('version')}, and this k3train reads up to "
            f"{IMAGES_VERSION}. Upgrade k3train, or prepare the data again."
        )
    return manifest


class TokenStore(Source):
    """Opening reads the manifest and the block edges, whatever the number of documents."""

    def __init__(self, root: epath.Path, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
        if not manifest["complete"]:
            raise InputError(f"{root} is an unfinished token store. Run its `k3train prepare` again.")
        if (made_with := manifest["tokenizer"])["identity"] != tokenizer.identity:
            raise InputError(
                f"{root / MANIFEST}: the store was made with the tokenizer {made_with['name']} "
                f"({made_with['identity']}), but this run's is {tokenizer.identity}. Set data.tokenizer to "
                f"{root}, or prepare the data again."
            )
        self._root, self._separator = root, tokenizer.eos_id
        self.documents, self.fingerprint = manifest["documents"], manifest["fingerprint"]
        self._starts = np.cumsum([0, *manifest["shard_tokens"]])
        self._context = cached_context()
        self._shard = functools.cache(self._open_shard)
        self.edges = read_edges(root)
        self._whole: np.ndarray | None = None
        if self._starts[-1] <= _READ_WHOLE:
            (self._whole,) = self._fetch([(0, self._starts[-1])])
        # A copy that stopped early should fail now, not hours into the run.
        self.read([(0, 1), (self._starts[-1] - 1, self._starts[-1])])

    def _open_shard(self, shard: int) -> ts.TensorStore:
        return open_array(shard_folder(self._root, shard) / "tokens", self._context)

    def _request(self, start: int, stop: int) -> list[ts.Future]:
        futures = []
        while start < stop:
            shard = int(self._starts.searchsorted(start, "right")) - 1
            first, end = int(self._starts[shard]), min(stop, int(self._starts[shard + 1]))
            futures.append(self._shard(shard)[start - first : end - first].read())
            start = end
        return futures

    def _fetch(self, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        if self._whole is not None:
            return [self._whole[start:stop] for start, stop in ranges]
        try:
            requests = [self._request(start, stop) for start, stop in ranges]
            return [np.concatenate([future.result() for future in futures]) for futures in requests]
        except (ValueError, IndexError) as error:
            raise damaged(self._root, error) from error

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(tokens, tokens == self._separator) for tokens in self._fetch(ranges)]
