"""Ranges of positions, read as one sequence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class TokenRange(NamedTuple):
    """Positions `start` to `stop`, in a span that ends at `limit`."""

    start: int
    stop: int
    limit: int


class Spans:
    """The concatenation of the non-empty ranges `[starts[i], stops[i])`."""

    reads_storage = False  # in `cut`

    def __init__(self, starts: ArrayLike, stops: ArrayLike) -> None:
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        self.starts, self.stops = starts[stops > starts], stops[stops > starts]
        self._offsets = np.concatenate([[0], np.cumsum(self.stops - self.starts)])
        self.size = int(self._offsets[-1])

    def __len__(self) -> int:
        return len(self.starts)

    def cut(self, begin: int, end: int) -> Iterator[TokenRange]:
        """Elements `begin` to `end` of the sequence."""
        end = min(end, self.size)
        i = int(self._offsets.searchsorted(begin, "right")) - 1
        while begin < end:
            start, limit = int(self.starts[i]) + begin - int(self._offsets[i]), int(self.stops[i])
            stop = min(limit, start + end - begin)
            yield TokenRange(start, stop, limit)
            begin += stop - start
            i += 1

    def count_below(self, position: int) -> int:
        """How many elements are less than `position`."""
        return int(np.clip(position - self.starts, 0, self.stops - self.starts).sum())

    def take(self, which: np.ndarray) -> "Spans":
        return Spans(self.starts[which], self.stops[which])

    def partition(self, held: np.ndarray) -> "Split":
        """`held` marks the spans to hold out."""
        return self.take(~held), self.take(held)

    def split_at(self, position: int) -> "Split":
        before = Spans(self.starts, np.minimum(self.stops, position))
        return before, Spans(np.maximum(self.starts, position), self.stops)

    def merged(self) -> "Spans":
        """The same sequence, with ranges that touch made one."""
        gap = self.starts[1:] != self.stops[:-1]
        return Spans(self.starts[np.append(True, gap)], self.stops[np.append(gap, True)])


Split = tuple[Spans, Spans]
"""To train on, and to hold out."""
