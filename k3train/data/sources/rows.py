"""Sources whose examples must never be cut, and which therefore pack their own rows."""

import abc
from collections.abc import Sequence

from k3train.data.batch import Run
from k3train.data.sources.source import Piece, Source, block_documents
from k3train.data.sources.spans import Spans


def held_count(total: int, share: float) -> int:
    """How many of `total` to hold out: at least one if `share` is above 0, and never all."""
    return min(max(int(total * share), share > 0), total - 1)


class RowSource(Source, abc.ABC):
    """Each row counts as `seq_len` positions, its padding included, so that cuts fall only between rows.

    `fingerprint` must cover all that decides the rows, `seq_len` included.
    """

    def __init__(self, rows: int, seq_len: int) -> None:
        self.seq_len, self.edges = seq_len, block_documents(rows) * seq_len

    @abc.abstractmethod
    def row(self, number: int) -> Run:
        """Whole documents, of at most `seq_len` tokens in all."""

    def runs(self, pieces: Sequence[Piece]) -> list[Run]:
        if any(piece.start % self.seq_len or piece.stop - piece.start != self.seq_len for piece in pieces):
            raise ValueError(f"This source was packed for rows of {self.seq_len} tokens.")
        return [self.row(piece.start // self.seq_len) for piece in pieces]

    def split(self, share: float) -> tuple[Spans, Spans]:
        blocks = Spans(self.edges[:-1], self.edges[1:])
        held = self.spread(held_count(len(blocks), share))
        return blocks.take(~held), blocks.take(held)
