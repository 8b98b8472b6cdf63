"""The token store: its layout, and reading it.

manifest.json              version, tokenizer, separator, sources; the counts once it is complete
k3train-tokenizer.json     the tokenizer itself
files.json                 every input file
blocks/                    the first token of each block
held/                      for each of the usual shares to hold out, each block's held-out tokens
validation/                if the inputs have a validation split: a store of its own
shards/N/tokens/           documents end to end, with the separator after each
shards/N/ends/             the position after each document
shards/N/draws/            each document's hash, which decides whether it is held out
shards/N/items/, images/   if there are images: the table and the files of `k3train.data.sources.media`
rows/                      if there are images: where rows start, for the configs that it was packed for
shards/N/progress.json     where the making of this shard can restart

A store of conversations or pairs has each as a document, with the tokens of `k3train.data.sources.examples`
and hashes of 64 bits. In place of blocks/ and held/ it has:

index/                     the entries of `k3train.data.sources.length_index`
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath, epy

from k3train import storage
from k3train.data.formats import hub, splits
from k3train.data.sources.base import DataSource
from k3train.errors import InputError, K3Error
from k3train.tokenizers.base import Tokenizer

with epy.lazy_imports():  # Files that are no store are read, or refused, without it.
    import tensorstore as ts

FORMAT = "k3train token store"
# Versions 1 (text) and 2 (with images) have no hashes and no validation split. Version 4 holds conversations
# or pairs; documents are still written as version 3, which older releases read.
VERSION, TEXT_VERSION = 4, 3
INDEX = "index"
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
_INDEX_WHOLE = 2**22  # The same, for the ends and the hashes of so many documents.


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


class ShardedArray:
    """A store's arrays end to end. Entries have `shape`, and get their array's `shifts` added."""

    def __init__(
        self,
        root: epath.Path,
        names: list[str],
        sizes: Sequence[int],
        shape: tuple = (),
        shifts: Any = None,
        cached: bool = True,
    ) -> None:
        self._root, self._shape, self._shifts = root, shape, shifts
        self._starts = list(itertools.accumulate(sizes, initial=0))
        context = ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES * cached}})
        self._open = functools.cache(lambda shard: open_array(root / names[shard], context))

    def __len__(self) -> int:
        return self._starts[-1]

    def _request(self, start: int, stop: int) -> list[tuple[int, ts.Future]]:
        requests, width = [], math.prod(self._shape)
        while start < stop:
            shard = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[shard], min(stop, self._starts[shard + 1])
            requests.append(
                (shard, self._open(shard)[(start - first) * width : (end - first) * width].read())
            )
            start = end
        return requests

    def _entries(self, shard: int, request: ts.Future) -> np.ndarray:
        entries = request.result().reshape(-1, *self._shape)
        return entries if self._shifts is None else entries + self._shifts[shard]

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Ranges that are not empty, fetched side by side."""

        def fetch() -> list[np.ndarray]:
            requests = [self._request(start, stop) for start, stop in ranges]
            return [np.concatenate([self._entries(*request) for request in own]) for own in requests]

        return reading(self._root, fetch)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        return self.read([(start, stop)])[0] if start < stop else np.zeros((0, *self._shape), np.int64)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """These entries, which ascend, of arrays of numbers."""

        def fetch() -> Iterator[np.ndarray]:
            shards = np.searchsorted(self._starts, indices, "right") - 1
            for shard in np.unique(shards).tolist():
                own = indices[shards == shard] - self._starts[shard]
                for i in range(0, len(own), 512):  # A few at a time, since each may bring a page into memory.
                    yield self._entries(shard, self._open(shard)[own[i : i + 512]].read())

        return np.concatenate([indices[:0], *reading(self._root, lambda: list(fetch()))])

    def in_memory(self, most: int) -> Any:
        """All its entries, if there are at most so many, or else itself."""
        return self[:] if len(self) <= most else self


def sharded(root: epath.Path, name: str, sizes: Sequence[int], **options: Any) -> ShardedArray:
    """The array of this name in every shard."""
    return ShardedArray(root, [f"shards/{shard:05d}/{name}" for shard in range(len(sizes))], sizes, **options)


