"""What a caller gives the engine, checked: its sizes and modes, and requests."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from k3train.errors import InputError


def is_whole(number: Any, least: int, below: float = math.inf) -> bool:
    return isinstance(number, int | np.integer) and type(number) is not bool and least <= int(number) < below


def checked_prompt(name: str, prompt: Any, vocabulary: int) -> list[int]:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"{name} must be a list of at least one token id, got {prompt!r:.60}")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(f"{name} must hold ids from 0 to {vocabulary - 1}")
    return ids.tolist()


@dataclasses.dataclass
class EngineConfig:
    rows: int
    """Requests that decode together."""
    capacity: int
    """Tokens that a row holds: a prompt, and all but the last of its response."""
    block: int
    """Tokens in a chunk of prefill, and in a page of the prefix cache."""
    pool_blocks: int = 0
    """The most blocks that the prefix cache holds; 0 turns it off."""
    vocab_size: int | None = None
    """Ids from this one up are never drawn."""
    draft_tokens: int | None = None
    """Guesses by the MTP layer for each pass of the model."""
    static_batch: bool = False
    """The requests come all at once, so every program takes all rows, and samples only if they do."""

    def __post_init__(self) -> None:
        for name in ("rows", "capacity", "block", "vocab_size"):
            if (value := getattr(self, name)) is not None and not is_whole(value, 1):
                raise InputError(f"{name} must be a positive integer, got {value!r}")
        if self.draft_tokens and self.pool_blocks:
            raise InputError("draft_tokens: speculative decoding cannot use the prefix cache")
        self.block = min(self.block, self.capacity)


@dataclasses.dataclass
class SamplingParams:
    """As `generate` takes them. A draw depends only on `seed`, `index` and the token's position."""

    max_tokens: int = 32
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop_ids: Collection[int] = ()
    index: int = -1
    """From 0, its place among the requests that share the seed."""

    def __post_init__(self) -> None:
        given = self.stop_ids
        stops = np.asarray(list(given)).tolist() if isinstance(given, Iterable) else [None]
        for name, good, wanted in (
            ("max_tokens", is_whole(self.max_tokens, 0, 2**24), "from 0 to 2**24 - 1"),
            ("temperature", 0 <= self.temperature < math.inf, "finite and at least 0"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", is_whole(self.seed, 0, 2**32), "an integer from 0 to 2**32 - 1"),
            ("stop_ids", all(is_whole(stop, 0) for stop in stops), "a list of token ids"),
        ):
            if not good:
                raise InputError(f"{name} must be {wanted}, got {getattr(self, name)!r}")
        self.stop_ids = frozenset(stops)


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then `ids`."""
    params: SamplingParams
    embedded_TD: np.ndarray | None = None
    """For a prompt with images, what replaces its embedding."""
    ids: list[int] = dataclasses.field(default_factory=list)
    """What has been drawn so far."""
    log_probs: list[float] = dataclasses.field(default_factory=list)
    """The model's own, at temperature 1 and over its whole head."""
    done: bool = False
    stopped: bool = False
    """It ended at a stop id, which is the last of `ids`."""
    row: int = -1
    computed: int = 0
    """How many of `tokens` its row of the cache holds."""

    def append(self, token: int, log_prob: float) -> None:
        self.computed = len(self.tokens)
        self.tokens.append(token)
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.stopped = token in self.params.stop_ids
        self.done = self.stopped or len(self.ids) == self.params.max_tokens
