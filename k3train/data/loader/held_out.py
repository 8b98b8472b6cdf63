"""The evaluation batches of one source."""

import copy

from k3train.data.batch import Batch, pack_for
from k3train.data.loader.stream import ALL
from k3train.data.sources.source import Piece, Source, read_rows
from k3train.data.sources.spans import Spans


class HeldOut:
    """At most `batches` batches, of rows spread evenly over `blocks`. No token appears twice."""

    def __init__(self, source: Source, blocks: Spans, *, seq_len: int, batch_size: int, batches: int) -> None:
        self._source, self._blocks, self._seq_len, self._batch_size = source, blocks, seq_len, batch_size
        self._available = -(-blocks.size // seq_len)
        self.rows = min(self._available, batches * batch_size)

    def __len__(self) -> int:
        return -(-self.rows // self._batch_size)

    def in_batches_of(self, batch_size: int) -> "HeldOut":
        """The same rows."""
        other = copy.copy(self)
        other._batch_size = batch_size
        return other

    def _row(self, row: int) -> list[Piece]:
        if row >= self.rows:
            return []
        start = row * self._available // self.rows * self._seq_len
        return [Piece(*part) for part in self._blocks.cut(start, start + self._seq_len)]

    def batch(self, i: int, rows: slice = ALL) -> Batch:
        """The given rows of batch `i`. Rows past the end of the data are all padding."""
        numbers = range(i * self._batch_size, (i + 1) * self._batch_size)[rows]
        runs = read_rows([(self._source, self._row(row)) for row in numbers])
        return pack_for(self._source.vision, runs, self._seq_len)
