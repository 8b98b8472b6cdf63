"""Starts the programs of a pass of decoding, in order. Layers of one kind share a program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from k3train.core.flags import decoding_options
from k3train.core.mesh import in_turn
from k3train.execution.decoding import taken_apart
from k3train.execution.model import Model, on_shards
from k3train.inference import steps
from k3train.inference.cache import ROWS, WHOLE, RowCache, paged, place
from k3train.inference.draft import empty_draft_cache
from k3train.inference.sizes import Layout
from k3train.model.sublayer import Cache


@functools.lru_cache(128)
def program(step: Callable, structure: Any, *settings: Any) -> Callable:
    """It takes a part's leaves: flattening a module would cost a small model more than the token does."""

    def run(leaves: list, held: Any, given: Any) -> tuple[Any, Any]:
        part = jax.tree.unflatten(structure, leaves)
        local = on_shards(lambda *inputs: step(*inputs, *settings), part, (ROWS, ROWS), ROWS)
        held, made = local(part, held, place(part.mesh, given, ROWS))
        return held, (place(part.mesh, made[0], WHOLE), made[1]) if step in steps.FOR_HOSTS else made

    return jax.jit(run, donate_argnums=1, compiler_options=decoding_options(jax.default_backend()))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty(part: Any, shapes: Callable, sizes: tuple[int, ...]) -> list[Cache]:
    return on_shards(lambda part: [paged(x, *sizes) for x in shapes(part)], part, (), ROWS)(part)


def _of_layer(layer: Any) -> list[Cache]:
    return jax.eval_shape(lambda: layer.empty_cache(1, 1))


def _of_draft(model: Model) -> list[Cache]:
    return [jax.eval_shape(lambda: empty_draft_cache(model, 1, 1))]


def _of_row(model: Model) -> list[Cache]:
    """Its length, and a word of a spare page."""
    return [Cache(jax.ShapeDtypeStruct((1,), jnp.int32), jax.ShapeDtypeStruct((1, 1), jnp.uint32))]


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

    def cache_shapes(self, drafts: bool) -> list[Cache]:
        """Every sub-layer's, for one row of one token."""
        by_kinds = {layer.kinds: layer for layer in self.layers}
        shapes = {kinds: _of_layer(layer) for kinds, layer in by_kinds.items()}
        return [x for layer in self.layers for x in shapes[layer.kinds]] + (
            _of_draft(self.ends) if drafts else []
        )

    def empty_cache(self, rows: int, layout: Layout, drafts: bool = False) -> RowCache:
        """With so many rows on each device."""
        sizes = rows, layout.pages, layout.page
        layers = [_empty(layer, _of_layer, sizes) for layer in self.layers]
        draft = _empty(self.ends, _of_draft, sizes)[0] if drafts else None
        has_entries = drafts or jax.tree.leaves([x.entries for layer in layers for x in layer])
        words = 0 if has_entries else layout.page_bytes // 4
        [(length_B, spare)] = _empty(self.ends, _of_row, (rows, layout.pages, words))
        return RowCache(length_B, layers, draft, spare if words else None)

    def feed(
        self,
        cache: RowCache,
        index_B: Any,
        table_BN: Any,
        inputs: steps.Inputs,
        guesses: int = 0,
        images: Any = None,
    ) -> tuple[Any, ...]:
        """The cache but for its lengths, what `steps.draw` reads, and each layer's notes for rewinding."""
        given, layers, notes = (cache.length_B, index_B, table_BN, inputs), [], []
        draft, (flow, rows, *rest) = self._run(steps.start, -1, cache.draft, given, self.vocab_size, guesses)
        if images:
            flow, _ = self._run(steps.put_images, -1, flow, images)
        for number, caches in enumerate(cache.layers):
            (flow, caches), noted = self._run(steps.through, number, (flow, caches), rows, guesses > 0)
            layers.append(caches)
            notes.append(noted)
        return cache._replace(layers=layers, draft=draft), (flow, rows, *rest), notes

    def step(
        self,
        cache: RowCache,
        index_B: Any,
        table_BN: Any,
        inputs: steps.Inputs,
        guesses: int = 0,
        images: Any = None,
        scores: bool = False,
    ) -> tuple[Any, Any, RowCache]:
        """What `steps.draw` and, if asked, `steps.score` give; and the next cache, in the memory of this one.

        Each device counts `index` among its own rows, where None is all, and `table` among its own pages.
        """
        (length_B, layers, draft, spare), fed, notes = self.feed(
            cache, index_B, table_BN, inputs, guesses, images
        )
        held, scored = (length_B, draft), None
        held, (drawn, (kept, following_BT)) = self._run(steps.draw, -1, held, fed, self.vocab_size, guesses)
        if scores:
            _, (scored, _) = self._run(steps.score, -1, None, (fed[0], following_BT), self.vocab_size)
        for number, caches in enumerate(layers if guesses else ()):
            if any(each.state is not None for each in caches):
                layers[number], _ = self._run(steps.rewind, number, caches, (kept, notes[number]), guesses)
        return drawn, scored, RowCache(held[0], layers, held[1], spare)
