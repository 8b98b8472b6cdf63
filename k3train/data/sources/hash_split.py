"""Holds out documents by a hash.

Each document has 32 bits of a hash of its content, and is held out if that lies in the lowest `share` of the
range. Where content was not hashed, the source's name and the document's number are.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from k3train.data.sources.base import DataSource, block_documents
from k3train.data.sources.fingerprint import content_hashes
from k3train.data.sources.spans import Spans, Split, TokenRange

_DOCUMENTS_AT_ONCE = 2**22
_CACHED_RANGES = 2**22
# Numbered documents are hashed in this many groups for each doubling of their number.
_GROUPS = 2**14


def threshold(share: float) -> int:
    return int(share * 2**32)


def held_tokens(ends: Any, hashes: Any, shares: Sequence[float]) -> np.ndarray:
    """`[shares, blocks]`, in one pass over the documents' ends and hashes. `shares` must ascend."""
    firsts, before = block_documents(len(hashes)), 0
    sums = np.zeros((len(shares) + 1, len(firsts) - 1), np.int64)
    for start in range(0, len(hashes), _DOCUMENTS_AT_ONCE):
        own, hashed = (x[start : start + _DOCUMENTS_AT_ONCE] for x in (ends, hashes))
        sizes, before = np.diff(own, prepend=before), own[-1]
        held = np.flatnonzero(hashed < threshold(shares[-1]))
        levels = np.searchsorted([threshold(share) for share in shares], hashed[held], "right")
        np.add.at(sums, (levels, firsts.searchsorted(start + held, "right") - 1), sizes[held])
    return sums.cumsum(0)[:-1]


class FilteredBlocks(Spans):
    """A source's blocks with only their training documents, or the others, looked up as they are read.

    Opening therefore costs the same however many documents there are. A block's range has the right size,
    but only `cut` gives true positions.
    """

    def __init__(self, source: DataSource, share: float, is_held: bool, sizes: np.ndarray) -> None:
        super().__init__(source.edges[:-1], source.edges[:-1] + sizes)
        self._source, self._share, self._is_held = source, share, is_held
        self._firsts = block_documents(source.documents)
        is_mixed = ((sizes > 0) & (sizes < np.diff(source.edges))).any()
        self.reads_storage = bool(is_mixed) and not isinstance(source.hashes, np.ndarray)
        in_a_block = int(self._firsts[1] * share) + 1
        self._ranges = functools.lru_cache(_CACHED_RANGES // in_a_block)(self._look_up)

    def _look_up(self, block: int) -> Spans:
        documents = slice(*self._firsts[block : block + 2])
        ends = self._source.ends[documents]
        own = (self._source.hashes[documents] < threshold(self._share)) == self._is_held
        return Spans(np.append(self._source.edges[block], ends[:-1])[own], ends[own]).merged()

    def cut(self, begin: int, end: int) -> Iterator[TokenRange]:
        edges = self._source.edges
        for start, stop, limit in super().cut(begin, end):
            block = int(edges.searchsorted(start, "right")) - 1
            if limit == edges[block + 1]:
                yield TokenRange(start, stop, limit)
            else:
                yield from self._ranges(block).cut(start - int(edges[block]), stop - int(edges[block]))

    def take(self, which: np.ndarray) -> Spans:
        taken = copy.copy(self)
        Spans.__init__(taken, self.starts[which], self.stops[which])
        return taken


def _split_blocks(edges: np.ndarray, hashes: np.ndarray, share: float, may_cut: bool) -> Split:
    """For blocks that each have a hash."""
    starts, stops, sizes = edges[:-1], edges[1:], np.diff(edges)
    held = sizes * (hashes < threshold(share))
    if share and not 0 < held.sum() <= edges[-1] * max(0.5, 1.5 * share):
        # Too few documents. The one with the lowest hash is the next that a larger share would take.
        held = sizes * (hashes == hashes[sizes > 0].min())
        if may_cut and held.sum() > edges[-1] * max(share, 0.1):
            held = np.minimum(held // 2, max(2, int(edges[-1] * share) // int(np.count_nonzero(held))))
        held *= held.sum() < edges[-1]
    return Spans(starts, stops - held), Spans(stops - held, stops)


def by_content(source: DataSource, share: float, may_cut: bool = True) -> Split:
    """`may_cut`: of a source with too few documents, the end of one may be held out."""
    sizes = np.diff(source.edges)
    if len(sizes) == source.documents:
        return _split_blocks(source.edges, source.hashes[:], share, may_cut)
    if (held := source.held_tokens(share) if share else 0 * sizes) is None:
        (held,) = held_tokens(source.ends, source.hashes, [share])
    return FilteredBlocks(source, share, False, sizes - held), FilteredBlocks(source, share, True, held)


def _group_firsts(documents: int) -> np.ndarray:
    """Groups grow with their documents' numbers, never with the total, so added documents move none."""
    parts, step = [np.arange(min(documents, _GROUPS))], 1
    while _GROUPS * step < documents:
        parts.append(np.arange(_GROUPS * step, min(2 * _GROUPS * step, documents), step))
        step *= 2
    return np.concatenate(parts)


def by_number(source: DataSource, share: float, name: str) -> Split:
    firsts = _group_firsts(source.documents)
    hashes = content_hashes([f"{name} {first}" for first in firsts.tolist()])
    bounds = np.append(firsts, source.documents)
    if source.documents <= 2 * _GROUPS:
        return _split_blocks(source.document_starts(bounds), hashes, share, may_cut=True)
    held = hashes < threshold(share)
    changes = np.flatnonzero(np.diff(held, prepend=False, append=False))
    return source.split_alternately(source.document_starts(bounds[changes]))
