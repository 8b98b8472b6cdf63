"""Speculative decoding: the MTP layer guesses several tokens, and one pass of the model checks them all."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from k3train.errors import InputError, NotFinite
from k3train.execution.model import Model, on_shards
from k3train.inference.cache import ROWS, empty_cache, for_decoding, place
from k3train.inference.prompts import bucket, check_sampling, checked_stops, is_whole, pad_prompts
from k3train.inference.sampling import BROKEN
from k3train.inference.speculation_steps import Sampling, State, begin, one_round, read

MOST_GUESSES = 64


@dataclasses.dataclass
class Tally:
    """Sums over rows. A prompt's first token comes from reading it, and is in none of them."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens: int = 0
    """The accepted guesses, and those that the model chose itself."""

    @property
    def accepted_length(self) -> float:
        """Tokens for each pass of the model."""
        return self.tokens / max(self.rounds, 1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty_state(model: Model, rows: int, capacity: int) -> State:
    local = on_shards(functools.partial(begin, capacity=capacity), model, (ROWS, ROWS), ROWS)
    return local(model, empty_cache(model, rows, capacity), *place(model, (jax.numpy.arange(rows),)))


@functools.lru_cache(16)
def _compiled(structure: Any, function: Callable, **sizes: int) -> Callable:
    """`function` of the model's leaves, the state, the sampling and inputs by row. Its result is whole."""

    def step(leaves: list, state: State, how: Sampling, *inputs: Any) -> tuple[State, Any]:
        model, whole = jax.tree.unflatten(structure, leaves), PartitionSpec()
        specs = (ROWS,) * (1 + len(inputs)) + (whole,)
        local = on_shards(functools.partial(function, **sizes), model, specs, ROWS)
        state, found = local(model, state, *place(model, inputs), how)
        return state, place(model, (found,), whole)[0]

    return jax.jit(step, donate_argnums=1)


def check_draft(model: Model, draft_tokens: int) -> None:
    if not is_whole(draft_tokens, 1, MOST_GUESSES + 1):
        raise InputError(f"draft_tokens must be an integer from 1 to {MOST_GUESSES}, got {draft_tokens!r}")
    if not model.cfg.mtp_layers:
        raise InputError(
            "This model has no MTP layer to draft with; an export never has one. Use the workdir of a run "
            "with model.mtp_layers 1, or train a draft model: k3train train --config draft --init-from SRC"
        )


def speculate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    draft_tokens: int,
    max_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    stop_ids: Collection[int] = (),
    top_p: float = 1.0,
    vocab_size: int | None = None,
    tally: Tally | None = None,
) -> Iterator[list[int | None]]:
    """As `stream`, with `draft_tokens` guesses a round. Its counts are added to `tally`.

    Greedy decoding gives the same tokens. Sampling gives the same distribution, but other draws for a seed.
    """
    check_draft(model, draft_tokens)
    check_sampling(max_tokens, temperature, top_p, seed)
    stops, (padded, lengths, chunk) = checked_stops(stop_ids, vocab_size), pad_prompts(model, prompts)
    count, longest = int(np.count_nonzero(lengths)), int(lengths.max(initial=0))
    if not count or not max_tokens:
        return

    # The draft reads one token ahead.
    model, padded = for_decoding(model), np.pad(padded, [(0, 0), (0, 1)])
    # Guesses may fall past the cache's end, but only those after the last token that is wanted.
    state = _empty_state(model, len(lengths), bucket(longest + max_tokens - 1))
    (leaves, structure), among = jax.tree.flatten(model), vocab_size or model.cfg.vocab_size
    prefill = _compiled(structure, read, vocab_size=among)
    advance = _compiled(structure, one_round, vocab_size=among, guesses=draft_tokens)
    heat = np.float32(max(temperature, 1e-20)) if temperature else None
    how: Any = np.uint32(seed), heat, np.float32(top_p) if top_p < 1 else None
    how = Sampling(*how)

    for start in range(0, longest, chunk):
        state, first = prefill(leaves, state, how, padded[:, start : start + chunk + 1], lengths - start)
        first = np.asarray(first)
    rows = _Rows(count, len(lengths) - count, max_tokens, set(stops))
    for row in range(count):
        rows.add(row, [int(first[row])])
    while (running := rows.left > 0).any():
        # The devices work on the next round while the caller has these tokens.
        state, found = advance(leaves, state, how, running)
        yield from rows.ready()
        new, counts = (np.asarray(x).tolist() for x in found)
        for row in np.flatnonzero(running).tolist():
            drafted, used = min(draft_tokens, int(rows.left[row])), rows.add(row, new[row][: counts[row]])
            if tally:
                tally.rounds += 1
                tally.drafted += drafted
                tally.accepted += min(counts[row] - 1, used)
                tally.tokens += used
    yield from rows.ready()


class _Rows:
    """Rows advance at their own pace, so their tokens wait here for the slowest."""

    def __init__(self, count: int, spare: int, max_tokens: int, stops: set[int]) -> None:
        self.left, self._stops = np.array([max_tokens] * count + [0] * spare), stops
        self._waiting: list[collections.deque[int]] = [collections.deque() for _ in range(count)]

    def add(self, row: int, tokens: list[int]) -> int:
        """Returns how many were of use, a stop token included."""
        tokens = tokens[: self.left[row]]
        for used, token in enumerate(tokens, 1):
            if token == BROKEN:
                raise NotFinite
            if token in self._stops:
                self.left[row] = 0
                return used
            self._waiting[row].append(token)
        self.left[row] -= len(tokens)
        return len(tokens)

    def ready(self) -> Iterator[list[int | None]]:
        queues = self._waiting
        while any(queues) and all(queue or not left for queue, left in zip(queues, self.left, strict=False)):
            yield [queue.popleft() if queue else None for queue in queues]
