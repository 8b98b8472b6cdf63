"""An engine's sizes: those that its caller gives, and the layout of the pool that follows from a model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from k3train.config.posttrain import RlConfig
from k3train.errors import InputError
from k3train.inference.request import is_whole
from k3train.model.sublayer import Cache

_SHORTEST_PAGE, _SHORTEST_BLOCK, _LONGEST_BLOCK = 256, 16, 512
# A row's length is part of its checkpoint.
_LENGTH_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Budget:
    """What one class of requests may use."""

    rows: int
    """Requests that run together."""
    longest: float = math.inf
    """Tokens in the longest prompt of the class."""
    tokens: int | None = None
    """Tokens that its pages hold, at least one full row on each device. None: enough for all of its rows."""
    prefill: float = math.inf
    """Tokens of prompts that a device reads for it between two passes of decoding."""


@dataclasses.dataclass
class EngineConfig:
    budgets: Sequence[Budget]
    """Shortest first. The last has no longest prompt."""
    capacity: int
    """Tokens that a row holds: a prompt, and all but the last of its response."""
    chunks: Sequence[int]
    """The lengths that prefill is compiled for."""
    prefill_rows: int = 4
    """Rows that a device prefills at once."""
    decode_rows: Sequence[int] | None = None
    """Decoding is compiled for all of a device's rows, and for these. None: a quarter, if 4 or more."""
    block: int | None = None
    """Tokens in a hash block. None: about a quarter of a page, from 16 to 512."""
    page: int | None = None
    """Tokens in a page. None: as many as take the room of one layer's state."""
    cache_blocks: int = 0
    """The prefix cache has room for this many hash blocks, each with a checkpoint."""
    cache_bytes: int = 0
    """And for this much on each device. With neither, it is off."""
    host_bytes: int = 0
    """Host memory for what each device evicts."""
    vocab_size: int | None = None
    """Ids from this one up are never drawn."""
    draft_tokens: int | None = None
    """Guesses by the MTP layer for each pass of the model."""
    static_batch: bool = False
    """The requests come all at once, so the programs sample only if they do."""

    def __post_init__(self) -> None:
        for name in ("rows", "capacity", "block", "vocab_size"):
            if (value := getattr(self, name)) is not None and not is_whole(value, 1):
                raise InputError(f"{name} must be a positive integer, got {value!r}")
        self.chunks = sorted({min(chunk, self.capacity) for chunk in self.chunks})

    @property
    def rows(self) -> int:
        return sum(budget.rows for budget in self.budgets)

    @property
    def caches(self) -> bool:
        return bool(self.cache_blocks or self.cache_bytes)

    def class_of(self, prompt_length: int) -> int:
        return next(at for at, budget in enumerate(self.budgets) if prompt_length <= budget.longest)


def rollout_sizes(rl: RlConfig, rows: int, seq_len: int, vocab_size: int | None = None) -> EngineConfig:
    cache: dict[str, Any] = {"block": min(rl.cache_block, seq_len), "cache_blocks": rl.cache_blocks}
    host_bytes = int(rl.host_cache_gib * 2**30)
    return EngineConfig(
        [Budget(rows)], seq_len, [rl.cache_block], **cache, host_bytes=host_bytes, vocab_size=vocab_size
    )


class Layout(NamedTuple):
    """Every page has the same bytes, whether it holds entries or one group of a checkpoint."""

    devices: int
    block: int
    page: int
    row_pages: int
    """Pages in a full row."""
    groups: int
    """Pages in a checkpoint."""
    page_bytes: int
    state_bytes: int
    shares: tuple[int, ...]
    """The pages of a device that each class may hold."""
    pages: int
    """On each device."""
    host_pages: int
    """For each device."""


def _bytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def lay_out(cfg: EngineConfig, caches: Sequence[Cache], devices: int) -> Layout:
    """`caches` are the shapes of every sub-layer's, for one row of one token."""
    states, entries = ([_bytes(cache[part]) for cache in caches] for part in range(2))
    even = max(_SHORTEST_PAGE, max(states) // max(entries)) if any(entries) else cfg.capacity
    block = cfg.block or min(_LONGEST_BLOCK, max(_SHORTEST_BLOCK, 1 << (even // 4).bit_length() - 1))
    # As even a division of a row as whole blocks allow.
    page = cfg.page or -(-cfg.capacity // -(-cfg.capacity // (even + -even % block)))
    page += -page % block * cfg.caches
    row_pages, state_bytes = -(-cfg.capacity // page), _LENGTH_BYTES + sum(states)
    page_bytes = page * sum(entries) or (state_bytes + -state_bytes % 4) * cfg.caches
    groups, rows = -(-state_bytes // page_bytes) if cfg.caches else 0, -(-cfg.rows // devices)

    def share(budget: Budget) -> int:
        most = min(rows, budget.rows) * row_pages
        return min(most, max(row_pages, -(-budget.tokens // (page * devices)))) if budget.tokens else most

    shares, spare, host_pages = tuple(map(share, cfg.budgets)), 0, 0
    if cfg.caches:
        spare = math.ceil(cfg.cache_blocks * (groups + block / page) / devices)
        # A hit's checkpoint and last page stay pinned while they are copied.
        spare = max(spare + cfg.cache_bytes // page_bytes, groups + 1)
        host_pages = cfg.host_bytes // page_bytes
    pages = min(sum(shares), rows * row_pages) + spare
    return Layout(devices, block, page, row_pages, groups, page_bytes, state_bytes, shares, pages, host_pages)
