"""Puts batches on the mesh. Each host reads only the rows that its own devices hold."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Generator, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from k3train.data.batch import Batch
from k3train.data.loader.stream import Stream


class Feed:
    def __init__(self, sharding: NamedSharding, batch_size: int, seq_len: int) -> None:
        self._sharding, self._shape = sharding, (batch_size, seq_len)
        regions = sharding.addressable_devices_indices_map(self._shape).values()
        self._rows = np.unique([range(batch_size)[region[0]] for region in regions if region])
        runs = np.split(self._rows, np.flatnonzero(np.diff(self._rows) > 1) + 1)
        self.slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]

    def _shard(self, own: np.ndarray, region: tuple[slice, ...]) -> np.ndarray:
        rows = range(self._shape[0])[region[0]]
        first = np.searchsorted(self._rows, rows.start)
        return own[first : first + len(rows), region[1]]

    def place(self, parts: Sequence[Batch]) -> Batch:
        """The global batch, from this host's `slices` of it."""

        def whole(*pieces: np.ndarray) -> jax.Array:
            own = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            shard = functools.partial(self._shard, own)
            return jax.make_array_from_callback(self._shape + own.shape[2:], self._sharding, shard)

        return jax.tree.map(whole, *parts)

    def batches(self, stream: Stream, skipped: Collection[int]) -> Generator[tuple[int, Batch], None, None]:
        """The stream's batches with their numbers, from its position on. Close it when done."""
        with contextlib.ExitStack() as stack:
            readers = [stream.iterate(stream.next_batch, rows) for rows in self.slices]
            for reader in readers:
                stack.callback(reader.close)
            for number, *parts in zip(itertools.count(stream.next_batch), *readers):
                if number not in skipped:
                    yield number, self.place(parts)
