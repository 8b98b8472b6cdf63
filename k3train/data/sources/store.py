"""The token store: its layout, and reading it.

manifest.json              version, tokenizer, separator, sources; the counts once it is complete
k3train-tokenizer.json     the tokenizer itself
files.json                 every input file
blocks/                    the first token of each block
held/                      for each of the usual shares to hold out, each block's held-out tokens
validation/                if the inputs have a validation split: a store of its own
shards/N/tokens/           documents end to end, with the separator after each
shards/N/ends/             the position after each document
shards/N/draws/            each document's draw, which decides its side of the held-out split
shards/N/items/, images/   if there are images: the table and the files of `k3train.data.sources.media`
rows/                      if there are images: where rows start, for the configs that it was packed for
shards/N/progress.json     where the making of this shard can restart
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath, epy

from k3train import storage
from k3train.data.sources.base import DataSource
from k3train.errors import InputError, K3Error
from k3train.tokenizers.base import Tokenizer

with epy.lazy_imports():  # Files that are no store are read, or refused, without it.
    import tensorstore as ts

FORMAT = "k3train token store"
# Versions 1 (text) and 2 (with images) have no draws and no validation split.
VERSION = 3
MANIFEST, FILES, VALIDATION, PROGRESS = "manifest.json", "files.json", "validation", "progress.json"
USUAL_SHARES = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)

Result = TypeVar("Result")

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
            before = storage.retry(path, lambda: open_array(path)[first:start].read().result())
            values = np.concatenate([before, values])
        except (ValueError, IndexError) as error:
            raise InputError(
                f"{path} cannot be continued: {storage.reason(error)}. Delete {path.parent}."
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


def damaged(path: epath.Path, error: Exception) -> K3Error:
    """Or the storage's fault, if it is to blame."""
    return storage.fault(path, error) or InputError(
        f"The token store {path} cannot be read: {storage.reason(error)}. Copy it again."
    )


def reading(path: epath.Path, read: Callable[[], Result]) -> Result:
    """`read()`, tried again while the storage fails. Any other failure means damage."""
    try:
        return storage.retry(path, read)
    except (ValueError, IndexError) as error:
        raise damaged(path, error) from error


def read_edges(root: epath.Path) -> np.ndarray:
    return reading(root, lambda: open_array(root / "blocks").read().result())


class Joined:
    """Stored arrays end to end, whose entries have `shape`. Each part's entries get its `shifts` added."""

    def __init__(
        self, paths: Sequence[epath.Path], sizes: Sequence[int], shape: tuple = (), shifts: Sequence = ()
    ) -> None:
        self._paths, self._shape, self._shifts = paths, shape, shifts
        self._starts, context = np.cumsum([0, *sizes]), cached_context()
        self._open = functools.cache(lambda part: open_array(paths[part], context))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read(self, part: int, which: Any) -> np.ndarray:
        flat = reading(self._paths[part], lambda: self._open(part)[which].read().result())
        return flat.reshape(-1, *self._shape) + (self._shifts[part] if len(self._shifts) else 0)

    def __getitem__(self, span: slice) -> np.ndarray:
        (start, stop, _), width, found = span.indices(len(self)), math.prod(self._shape), []
        while start < stop:
            part = int(self._starts.searchsorted(start, "right")) - 1
            first, end = self._starts[part], min(stop, self._starts[part + 1])
            found.append(self._read(part, slice((start - first) * width, (end - first) * width)))
            start = end
        return np.concatenate(found) if found else np.zeros((0, *self._shape), np.int64)

    def take(self, entries: np.ndarray) -> np.ndarray:
        """These entries, which ascend, of arrays of numbers."""
        parts, found = self._starts.searchsorted(entries, "right") - 1, [np.zeros(0, np.int64)]
        for part in np.unique(parts).tolist():
            own = entries[parts == part] - self._starts[part]
            # A few at a time, since each one may bring a page into memory.
            found += [self._read(part, own[i : i + 512]) for i in range(0, len(own), 512)]
        return np.concatenate(found)


def ends_of(root: epath.Path, documents: Sequence[int], tokens: Sequence[int]) -> Joined:
    """Of all the shards, which have so many documents and tokens."""
    paths = [shard_folder(root, shard) / "ends" for shard in range(len(documents))]
    return Joined(paths, documents, shifts=np.cumsum([0, *tokens]).tolist())


def draws_in(root: epath.Path, documents: Sequence[int]) -> Joined:
    return Joined([shard_folder(root, shard) / "draws" for shard in range(len(documents))], documents)


def read_manifest(root: epath.Path) -> dict[str, Any] | None:
    """The manifest, or None if `root` is not a token store."""
    path = root / MANIFEST
    if not storage.exists(path):
        if storage.exists(root / "blocks" / "zarr.json"):
            raise InputError(f"{path} is missing. Copy the whole token store again.")
        return None
    content = storage.read_bytes(path)
    if FORMAT.encode() not in content[:100]:
        return None
    try:
        manifest = json.loads(content)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Copy the token store again.") from error
    if manifest.get("version") not in range(1, VERSION + 1):
        raise InputError(
            f"{path} has format version {manifest.get('version')}, and this k3train reads up to "
            f"{VERSION}. Upgrade k3train, or prepare the data again."
        )
    return manifest


class TokenStore(DataSource):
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
        self._manifest, self._shares = manifest, manifest.get("held_shares", [])
        self.name = manifest["settings"]["list of input files"]
        self.draws = draws_in(root, manifest["shard_documents"]) if manifest["version"] >= 3 else None
        self._whole: np.ndarray | None = None
        if self._starts[-1] <= _READ_WHOLE:
            (self._whole,) = self._fetch([(0, self._starts[-1])])
        # A copy that stopped early should fail now, not hours into the run.
        self.read([(0, 1), (self._starts[-1] - 1, self._starts[-1])])

    @functools.cached_property
    def ends(self) -> Joined:
        sizes = self._manifest["shard_tokens"]
        counts = self._manifest.get("shard_documents") or list(map(self._documents_in, range(len(sizes))))
        return ends_of(self._root, counts, sizes)

    def _documents_in(self, shard: int) -> int:
        path = shard_folder(self._root, shard) / PROGRESS
        try:
            return json.loads(storage.read_bytes(path))["marks"][-1]["fingerprint"][0]
        except (FileNotFoundError, ValueError, LookupError) as error:
            raise damaged(path, error) from error

    def held_tokens(self, share: float) -> np.ndarray | None:
        if share not in self._shares:
            return None
        rows = Joined([self._root / "held"], [len(self._shares)], (len(self.edges) - 1,))
        return rows[(row := self._shares.index(share)) : row + 1][0]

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

        def fetch() -> list[np.ndarray]:
            requests = [self._request(start, stop) for start, stop in ranges]
            return [np.concatenate([future.result() for future in futures]) for futures in requests]

        return reading(self._root, fetch)

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(tokens, tokens == self._separator) for tokens in self._fetch(ranges)]
