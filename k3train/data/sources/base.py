"""What training needs of any source: its tokens by position, cut into blocks of whole documents."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.config.vision import VisionConfig
from k3train.data.batch import Chunk
from k3train.data.sources.spans import Spans
from k3train.data.sources.tokenizing import Tokenized

# Blocks are what an epoch shuffles. Their number is bounded, so start-up does not grow with the corpus.
MAX_BLOCKS = 2**16


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a source, in a block that ends at `limit`."""

    start: int
    stop: int
    limit: int


def block_documents(documents: int) -> np.ndarray:
    """The first document of each block, and then the number of documents."""
    blocks = min(documents, MAX_BLOCKS)
    return np.arange(blocks + 1, dtype=np.int64) * documents // blocks


class DataSource:
    """Documents laid end to end."""

    documents: int
    fingerprint: str  # of the content, never of the path
    edges: np.ndarray  # the first token of each block, and then the number of tokens
    has_answers = False  # its scored tokens are answers, so that evaluation gives an accuracy
    vision: VisionConfig | None = None  # set if its runs have pictures
    # For `k3train.data.sources.sides`. Arrays by document, or anything that has their length and slices.
    ends: Any = None  # the position after each
    draws: Any = None
    name: str | None = None  # in place of draws

    def held_tokens(self, share: float) -> np.ndarray | None:
        """Those of each block, if they were counted ahead for this share."""
        return None

    def document_starts(self, documents: np.ndarray) -> np.ndarray:
        """Where each starts, in ascending order. One past the last document starts at the end."""
        return np.where(documents > 0, self.ends.take(np.maximum(documents - 1, 0)), 0)

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each range of positions, its tokens and which of them end a document. Else replace `runs`."""
        raise NotImplementedError

    def runs(self, pieces: Sequence[Piece]) -> list[Chunk]:
        """Reads each piece with the token after it, which is its last target."""
        ranges = [(start, min(stop + 1, limit)) for start, stop, limit in pieces]
        runs = []
        for piece, (tokens, last) in zip(pieces, self.read(ranges), strict=True):
            size = piece.stop - piece.start
            goes_on = len(tokens) > size and not last[size - 1]
            runs.append(Chunk(tokens[:size], last[:size], int(tokens[size]) if goes_on else None))
        return runs

    def spread(self, count: int) -> np.ndarray:
        """Marks `count` of the blocks that are not empty, evenly spaced."""
        marked = np.zeros(np.count_nonzero(np.diff(self.edges)), bool)
        marked[((np.arange(count) + 0.5) * len(marked) / max(count, 1)).astype(np.int64)] = True
        return marked

    def split(self, share: float) -> tuple[Spans, Spans]:
        """The blocks to train on, and evenly spread ones to hold out, as in a data position of version 1."""
        blocks = Spans(self.edges[:-1], self.edges[1:])
        held = self.spread(int(len(blocks) * share))
        if share == 0 or share / 4 <= blocks.take(held).size / blocks.size <= min(4 * share, 0.75):
            return blocks.take(~held), blocks.take(held)
        # With few or very uneven documents no choice of whole ones is near the share, so take the end.
        cut = blocks.size - max(2, int(blocks.size * share))
        return (
            Spans(blocks.starts, np.minimum(blocks.stops, cut)),
            Spans(np.maximum(blocks.starts, cut), blocks.stops),
        )


class MemorySource(DataSource):
    """Tokens held in memory, each document followed by the separator."""

    def __init__(self, data: Tokenized, separator: int, draws: np.ndarray | None = None) -> None:
        self.ends, self.draws = data.ends, draws
        self._tokens, self._separator = data.tokens, separator
        self.documents, self.fingerprint = len(data.ends), data.fingerprint.hex()
        self.edges = np.concatenate([[0], data.ends[block_documents(self.documents)[1:] - 1]])

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        parts = (self._tokens[start:stop] for start, stop in ranges)
        return [(tokens, tokens == self._separator) for tokens in parts]


def read_rows(rows: Sequence[tuple[DataSource, Sequence[Piece]]]) -> list[list[Chunk]]:
    """Asks each source once for all its rows, so that a store can fetch them side by side."""
    wanted: dict[DataSource, list[Piece]] = {}
    for source, pieces in rows:
        wanted.setdefault(source, []).extend(pieces)
    runs = {source: iter(source.runs(pieces)) for source, pieces in wanted.items()}
    return [[next(runs[source]) for _ in pieces] for source, pieces in rows]


def held_count(total: int, share: float) -> int:
    """How many of `total` to hold out: at least one if `share` is above 0, and never all."""
    return min(max(int(total * share), share > 0), total - 1)


class PackedSource(DataSource, abc.ABC):
    """Each row counts as `seq_len` positions, its padding included, so that cuts fall only between rows.

    `fingerprint` must cover all that decides the rows, `seq_len` included.
    """

    def __init__(self, rows: int, seq_len: int) -> None:
        self.seq_len, self.edges = seq_len, block_documents(rows) * seq_len

    @abc.abstractmethod
    def row(self, number: int) -> Chunk:
        """Whole documents, of at most `seq_len` tokens in all."""

    def runs(self, pieces: Sequence[Piece]) -> list[Chunk]:
        if any(piece.start % self.seq_len or piece.stop - piece.start != self.seq_len for piece in pieces):
            raise ValueError(f"This source was packed for rows of {self.seq_len} tokens.")
        return [self.row(piece.start // self.seq_len) for piece in pieces]

    def split(self, share: float) -> tuple[Spans, Spans]:
        blocks = Spans(self.edges[:-1], self.edges[1:])
        held = self.spread(held_count(len(blocks), share))
        return blocks.take(~held), blocks.take(held)
