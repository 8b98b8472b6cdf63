"""Examples in order of length, from which rows of any length are packed without reading a token.

An example has an entry for its whole self, and a conversation also one for each earlier reply that it could
stop after. Entries of one length are in the order of their hashes, whatever the order of the files.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from k3train.data.sources.examples import SCORED

# An entry's tokens; those of the same example's next entry, or WHOLE; its 32-bit hash; and its first token.
COLUMNS = 4
LENGTH, NEXT, DRAW, START = range(COLUMNS)
WHOLE = 2**62

_TOKENS_AT_ONCE = 2**24
_ENTRIES_AT_ONCE = 2**20


def _reply_ends(tokens: Any) -> Iterator[np.ndarray]:
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        scored = tokens[start : start + _TOKENS_AT_ONCE + 1] >= SCORED
        yield start + 1 + np.flatnonzero(scored[:-1] & ~scored[1:])


def index_parts(tokens: Any, ends: np.ndarray, hashes: np.ndarray, pairs: bool) -> Iterator[np.ndarray]:
    """The entries, some at a time. `tokens` is an array, or anything that has its length and slices."""
    stops = ends if pairs else np.union1d(ends, np.concatenate(list(_reply_ends(tokens))))
    owners = ends.searchsorted(stops)
    lengths = stops - np.append(0, ends)[owners]
    order = np.lexsort((hashes[owners], lengths))
    for first in range(0, len(order), _ENTRIES_AT_ONCE):
        own = order[first : first + _ENTRIES_AT_ONCE]
        following = np.where(stops[own] == ends[owners[own]], WHOLE, lengths.take(own + 1, mode="clip"))
        draws = (hashes[owners[own]] >> np.uint64(32)).astype(np.int64)
        yield np.stack([lengths[own], following, draws, stops[own] - lengths[own]], axis=1)
