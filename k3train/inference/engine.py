"""Sampling for rollouts: requests come and go by the row, and share what they start with."""

import collections
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from k3train.errors import InputError, NotFinite
from k3train.execution.model import Model
from k3train.inference.prefix import PrefixTree
from k3train.inference.rows import Rows
from k3train.inference.sampling import BROKEN


class Sample(NamedTuple):
    name: Hashable
    ids: list[int]
    log_probs: list[float]
    """The model's own, at temperature 1 and over its whole head."""
    stopped: bool
    """It ended at a stop id, which is the last of `ids`."""


@dataclasses.dataclass
class _Request:
    name: Hashable
    ids: list[int]
    """The prompt and what has been drawn. A running request's row holds all but the last."""
    max_tokens: int
    key: int
    temperature: float
    log_probs: list[float] = dataclasses.field(default_factory=list)

    def result(self, stopped: bool = False) -> Sample:
        return Sample(self.name, self.ids[len(self.ids) - len(self.log_probs) :], self.log_probs, stopped)


class Engine:
    """Which requests end when depends on neither the mesh nor the cache. All processes make the same calls.

    Args:
        rows: Requests that decode together.
        capacity: The longest prompt plus response.
        block: Tokens in a page of the prefix cache, and in a piece of prefill.
        pool_blocks: The most blocks that the prefix cache holds; 0 turns it off.
        vocab_size: Ids from this one up are never drawn.
    """

    def __init__(
        self,
        *,
        rows: int,
        capacity: int,
        block: int,
        pool_blocks: int,
        stop_ids: Collection[int],
        vocab_size: int,
    ) -> None:
        for name, value, least in (
            ("rows", rows, 1),
            ("capacity", capacity, 2),
            ("block", block, 1),
            ("pool_blocks", pool_blocks, 0),
            ("vocab_size", vocab_size, 1),
        ):
            if value < least:
                raise InputError(f"{name} must be at least {least}, got {value!r}")
        self._size, self._capacity, self._block = rows, capacity, min(block, capacity)
        self._stop_ids, self._vocab_size = frozenset(map(int, stop_ids)), vocab_size
        self._tree = PrefixTree(pool_blocks, self._block)
        self._rows: Rows | None = None
        self._waiting: collections.deque[_Request] = collections.deque()
        self._running: dict[int, _Request] = {}
        # Prompt tokens that were computed, and that were taken from the cache.
        self.prefilled = self.reused = 0

    def load(self, model: Model) -> None:
        """Copies new weights, and forgets every prefix."""
        if self._waiting or self._running:
            raise RuntimeError("the engine has unfinished requests: pause it before loading weights")
        self._tree, self._vocabulary = PrefixTree(self._tree.size, self._block), model.cfg.vocab_size
        if self._rows and self._rows.layout == jax.tree.structure(model):
            self._rows.load(model)
        else:
            self.unload()
            self._rows = Rows(
                model, self._size, self._capacity, self._block, self._tree.size, self._vocab_size
            )

    def unload(self) -> None:
        """Frees the weights, the rows and the pool. Unfinished requests are dropped."""
        self.pause()
        self._rows = None

    def submit(
        self, name: Hashable, ids: Sequence[int], *, max_tokens: int, key: int, temperature: float = 1.0
    ) -> None:
        """A draw depends only on `key` and the token's position. Temperature 0 takes the likeliest token."""
        if not self._rows:
            raise RuntimeError("the engine has no weights: load a model first")
        prompt = np.asarray(ids)
        if prompt.ndim != 1 or not prompt.size or not np.issubdtype(prompt.dtype, np.integer):
            raise InputError(
                f"request {name!r}: ids must be a list of at least one token id, got {ids!r:.60}"
            )
        for good, problem in (
            (
                0 <= prompt.min() <= prompt.max() < self._vocabulary,
                f"ids must be 0 to {self._vocabulary - 1}",
            ),
            (max_tokens >= 1, f"max_tokens must be at least 1, got {max_tokens!r}"),
            (
                len(prompt) + max_tokens <= self._capacity,
                f"{len(prompt)} ids and max_tokens {max_tokens} exceed the capacity of {self._capacity}",
            ),
            (0 <= key < 2**32, f"key must be from 0 to 2**32 - 1, got {key!r}"),
            (0 <= temperature < math.inf, f"temperature must be finite and at least 0, got {temperature!r}"),
        ):
            if not good:
                raise InputError(f"request {name!r}: {problem}")
        self._waiting.append(_Request(name, prompt.tolist(), max_tokens, key, temperature))

    def step(self) -> list[Sample]:
        """Gives free rows to waiting requests, and decodes until some end. Empty only when idle."""
        if not self._rows:
            return []
        free = [row for row in range(self._size) if row not in self._running][: len(self._waiting)]
        self._running |= {row: self._waiting.popleft() for row in free}
        while free:
            free = self._start(self._rows, free)
        ended: list[Sample] = []
        while self._running and not ended:
            ended = self._draw(self._rows)
        return ended

    def pause(self) -> list[Sample]:
        """Takes back every unfinished request, in the order submitted, with what it has so far."""
        samples = [request.result() for request in (*self._running.values(), *self._waiting)]
        self._running.clear()
        self._waiting.clear()
        return samples

    def _start(self, rows: Rows, new: list[int]) -> list[int]:
        """Reads the prompts of `new` rows. Returns those put off, as another is computing what they need."""
        prompts = {row: self._running[row].ids[:-1] for row in new}
        hits, lengths, claimed = {}, {}, set()

        def piece_end(row: int, length: int) -> int:
            return min(length + self._block - length % self._block, len(prompts[row]))

        for row, ids in prompts.items():
            slots, length = self._tree.match(ids)
            if length < len(ids) and length // self._block < self._tree.size:
                if (wanted := tuple(ids[: piece_end(row, length)])) in claimed:
                    continue
                claimed.add(wanted)
            hits[row], lengths[row] = slots, length
            self.reused += length
            self.prefilled += len(ids) + 1 - length
        rows.restore(hits)
        while ends := {row: end for row, at in lengths.items() if (end := piece_end(row, at)) > at}:
            rows.prefill({row: prompts[row][lengths[row] : end] for row, end in ends.items()})
            self._remember(rows, ends.items())
            lengths = ends
        return [row for row in new if row not in hits]

    def _draw(self, rows: Rows) -> list[Sample]:
        """One token for each running request. Returns those that it ends."""
        feeds = {row: (r.ids[-1], r.key, len(r.ids), r.temperature) for row, r in self._running.items()}
        ended, lengths = {}, {}
        for (row, request), (token, log_prob) in zip(self._running.items(), rows.decode(feeds), strict=True):
            if token == BROKEN:
                self.pause()
                raise NotFinite
            request.log_probs.append(log_prob)
            if (stopped := token in self._stop_ids) or len(request.log_probs) >= request.max_tokens:
                ended[row] = stopped
            if row in ended or len(request.ids) % self._block == 0:
                lengths[row] = len(request.ids)
            request.ids.append(token)
        self._remember(rows, lengths.items())
        return [self._running.pop(row).result(stopped) for row, stopped in ended.items()]

    def _remember(self, rows: Rows, lengths: Iterable[tuple[int, int]]) -> None:
        """Caches the last block of rows that hold so many tokens."""
        slots = ((self._tree.add(self._running[row].ids[:length]), (row, length)) for row, length in lengths)
        # In a small pool a slot may be given out twice, and the later block is the one that has it.
        rows.save({slot: place for slot, place in slots if slot is not None})
