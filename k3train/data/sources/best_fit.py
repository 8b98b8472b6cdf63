"""Best-fit packing from the number of items of each length, in a time that does not grow with those numbers.

The longest item goes first, and each into the fullest row that has room for it: of several, the one that was
added to last. Rows that have taken the same lengths are handled together, as a range of their numbers.
"""

import bisect
from typing import NamedTuple

import numpy as np


class _Fill(NamedTuple):
    """Each of `rows` in turn takes `each` items, from `first` on."""

    rows: range
    first: int
    each: int
    before: "_Fill | None"


class BestFit:
    """`counts[n]` items have the length n. They are numbered from the shortest."""

    def __init__(self, counts: np.ndarray, seq_len: int) -> None:
        self.rows, self._seq_len = 0, seq_len
        self._by_room: dict[int, list[tuple[range, _Fill]]] = {}
        self._rooms: list[int] = []  # its keys, in order
        stops = np.cumsum(counts)
        for length in np.flatnonzero(counts)[::-1].tolist():
            first, stop = int(stops[length] - counts[length]), int(stops[length])
            while first < stop:
                first += self._place(length, first, stop - first)
        groups = (group for same in self._by_room.values() for group in same)
        self._groups = sorted(((min(rows[0], rows[-1]), fill) for rows, fill in groups), key=lambda x: x[0])

    def _place(self, length: int, first: int, count: int) -> int:
        """Fills some rows alike, and returns how many of the items they took."""
        at = bisect.bisect_left(self._rooms, length)
        room = self._rooms[at] if at < len(self._rooms) else self._seq_len
        each = min(room // length, count)
        if at == len(self._rooms):
            rows, before = range(self.rows, self.rows + count // each), None
            self.rows = rows.stop
        else:
            waiting, before = self._by_room[room].pop()
            rows = waiting[::-1][: count // each]
            if len(rows) < len(waiting):
                self._by_room[room].append((waiting[: -len(rows)], before))
            elif not self._by_room[room]:
                del self._by_room[self._rooms.pop(at)]
        if (room := room - each * length) not in self._by_room:
            bisect.insort(self._rooms, room)
        self._by_room.setdefault(room, []).append((rows, _Fill(rows, first, each, before)))
        return len(rows) * each

    def items(self, row: int) -> np.ndarray:
        """In the order in which they went in."""
        fill: _Fill | None = self._groups[bisect.bisect_right(self._groups, row, key=lambda x: x[0]) - 1][1]
        parts = []
        while fill:
            parts.append(fill.first + fill.rows.index(row) * fill.each + np.arange(fill.each))
            fill = fill.before
        return np.concatenate(parts[::-1])