def document_ends(root: epath.Path, documents: Sequence[int], tokens: Sequence[int]) -> ShardedArray:
    """Of all the shards, which have so many documents and tokens."""
    return sharded(root, "ends", documents, shifts=np.cumsum([0, *tokens]))


def read_manifest(root: epath.Path) -> dict[str, Any] | None:
    """The manifest, or None if `root` is not a token store."""
    path = root / MANIFEST
    if not storage.exists(path):
        if any(storage.exists(root / name / "zarr.json") for name in ("blocks", "shards/00000/draws")):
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


def find(given: str, split: str) -> tuple[epath.Path, dict[str, Any]] | None:
    """The root and the manifest of the split that the path asks for, or else of `split`, or the only one."""
    wanted = splits.DatasetPath.of(given)
    if hub.is_hub(given) or not (manifest := read_manifest(root := storage.as_path(wanted.path))):
        return None
    own = [splits.TRAIN, VALIDATION] if manifest.get("validation") else [splits.TRAIN]
    if wanted.config or wanted.split not in (None, *own, *[splits.ALL] * (len(own) == 1)):
        raise InputError(f"{given}: this token store holds only {' and '.join(own)}, of one config.")
    if (wanted.split or split) != VALIDATION or VALIDATION not in own:
        return root, manifest
    if not (manifest := read_manifest(root / VALIDATION)):
        raise InputError(f"{root / VALIDATION} is missing. Copy the whole token store again.")
    return root / VALIDATION, manifest


def check_usable(root: epath.Path, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
    if not manifest["complete"]:
        raise InputError(f"{root} is an unfinished token store. Run its `k3train prepare` again.")
    if not tokenizer.reads((made_with := manifest["tokenizer"])["identity"]):
        raise InputError(
            f"{root / MANIFEST}: the store was made with the tokenizer {made_with['name']} "
            f"({made_with['identity']}), but this run's is {tokenizer.identity}. Set data.tokenizer to "
            f"{root}, or prepare the data again."
        )


class TokenStore(DataSource):
    """Opening reads a bounded amount, whatever the number of documents."""

    def __init__(self, root: epath.Path, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
        check_usable(root, manifest, tokenizer)
        self._root, self._manifest, self._separator = root, manifest, tokenizer.eos_id
        self.documents, self.fingerprint = manifest["documents"], manifest["fingerprint"]
        self.edges, self.name = read_edges(root), manifest["settings"]["list of input files"]
        self._tokens = sharded(root, "tokens", manifest["shard_tokens"]).in_memory(_READ_WHOLE)
        if manifest["version"] >= 3:
            self.hashes = sharded(root, "draws", manifest["shard_documents"]).in_memory(_INDEX_WHOLE)
        # A copy that stopped early should fail now, not hours into the run.
        self.read([(0, 1), (len(self._tokens) - 1, len(self._tokens))])

    @functools.cached_property
    def ends(self) -> Any:
        sizes = self._manifest["shard_tokens"]
        counts = self._manifest.get("shard_documents") or list(map(self._documents_in, range(len(sizes))))
        return document_ends(self._root, counts, sizes).in_memory(_INDEX_WHOLE)

    def _documents_in(self, shard: int) -> int:
        path = shard_folder(self._root, shard) / PROGRESS
        try:
            return json.loads(storage.read_bytes(path))["marks"][-1]["fingerprint"][0]
        except (FileNotFoundError, ValueError, LookupError) as error:
            raise damaged(path, error) from error

    def held_tokens(self, share: float) -> np.ndarray | None:
        if share not in (shares := self._manifest.get("held_shares", [])):
            return None
        rows = ShardedArray(self._root, ["held"], [len(shares)], (len(self.edges) - 1,))
        return rows[(row := shares.index(share)) : row + 1][0]

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        if isinstance(self._tokens, ShardedArray):
            parts = self._tokens.read(ranges)
        else:
            parts = [self._tokens[start:stop] for start, stop in ranges]
        return [(tokens, tokens == self._separator) for tokens in parts]
