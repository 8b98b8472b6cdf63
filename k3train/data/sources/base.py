"""What training needs of any source: its tokens by position, cut into blocks of whole documents."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from k3train.config.vision import VisionConfig
from k3train.data.batch import Chunk
from k3train.data.sources.spans import Spans, Split, TokenRange
from k3train.data.sources.tokenizing import Tokenized

# Blocks are what an epoch shuffles. Their number is bounded, so start-up does not grow with the corpus.
MAX_BLOCKS = 2**16


def block_documents(documents: int) -> np.ndarray:
    """The first document of each block, and then the number of documents."""
    blocks = min(documents, MAX_BLOCKS)
    return np.arange(blocks + 1, dtype=np.int64) * documents // blocks


def held_count(total: int, share: float) -> int:
    """How many of `total` to hold out: at least one if `share` is above 0, and never all."""
    return min(max(int(total * share), share > 0), total - 1)


def _hold_out_evenly(blocks: Spans, count: int) -> Split:
    held = np.zeros(len(blocks), bool)
    held[((np.arange(count) + 0.5) * len(blocks) / max(count, 1)).astype(np.int64)] = True
    return blocks.partition(held)


class DataSource:
    """Documents laid end to end. A subclass defines `read`, or else `chunks`."""

    documents: int
    fingerprint: str  # of the content, never of the path
    edges: np.ndarray  # the first token of each block, and then the number of tokens
    has_answers = False  # its scored tokens are answers, so that evaluation gives an accuracy
    vision: VisionConfig | None = None  # set if its chunks have pictures
    losses: Mapping[str, int] = {}  # how many of its documents are not trained on whole, by what befell them
    # For `hash_split`. Arrays by document, or anything that has their length and slices.
    ends: Any = None  # the position after each
    hashes: Any = None
    name: str | None = None  # hashed in place of content that was not

    @property
    def blocks(self) -> Spans:
        return Spans(self.edges[:-1], self.edges[1:])

    def describe_losses(self) -> str:
        """Empty if there are none."""
        return "; ".join(f"{count:,} {what}" for what, count in self.losses.items() if count)

    def held_tokens(self, share: float) -> np.ndarray | None:
        """Those of each block, if they were counted ahead for this share."""
        return None

    def document_starts(self, documents: np.ndarray) -> np.ndarray:
        """Where each starts, in ascending order. One past the last document starts at the end."""
        return np.where(documents > 0, self.ends.take(np.maximum(documents - 1, 0)), 0)

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each range of positions, its tokens and which of them end a document."""
        raise NotImplementedError

    def chunks(self, ranges: Sequence[TokenRange]) -> list[Chunk]:
        """Reads each range with the token after it, which is its last target."""
        found, chunks = self.read([(start, min(stop + 1, limit)) for start, stop, limit in ranges]), []
        for (start, stop, _), (tokens, last) in zip(ranges, found, strict=True):
            size = stop - start
            goes_on = len(tokens) > size and not last[size - 1]
            chunks.append(Chunk(tokens[:size], last[:size], int(tokens[size]) if goes_on else None))
        return chunks

    def split(self, share: float) -> Split:
        """Holds out evenly spread blocks, as in a data position of version 1."""
        blocks = self.blocks
        train, held = _hold_out_evenly(blocks, int(len(blocks) * share))
        if share == 0 or share / 4 <= held.size / blocks.size <= min(4 * share, 0.75):
            return train, held
        # With few or very uneven documents no choice of whole ones is near the share, so take the end.
        return blocks.split_at(blocks.size - max(2, int(blocks.size * share)))

    def split_alternately(self, cuts: np.ndarray) -> Split:
        """Holds out from the first of these positions to the second, the third to the fourth, and so on."""
        edges = np.union1d(self.edges, cuts)
        return Spans(edges[:-1], edges[1:]).partition(cuts.searchsorted(edges[:-1], "right") % 2 == 1)


class MemorySource(DataSource):
    """Tokens held in memory, each document followed by the separator."""

    def __init__(self, data: Tokenized, separator: int) -> None:
        self.ends, self.hashes = data.ends, data.hashes
        self._tokens, self._separator = data.tokens, separator
        self.documents, self.fingerprint = len(data.ends), data.fingerprint.hex()
        self.edges = self.document_starts(block_documents(self.documents))

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        parts = (self._tokens[start:stop] for start, stop in ranges)
        return [(tokens, tokens == self._separator) for tokens in parts]


class PackedSource(DataSource, abc.ABC):
    """Its examples must never be cut, so it packs its own rows. Each counts as `seq_len` positions.

    `fingerprint` must cover all that decides the rows, `seq_len` included.
    """

    def __init__(self, rows: int, seq_len: int) -> None:
        self.seq_len, self.edges = seq_len, block_documents(rows) * seq_len

    @abc.abstractmethod
    def row(self, number: int) -> Chunk:
        """Whole documents, of at most `seq_len` tokens in all."""

    def read_rows(self, numbers: Sequence[int]) -> list[Chunk]:
        return [self.row(number) for number in numbers]

    def chunks(self, ranges: Sequence[TokenRange]) -> list[Chunk]:
        if any(start % self.seq_len or stop - start != self.seq_len for start, stop, _ in ranges):
            raise ValueError(f"This source was packed for rows of {self.seq_len} tokens.")
        return self.read_rows([start // self.seq_len for start, _, _ in ranges])

    def split(self, share: float) -> Split:
        return _hold_out_evenly(self.blocks, held_count(len(self.blocks), share))
