"""Starts the programs of a pass of decoding, in order. Layers of one kind share a program."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from k3train.core.mesh import device_count, in_turn
from k3train.execution.decoding import taken_apart
from k3train.execution.model import Model, on_shards
from k3train.inference import steps
from k3train.inference.cache import ROWS, WHOLE, RowCache, place
from k3train.inference.draft import empty_draft_cache


@functools.lru_cache(128)
def program(step: Callable, structure: Any, *settings: Any) -> Callable:
    """It takes a part's leaves: flattening a module would cost a small model more than the token does."""

    def run(leaves: list, held: Any, given: Any) -> tuple[Any, Any]:
        part = jax.tree.unflatten(structure, leaves)
        local = on_shards(lambda *inputs: step(*inputs, *settings), part, (ROWS, ROWS), ROWS)
        held, made = local(part, held, place(part.mesh, given, ROWS))
        return held, (place(part.mesh, made[0], WHOLE), made[1]) if step is steps.draw else made

    return jax.jit(run, donate_argnums=1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _empty(part: Any, make: Callable, rows: int, capacity: int) -> Any:
    return on_shards(lambda part: make(part, rows, capacity), part, (), ROWS)(part)


def _no_tokens(model: Model, rows: int, capacity: int) -> jax.Array:
    return jax.numpy.zeros(rows, "int32")


class Decoder:
    """Holds a copy of a model's weights. Ids from `vocab_size` up are never drawn."""

    def __init__(self, model: Model, vocab_size: int | None = None) -> None:
        self.mesh, self.vocab_size = model.mesh, vocab_size or model.cfg.vocab_size
        self.ends, self.layers = parts = taken_apart(model)
        if self.mesh is None:  # Else programs compile again for the committed arrays that others give them.
            self.ends, self.layers = jax.device_put(parts, self.ends.lm_head[...].sharding)
        self._parts = [jax.tree.flatten(part) for part in (*self.layers, self.ends)]
        self._programs: dict[tuple, Callable] = {}

    def _run(self, step: Callable, part: int, held: Any, given: Any, *settings: Any) -> Any:
        if (key := (step, part, settings)) not in self._programs:
            leaves, structure = self._parts[part]
            self._programs[key] = functools.partial(program(step, structure, *settings), leaves)
        return in_turn(self.mesh, self._programs[key](held, given))

    def empty_cache(self, rows: int, capacity: int, drafts: bool = False) -> RowCache:
        """For at least `rows` rows of up to `capacity` tokens."""
        sizes = -(-rows // device_count(self.ends.setup.mesh)), capacity
        layers = [_empty(layer, type(layer).empty_cache, *sizes) for layer in self.layers]
        draft = _empty(self.ends, empty_draft_cache, *sizes) if drafts else None
        return RowCache(_empty(self.ends, _no_tokens, *sizes), layers, draft)

    def feed(self, cache: RowCache, index_B: Any, inputs: steps.Inputs, guesses: int = 0) -> tuple[Any, ...]:
        """The cache but for its lengths, what `steps.draw` reads, and each layer's notes for rewinding."""
        given, layers, notes = (cache.length_B, index_B, inputs), [], []
        draft, (flow, rows, *rest) = self._run(steps.start, -1, cache.draft, given, self.vocab_size, guesses)
        for number, caches in enumerate(cache.layers):
            (flow, caches), noted = self._run(steps.through, number, (flow, caches), rows, guesses > 0)
            layers.append(caches)
            notes.append(noted)
        return RowCache(cache.length_B, layers, draft), (flow, rows, *rest), notes

    def step(
        self, cache: RowCache, index_B: Any, inputs: steps.Inputs, guesses: int = 0
    ) -> tuple[Any, RowCache]:
        """Each row's tokens and log-probabilities, and the next cache, which takes the memory of this one.

        Each device counts `index` among its own rows of the cache, and None is all of them.
        """
        (length_B, layers, draft), fed, notes = self.feed(cache, index_B, inputs, guesses)
        held = length_B, draft
        (length_B, draft), (drawn, kept) = self._run(steps.draw, -1, held, fed, self.vocab_size, guesses)
        for number, caches in enumerate(layers if guesses else ()):
            if any(each.state is not None for each in caches):
                layers[number], _ = self._run(steps.rewind, number, caches, (kept, notes[number]), guesses)
        return drawn, RowCache(length_B, layers, draft)
