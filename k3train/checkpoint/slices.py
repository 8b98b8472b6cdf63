"""Reads a checkpoint's weights one released tensor at a time, whatever mesh saved them."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from k3train import storage
from k3train.checkpoint.checksum import MODULUS, share_of_checksum
from k3train.checkpoint.record import Damaged, Unavailable, is_transient, read_record
from k3train.checkpoint.released import Tensor, to_released
from k3train.model.k3 import K3
from k3train.params import values

# TensorStore fetches whole chunks, and left alone it would fetch all that a read touches at once.
_BYTES_IN_FLIGHT = 2**26
_INDEX_CACHE_BYTES = 2**24


class SliceReader:
    """Each tensor must be read once. The last one of an array checks that array against its checksum."""

    def __init__(self, step: epath.Path) -> None:
        record = read_record(step)
        self._folder, self._cfg, self._expected = step / "weights", record.model, record.checksums["weights"]
        shapes = {path: x.shape for path, x in values(K3(self._cfg)).items()}
        self._unread = {path: math.prod(shape) for path, shape in shapes.items()}
        self._sums: collections.Counter[str] = collections.Counter()
        base, cache = storage.kvstore(self._folder), {"total_bytes_limit": _INDEX_CACHE_BYTES}
        zarr = {"driver": "zarr", "recheck_cached_data": False}
        with self._reading():
            files = ts.KvStore.open({"driver": "ocdbt", "base": base, "cache_pool": cache}).result()
            opening = {path: ts.open(zarr, kvstore=files / f"{path}/", read=True) for path in shapes}
            self._arrays: dict[str, Any] = {path: future.result() for path, future in opening.items()}
        for path, array in self._arrays.items():
            if array.shape != shapes[path] or array.dtype != ts.float32:
                raise Damaged(f"{self._folder}: the array {path} is not float32 {shapes[path]}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            reason = str(error).partition(" [")[0]
            if is_transient(error):
                raise Unavailable(self._folder, reason) from error
            raise Damaged(f"{self._folder} cannot be read: {reason}") from error

    def _slice(self, path: str, index: tuple[int, ...]) -> np.ndarray:
        array, depth = self._arrays[path], len(index)
        chunk, whole = array.chunk_layout.read_chunk.shape, np.empty(array.shape[depth:], np.float32)
        cuts = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(whole.shape, chunk[depth:], strict=True)
        ]
        regions, at_once = itertools.product(*cuts), max(1, _BYTES_IN_FLIGHT // (4 * math.prod(chunk)))
        while batch := list(itertools.islice(regions, at_once)):
            with self._reading():
                reads = [array[*index, *region].read() for region in batch]
                blocks = [read.result() for read in reads]
            for region, block in zip(batch, blocks, strict=True):
                whole[region] = block
                corner = (*index, *(cut.start for cut in region))
                self._sums[path] += share_of_checksum(block[(None,) * depth], corner)
        self._unread[path] -= whole.size
        if not self._unread[path] and self._sums[path] % MODULUS != self._expected.get(path):
            raise Damaged(f"{self._folder}: the array {path} does not match its checksum")
        return whole

    def read(self, tensor: Tensor) -> np.ndarray:
        """In float32, in its released shape."""
        return to_released(tensor, [self._slice(path, tensor.place) for path in tensor.paths])
