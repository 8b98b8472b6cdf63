"""Which tokens of a source make its k-th row.

Each epoch shuffles the source's blocks, and the epochs laid end to end are an endless *tape*. The tape is
cut into rows, so a long document stays in one piece. An epoch's rows are divided into *lanes* of consecutive
rows, and reading takes one row from each lane in turn, so neighbours in a batch come from far apart.

What has been read is therefore the start of each lane. After a change of row length the rest of the lanes,
joined up, are a new tape that is cut in the same way: no token is repeated or skipped.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.data.sources.base import Piece
from k3train.data.sources.spans import Spans

MAX_LANES = 2**14
_ENDLESS = 2**62


class Leg(NamedTuple):
    """A stretch of training with unchanged settings, and how many of a source's rows it read."""

    rows: int
    seq_len: int
    seed: int


def permutation(size: int, *key: int) -> np.ndarray:
    # NumPy keeps a bit generator's output the same in every release, but not `Generator.permutation`'s.
    return np.argsort(np.random.PCG64([part % 2**64 for part in key]).random_raw(size), kind="stable")


class _Lanes:
    """The lanes of rows `first` to `stop`, in the order of their turns."""

    def __init__(self, first: int, stop: int, seed: int, epoch: int) -> None:
        self.first, self.stop = first, stop
        self.count = min(math.isqrt(stop - first - 1) + 1, MAX_LANES)
        self.sizes = self._turns(stop)
        places = permutation(self.count, seed, epoch, 1)
        self.starts = np.empty(self.count, np.int64)
        self.starts[places] = first + np.cumsum(self.sizes[places]) - self.sizes[places]

    def _turns(self, k: int) -> np.ndarray:
        """How many rows each lane has given before the k-th read."""
        rounds, extra = divmod(k - self.first, self.count)
        return rounds + (np.arange(self.count) < extra)

    def row(self, k: int) -> int:
        rounds, lane = divmod(k - self.first, self.count)
        return int(self.starts[lane]) + rounds

    def unread(self, k: int) -> list[tuple[int, int]]:
        """The ranges of rows that are left before the k-th read."""
        starts, stops = self.starts + self._turns(k), self.starts + self.sizes
        return sorted(zip(starts.tolist(), stops.tolist(), strict=True))


class _Rows:
    """One leg's reading of the unread parts of the tape."""

    def __init__(self, unread: Spans, epoch_size: int, seq_len: int, seed: int) -> None:
        self._unread, self._epoch_size, self._seq_len, self._seed = unread, epoch_size, seq_len, seed
        self._epoch_lanes = functools.lru_cache(maxsize=4)(self._make_lanes)

    def _make_lanes(self, epoch: int) -> _Lanes:
        # A row belongs to the epoch in which it starts.
        tokens = (self._unread.count_below(e * self._epoch_size) for e in (epoch, epoch + 1))
        first, stop = (-(-count // self._seq_len) for count in tokens)
        return _Lanes(first, stop, self._seed, epoch)

    def _tape(self, first_row: int, stop_row: int) -> list[tuple[int, int]]:
        parts = self._unread.cut(first_row * self._seq_len, stop_row * self._seq_len)
        return [(start, stop) for start, stop, _ in parts]

    def _lanes(self, k: int) -> _Lanes:
        return self._epoch_lanes(self._tape(k, k + 1)[0][0] // self._epoch_size)

    def read(self, k: int) -> list[tuple[int, int]]:
        """The ranges of the tape that make the k-th row read."""
        row = self._lanes(k).row(k)
        return self._tape(row, row + 1)

    def unread(self, k: int) -> Spans:
        """What is left of the tape after k rows."""
        lanes = self._lanes(k)
        parts = [part for rows in [*lanes.unread(k), (lanes.stop, _ENDLESS)] for part in self._tape(*rows)]
        return Spans(*np.array(parts).T).merged()


class Order:
    """A source's rows for the present leg, after the legs in `history`."""

    def __init__(self, blocks: Spans, history: Sequence[Leg], seq_len: int, seed: int) -> None:
        self._blocks = blocks
        # The first leg's seed laid the tape that later legs finish.
        self._tape_seed = history[0].seed if history else seed
        self._epoch = functools.lru_cache(maxsize=4)(self._shuffle)
        unread = Spans([0], [_ENDLESS])
        for leg in history:
            unread = _Rows(unread, blocks.size, leg.seq_len, leg.seed).unread(leg.rows)
        self._rows = _Rows(unread, blocks.size, seq_len, seed)

    def _shuffle(self, epoch: int) -> Spans:
        return self._blocks.take(permutation(len(self._blocks), self._tape_seed, epoch, 0))

    def row(self, k: int) -> list[Piece]:
        size = self._blocks.size
        return [
            Piece(*part)
            for start, stop in self._rows.read(k)
            for epoch in range(start // size, (stop - 1) // size + 1)
            for part in self._epoch(epoch).cut(max(start - epoch * size, 0), stop - epoch * size)
        ]
