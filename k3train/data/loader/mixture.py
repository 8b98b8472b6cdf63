"""Which source each row comes from."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

from k3train.data.sources.base import DataSource
from k3train.data.sources.spans import Spans


@dataclasses.dataclass(frozen=True)
class Component:
    """An open source and its place in the mixture."""

    name: str
    share: Fraction
    source: DataSource
    train: Spans
    held_out: Spans


class Mixture:
    """Interleaves sources so that every stretch of rows is as near to their shares as whole rows allow."""

    def __init__(self, shares: Sequence[Fraction]) -> None:
        # Each source takes its part of the rows that those before it left.
        self._parts = [share / sum(shares[i:]) for i, share in enumerate(shares)]

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each source gives."""
        counts = []
        for part in self._parts:
            counts.append((2 * rows * part.numerator + part.denominator) // (2 * part.denominator))
            rows -= counts[-1]
        return counts

    def locate(self, row: int) -> tuple[int, int]:
        """The source of a row, and how many rows it gave before this one."""
        pairs = enumerate(zip(self.counts(row), self.counts(row + 1), strict=True))
        return next((source, before) for source, (before, after) in pairs if after > before)
