"""Reads a checkpoint's weights one layer or one expert at a time, whatever mesh saved them."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from k3train import storage
from k3train.checkpoint.checksum import MODULUS, share_of_checksum
from k3train.checkpoint.metadata import read_metadata
from k3train.core.params import values
from k3train.errors import Damaged, K3Error
from k3train.execution.model import Model
from k3train.model.setup import Setup

# TensorStore fetches whole chunks, and left alone it would fetch all that a read touches at once.
_BYTES_IN_FLIGHT = 2**26
_INDEX_CACHE_BYTES = 2**24


class SliceReader:
    """The caller adds up what `read` finds of each array's checksum, and at last has `check` judge it."""

    def __init__(self, step: epath.Path) -> None:
        metadata = read_metadata(step)
        self._folder, self._expected = step / "weights", metadata.checksums["weights"]
        model = Model(metadata.model, Setup(tuning=metadata.tuning))
        frozen = model.frozen_paths() if metadata.base else set()
        self.stored = shapes = {path: x for path, x in values(model).items() if path not in frozen}
        base, cache = storage.kvstore(self._folder), {"total_bytes_limit": _INDEX_CACHE_BYTES}
        zarr = {"driver": "zarr", "recheck_cached_data": False}

        def open_all() -> dict[str, Any]:
            files = ts.KvStore.open({"driver": "ocdbt", "base": base, "cache_pool": cache}).result()
            opening = {path: ts.open(zarr, kvstore=files / f"{path}/", read=True) for path in shapes}
            return {path: future.result() for path, future in opening.items()}

        self._arrays: dict[str, Any] = self._reading(open_all)
        for path, array in self._arrays.items():
            if (array.shape, array.dtype.numpy_dtype) != ((like := shapes[path]).shape, like.dtype):
                raise Damaged(f"{self._folder}: the array {path} is not {like.dtype} {like.shape}")

    def _reading(self, action: Callable[[], Any]) -> Any:
        try:
            return storage.retry(self._folder, action)
        except K3Error:
            raise
        except ValueError as error:
            raise Damaged(f"{self._folder} cannot be read: {storage.reason(error)}") from error

    def read(self, path: str, index: tuple[int, ...], sums: Counter[str]) -> np.ndarray:
        """One layer or one expert of an array. Its share of the array's checksum is added to `sums`."""
        array, depth = self._arrays[path], len(index)
        chunk, whole = (
            array.chunk_layout.read_chunk.shape,
            np.empty(array.shape[depth:], self.stored[path].dtype),
        )
        cuts = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(whole.shape, chunk[depth:], strict=True)
        ]
        regions, at_once = itertools.product(*cuts), max(1, _BYTES_IN_FLIGHT // (4 * math.prod(chunk)))

        def fetch() -> list[np.ndarray]:
            reads = [array[*index, *region].read() for region in batch]
            return [read.result() for read in reads]

        while batch := list(itertools.islice(regions, at_once)):
            for region, block in zip(batch, self._reading(fetch), strict=True):
                whole[region] = block
                corner = (*index, *(cut.start for cut in region))
                sums[path] += share_of_checksum(block[(None,) * depth], corner)
        return whole

    def check(self, sums: Mapping[str, int]) -> None:
        """`sums` are those of reading every tensor once."""
        for path, found in sums.items():
            if found % MODULUS != self._expected.get(path):
                raise Damaged(f"{self._folder}: the array {path} does not match its checksum")
