"""Batches for training and for evaluation. Batch n is a function of the settings and n alone."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from k3train.config.vision import VisionConfig
from k3train.data.batch import Batch, Chunk, pack_for
from k3train.data.loader.mixture import Component, Mixture
from k3train.data.loader.order import Order
from k3train.data.loader.position import Position
from k3train.data.sources.base import DataSource
from k3train.data.sources.spans import Spans, TokenRange
from k3train.data.threads import usable_cores

if TYPE_CHECKING:
    import grain

ALL = slice(None)
_ENDLESS = 2**40
_MOST_DECODERS = 8
_LOOK_UPS = 16


def _read_rows(rows: Sequence[tuple[DataSource, Sequence[TokenRange]]]) -> list[list[Chunk]]:
    """Asks each source once for all its rows, so that a store can fetch them side by side."""
    wanted: dict[DataSource, list[TokenRange]] = {}
    for source, ranges in rows:
        wanted.setdefault(source, []).extend(ranges)
    chunks = {source: iter(source.chunks(ranges)) for source, ranges in wanted.items()}
    return [[next(chunks[source]) for _ in ranges] for source, ranges in rows]


class Stream:
    """Global batches, of which each host reads its own rows."""

    def __init__(
        self, components: Sequence[Component], start: Position, vision: VisionConfig | None = None
    ) -> None:
        self.batch_size, self.seq_len = start.batch_size, start.seq_len
        self.next_batch = start.next_batch  # where the checkpoint stood; 0 for a new run
        self._start, self._vision = start, vision
        # Sorted by content, so that renaming or reordering sources changes no batch.
        self._components = sorted(components, key=lambda item: item.source.fingerprint)
        self._mixture = Mixture([item.share for item in self._components])
        self._orders = [
            Order(item.train, start.sources[item.source.fingerprint].history, start.seq_len, start.seed)
            for item in self._components
        ]

    def _rows_before(self, n: int) -> int:
        if n < self._start.first_batch:
            raise ValueError(
                f"Batch {n} came before these settings began, at batch {self._start.first_batch}."
            )
        return (int(n) - self._start.first_batch) * self.batch_size

    def _locate(self, n: int, rows: slice) -> list[tuple[int, int]]:
        first = self._rows_before(n)
        return [self._mixture.locate(first + row) for row in range(self.batch_size)[rows]]

    def batch(self, n: int, rows: slice = ALL) -> Batch:
        """The given rows of global batch `n`, counted from 0."""

        def ranges(place: tuple[int, int]) -> tuple[DataSource, list[TokenRange]]:
            return self._components[place[0]].source, self._orders[place[0]].row(place[1])

        if any(item.train.reads_storage for item in self._components):
            with ThreadPoolExecutor(_LOOK_UPS) as pool:  # Each may wait for a bucket.
                wanted = list(pool.map(ranges, self._locate(n, rows)))
        else:
            wanted = list(map(ranges, self._locate(n, rows)))
        return pack_for(self._vision, _read_rows(wanted), self.seq_len)

    def row_sources(self, n: int, rows: slice = ALL) -> list[str]:
        """The name of each row's source."""
        return [self._components[i].name for i, _ in self._locate(n, rows)]

    def iterate(self, n: int, rows: slice = ALL) -> "grain.DatasetIterator[Batch]":
        """Batches from `n` on, read ahead in threads. Close it when done."""
        import grain

        batches = grain.MapDataset.range(n, n + _ENDLESS).map(functools.partial(self.batch, rows=rows))
        # Pillow decodes and resizes without the interpreter's lock.
        decoding = any(item.source.vision for item in self._components)
        threads = max(2, min(usable_cores(), _MOST_DECODERS) * decoding)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(4, threads))
        return iter(batches.to_iter_dataset(options))

    def advanced(self, n: int) -> Position:
        """Where the run stands once the batches before `n` are consumed."""
        sources = dict(self._start.sources)
        for item, rows in zip(self._components, self._mixture.counts(self._rows_before(n)), strict=True):
            key = item.source.fingerprint
            sources[key] = dataclasses.replace(sources[key], name=item.name, rows=rows)
        return dataclasses.replace(self._start, sources=sources, next_batch=int(n))

    def position(self, n: int) -> dict[str, Any]:
        """`advanced(n)` as the JSON that a checkpoint stores and `Corpus.stream` resumes from."""
        return self.advanced(n).to_json()


class EvalBatches:
    """At most `batches` batches, of rows spread evenly over `blocks`. No token appears twice."""

    def __init__(
        self, source: DataSource, blocks: Spans, seq_len: int, batch_size: int, batches: int
    ) -> None:
        self._source, self._blocks, self._seq_len, self._batch_size = source, blocks, seq_len, batch_size
        self._available = -(-blocks.size // seq_len)
        self.rows = min(self._available, batches * batch_size)

    def __len__(self) -> int:
        return -(-self.rows // self._batch_size)

    def in_batches_of(self, batch_size: int) -> "EvalBatches":
        """The same rows."""
        other = copy.copy(self)
        other._batch_size = batch_size
        return other

    def _row(self, row: int) -> list[TokenRange]:
        if row >= self.rows:
            return []
        start = row * self._available // self.rows * self._seq_len
        return list(self._blocks.cut(start, start + self._seq_len))

    def batch(self, i: int, rows: slice = ALL) -> Batch:
        """The given rows of batch `i`. Rows past the end of the data are all padding."""
        numbers = range(i * self._batch_size, (i + 1) * self._batch_size)[rows]
        chunks = _read_rows([(self._source, self._row(row)) for row in numbers])
        return pack_for(self._source.vision, chunks, self._seq_len)
