"""Which tokens of a source make its k-th row.

Each epoch shuffles the source's blocks, and the epochs laid end to end are one endless sequence of tokens. It
is cut into rows, so a long document stays in one piece. An epoch's rows are divided into shards of
consecutive rows, which are interleaved a row at a time, so neighbours in a batch come from far apart.

What has been read is therefore the start of each shard. After a change of row length the rest of the shards,
joined up, are a new sequence that is cut in the same way: no token is repeated or skipped.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.data.sources.spans import Spans, TokenRange

MAX_SHARDS = 2**14
_ENDLESS = 2**62


class Phase(NamedTuple):
    """A stretch of training with unchanged settings, and how many of a source's rows it read."""

    rows: int
    seq_len: int
    seed: int


def permutation(size: int, *key: int) -> np.ndarray:
    # NumPy keeps a bit generator's output the same in every release, but not `Generator.permutation`'s.
    return np.argsort(np.random.PCG64([part % 2**64 for part in key]).random_raw(size), kind="stable")


class _Interleave:
    """The shards of rows `first` to `stop`, in the order of their turns."""

    def __init__(self, first: int, stop: int, seed: int, epoch: int) -> None:
        self.first, self.stop = first, stop
        self.count = min(math.isqrt(stop - first - 1) + 1, MAX_SHARDS)
        self.sizes = self._turns(stop)
        places = permutation(self.count, seed, epoch, 1)
        self.starts = np.empty(self.count, np.int64)
        self.starts[places] = first + np.cumsum(self.sizes[places]) - self.sizes[places]

    def _turns(self, k: int) -> np.ndarray:
        """How many rows each shard has given before the k-th read."""
        rounds, extra = divmod(k - self.first, self.count)
        return rounds + (np.arange(self.count) < extra)

    def row(self, k: int) -> int:
        rounds, shard = divmod(k - self.first, self.count)
        return int(self.starts[shard]) + rounds

    def unread(self, k: int) -> list[tuple[int, int]]:
        """The ranges of rows that are left before the k-th read."""
        starts, stops = self.starts + self._turns(k), self.starts + self.sizes
        return sorted(zip(starts.tolist(), stops.tolist(), strict=True))


class _PhaseOrder:
    """One phase's reading of the unread parts of the sequence."""

    def __init__(self, unread: Spans, epoch_size: int, seq_len: int, seed: int) -> None:
        self._unread, self._epoch_size, self._seq_len, self._seed = unread, epoch_size, seq_len, seed
        self._epoch_shards = functools.lru_cache(maxsize=4)(self._make_shards)

    def _make_shards(self, epoch: int) -> _Interleave:
        # A row belongs to the epoch in which it starts.
        tokens = (self._unread.count_below(e * self._epoch_size) for e in (epoch, epoch + 1))
        first, stop = (-(-count // self._seq_len) for count in tokens)
        return _Interleave(first, stop, self._seed, epoch)

    def _ranges(self, first_row: int, stop_row: int) -> list[tuple[int, int]]:
        parts = self._unread.cut(first_row * self._seq_len, stop_row * self._seq_len)
        return [part[:2] for part in parts]

    def _shards(self, k: int) -> _Interleave:
        return self._epoch_shards(self._ranges(k, k + 1)[0][0] // self._epoch_size)

    def read(self, k: int) -> list[tuple[int, int]]:
        """The ranges of the sequence that make the k-th row read."""
        row = self._shards(k).row(k)
        return self._ranges(row, row + 1)

    def unread(self, k: int) -> Spans:
        """What is left of the sequence after k rows."""
        shards = self._shards(k)
        parts = [
            part for rows in [*shards.unread(k), (shards.stop, _ENDLESS)] for part in self._ranges(*rows)
        ]
        return Spans(*np.array(parts).T).merged()


class Order:
    """A source's rows for the present phase, after the phases in `history`."""

    def __init__(self, blocks: Spans, history: Sequence[Phase], seq_len: int, seed: int) -> None:
        self._blocks = blocks
        # The first phase's seed laid the sequence that later phases finish.
        self._shuffle_seed = history[0].seed if history else seed
        self._epoch = functools.lru_cache(maxsize=4)(self._shuffle)
        unread = Spans([0], [_ENDLESS])
        for phase in history:
            unread = _PhaseOrder(unread, blocks.size, phase.seq_len, phase.seed).unread(phase.rows)
        self._rows = _PhaseOrder(unread, blocks.size, seq_len, seed)

    def _shuffle(self, epoch: int) -> Spans:
        return self._blocks.take(permutation(len(self._blocks), self._shuffle_seed, epoch, 0))

    def row(self, k: int) -> list[TokenRange]:
        size = self._blocks.size
        return [
            part
            for start, stop in self._rows.read(k)
            for epoch in range(start // size, (stop - 1) // size + 1)
            for part in self._epoch(epoch).cut(max(start - epoch * size, 0), stop - epoch * size)
        ]
