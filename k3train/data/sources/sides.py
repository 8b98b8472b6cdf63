"""Which side of the held-out split each document of a source is on.

Each document has a *draw*: 32 bits of a hash of its content. It is held out if that lies in the lowest
`share` of the range. Where content was not hashed, the draw comes from a name and the document's number.
"""

import copy
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from k3train.data.sources.base import DataSource, block_documents
from k3train.data.sources.spans import Spans

Sides = tuple[Spans, Spans]
"""To train on, and to hold out."""

_DOCUMENTS_AT_ONCE = 2**22
_CACHED_RANGES = 2**22
# Numbered documents are drawn in this many runs for each doubling of their number.
_RUNS = 2**14


def draws_of(documents: Sequence[Any]) -> np.ndarray:
    """Each is a string, or `Interleaved`. The tokenizer plays no part, so that runs can be compared."""
    digests = []
    for document in documents:
        digest = hashlib.sha256()
        for part in getattr(document, "parts", (document,)):
            for piece in (part.encode(),) if isinstance(part, str) else part.frames:
                digest.update(piece)
        digests.append(digest.digest()[:4])
    return np.frombuffer(b"".join(digests), ">u4").astype(np.uint32)


def threshold(share: float) -> int:
    return int(share * 2**32)


def held_tokens(ends: Any, draws: Any, shares: Sequence[float]) -> np.ndarray:
    """`[shares, blocks]`, in one pass over the documents' ends and draws. `shares` must ascend."""
    firsts, before = block_documents(len(draws)), 0
    sums = np.zeros((len(shares) + 1, len(firsts) - 1), np.int64)
    for start in range(0, len(draws), _DOCUMENTS_AT_ONCE):
        own, drawn = (x[start : start + _DOCUMENTS_AT_ONCE] for x in (ends, draws))
        sizes, before = np.diff(own, prepend=before), own[-1]
        held = np.flatnonzero(drawn < threshold(shares[-1]))
        levels = np.searchsorted([threshold(share) for share in shares], drawn[held], "right")
        np.add.at(sums, (levels, firsts.searchsorted(start + held, "right") - 1), sizes[held])
    return sums.cumsum(0)[:-1]


class Sieved(Spans):
    """The blocks of a source, each with only one side's documents, which are looked up as they are read.

    Opening therefore costs the same however many documents there are. A block's range has the right size,
    but only `cut` gives true positions.
    """

    def __init__(self, source: DataSource, share: float, is_held: bool, sizes: np.ndarray) -> None:
        super().__init__(source.edges[:-1], source.edges[:-1] + sizes)
        self._source, self._share, self._is_held = source, share, is_held
        self._firsts = block_documents(source.documents)
        self.is_looked_up = bool(((sizes > 0) & (sizes < np.diff(source.edges))).any())
        in_a_block = int(self._firsts[1] * share) + 1
        self._ranges = functools.lru_cache(_CACHED_RANGES // in_a_block)(self._look_up)

    def _look_up(self, block: int) -> Spans:
        documents = slice(*self._firsts[block : block + 2])
        ends = self._source.ends[documents]
        own = (self._source.draws[documents] < threshold(self._share)) == self._is_held
        return Spans(np.r_[self._source.edges[block], ends[:-1]][own], ends[own]).merged()

    def cut(self, begin: int, end: int) -> Iterator[tuple[int, int, int]]:
        edges = self._source.edges
        for start, stop, limit in super().cut(begin, end):
            block = int(edges.searchsorted(start, "right")) - 1
            if limit == edges[block + 1]:
                yield start, stop, limit
            else:
                yield from self._ranges(block).cut(start - int(edges[block]), stop - int(edges[block]))

    def take(self, which: np.ndarray) -> Spans:
        taken = copy.copy(self)
        Spans.__init__(taken, self.starts[which], self.stops[which])
        return taken


def _is_usable(held: int, total: int, share: float) -> bool:
    return 0 < held <= total * max(0.5, 1.5 * share)


def _drawn(edges: np.ndarray, draws: np.ndarray, share: float, may_cut: bool) -> Sides:
    """For blocks that each have a draw."""
    starts, stops, sizes = edges[:-1], edges[1:], np.diff(edges)
    held = sizes * (draws < threshold(share))
    if share and not _is_usable(held.sum(), edges[-1], share):
        # Too few documents. The one with the lowest draw is the next that a larger share would take.
        held = sizes * (draws == draws[sizes > 0].min())
        if may_cut and held.sum() > edges[-1] * max(share, 0.1):
            held = np.minimum(held // 2, max(2, int(edges[-1] * share) // int(np.count_nonzero(held))))
        held *= held.sum() < edges[-1]
    return Spans(starts, stops - held), Spans(stops - held, stops)


def by_content(source: DataSource, share: float, may_cut: bool = True) -> Sides:
    """`may_cut`: of a source with too few documents, the end of one may be held out."""
    sizes = np.diff(source.edges)
    if len(sizes) == source.documents:
        return _drawn(source.edges, source.draws[:], share, may_cut)
    if (held := source.held_tokens(share) if share else 0 * sizes) is None:
        (held,) = held_tokens(source.ends, source.draws, [share])
    return Sieved(source, share, False, sizes - held), Sieved(source, share, True, held)


def _run_firsts(documents: int) -> np.ndarray:
    """Runs grow with their documents' numbers, never with the total, so added documents move none."""
    parts, step = [np.arange(min(documents, _RUNS))], 1
    while _RUNS * step < documents:
        parts.append(np.arange(_RUNS * step, min(2 * _RUNS * step, documents), step))
        step *= 2
    return np.concatenate(parts)


def by_number(source: DataSource, share: float, name: str) -> Sides:
    firsts = _run_firsts(source.documents)
    draws = draws_of([f"{name} {first}" for first in firsts.tolist()])
    bounds = np.append(firsts, source.documents)
    if source.documents <= 2 * _RUNS:
        return _drawn(source.document_starts(bounds), draws, share, may_cut=True)
    held = draws < threshold(share)
    # Held-out stretches start at the even ones, and stop at the odd.
    turns = source.document_starts(bounds[np.flatnonzero(np.diff(held, prepend=False, append=False))])
    edges = np.union1d(source.edges, turns)
    blocks, is_held = Spans(edges[:-1], edges[1:]), turns.searchsorted(edges[:-1], "right") % 2 == 1
    return blocks.take(~is_held), blocks.take(is_held)
