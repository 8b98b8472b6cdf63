"""The stack with the layers outside and the microbatches inside, for weights that do not fit gathered.

A weight is gathered twice and its gradient reduced once, however many microbatches there are. All that
travels does so beside another sub-layer's arithmetic. While sub-layer i runs:

    forward:   the weights of i + 1 are gathered, and what i - 1 saved goes to the host;
    backward:  the weights of i - 1 are gathered, what it saved comes back, and i + 1's gradients are reduced.

Slots of the bank never change once they are filled, so the backward pass reads the last bank throughout.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from k3train.config.model import ModelConfig
from k3train.core.params import unfrozen
from k3train.core.stats import Stats
from k3train.execution import microbatches
from k3train.execution.remat import on_device, on_host
from k3train.execution.scans import ByKind, concatenate, flat_repeats
from k3train.execution.stack import run_sublayer
from k3train.model.attn_res import Depth
from k3train.model.setup import Tokens
from k3train.model.sublayer import Sublayer
from k3train.ops.blocks import block_at, with_block
from k3train.ops.buffers import zeros_with
from k3train.parallel.weights import (
    cut_gradients,
    fetch_and_reduce,
    fetch_weights,
    join_weights,
    reduce_gradients,
)

# The platforms on which `_Order.compute` makes a loop of a sub-layer.
SEALING = ("gpu",)


class _Place(NamedTuple):
    """What is static about a sub-layer: its kind, and its neighbours'."""

    before: str | None
    kind: str
    after: str | None


class _Order:
    """The sub-layers in the order of the forward pass, as loops whose bodies hold several."""

    def __init__(self, cfg: ModelConfig, tokens: Tokens) -> None:
        self.setup, self.period = tokens.setup, 2 * cfg.attn_res_block_size
        self._microbatches = microbatches.count_of(tokens)
        kinds = [kind for layer in cfg.layers for kind in layer]
        self.attention = {kind for kind, _ in cfg.layers}
        self.places = tuple(map(_Place, [None, *kinds[:-1]], kinds, [*kinds[1:], None]))
        self.in_stack = jnp.array([kinds[:at].count(kind) for at, kind in enumerate(kinds)], jnp.int32)
        self.loops = flat_repeats(self.places) if self.setup.compute.scan_layers else [(0, len(kinds), 1)]

    def take(self, stacks: Any, at: Array) -> Any:
        return jax.tree.map(lambda x: block_at(x, block_at(self.in_stack, at)), stacks)

    def put(self, stacks: Any, at: Array, layer: Any) -> Any:
        return jax.tree.map(lambda x, own: with_block(x, block_at(self.in_stack, at), own), stacks, layer)

    def fetch(self, stacks: ByKind, kind: str, at: Array) -> Sublayer:
        return fetch_weights(self.take(stacks[kind], at), self.setup.mesh, self.setup.dtype)

    def transfers(
        self, place: _Place, stacks: ByKind, kind: str | None, at: Array, pieces: Any = None
    ) -> Any:
        """What travels beside a sub-layer: the weights of `kind`, and the sums of the gradients' `pieces`."""
        mesh, shards = self.setup.mesh, kind and self.take(stacks[kind], at)
        if self._is_sealed(place):
            return fetch_and_reduce(shards, pieces, mesh, self.setup.dtype)
        return fetch_weights(shards, mesh, self.setup.dtype), reduce_gradients(pieces, mesh)

    def _is_sealed(self, place: _Place) -> bool:
        return (
            self.setup.platform in SEALING and self.setup.mesh.context == 1 and place.kind in self.attention
        )

    def compute(self, place: _Place, function: Callable, carry: Any) -> tuple[Any, Any]:
        """XLA:GPU takes any transfer between hosts to last 5 ms, and starts it that long before its end.

        So a sub-layer that sends nothing itself is a loop, if only of one trip, and all must start before it.
        """
        if not self._is_sealed(place) or self._microbatches > 1:
            return function(carry)
        with set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"}):
            carry, found = jax.lax.scan(lambda carry, _: function(carry), carry, length=1)
        return carry, jax.tree.map(lambda x: x[0], found)

    def run(self, step: Callable, carry: Any, inputs: list | None = None) -> tuple[Any, list]:
        """Folds `step(place, whether it may start a block, carry, input) -> (carry, output)`.

        Outputs are listed by loop and by place in its body. Given such a list, it runs backwards.
        """
        outputs, direction = [], 1 if inputs is None else -1
        for number, (start, size, count) in list(enumerate(self.loops))[::direction]:
            starts = (np.arange(start, start + size * count).reshape(count, size) % self.period == 0).any(0)

            def body(carry: Any, given: list, start: int = start, starts: Any = starts) -> tuple[Any, list]:
                found = list(given)
                for at in range(len(found))[::direction]:
                    carry, found[at] = step(self.places[start + at], starts[at], carry, given[at])
                return carry, found

            given = [None] * size if inputs is None else inputs[number]
            if count == 1:
                carry, found = body(carry, given)
            else:
                carry, found = jax.lax.scan(body, carry, given, count, reverse=direction < 0)
            outputs.append(found)
        return carry, outputs[::direction]

    def by_kind(self, outputs: list) -> ByKind:
        """Outputs stacked in the order of the layers."""
        parts = []
        for (start, _, count), found in zip(self.loops, outputs, strict=True):
            rounds = jax.tree.map(lambda x, count=count: x[None] if count == 1 else x, found)
            kinds = [place.kind for place in self.places[start : start + len(found)]]
            parts.append(
                {
                    kind: jax.tree.map(
                        lambda *xs: jax.lax.collapse(jnp.stack(xs, 1), 0, 2),
                        *(x for x, own in zip(rounds, kinds, strict=True) if own == kind),
                    )
                    for kind in set(kinds)
                }
            )
        return concatenate(parts)


@functools.cache
def _function(cfg: ModelConfig, kind: str) -> microbatches.Function:
    def add(
        partial: Array, bank: Array, module: Sublayer, layer: Array, tokens: Tokens
    ) -> tuple[Array, Stats]:
        y_BTD, stats, _ = run_sublayer(cfg, kind, partial, bank, module, layer, tokens, None, None)
        return partial + y_BTD, stats

    return add


def _moved(move: Callable[[Array], Array], saved: Any, tokens: Tokens) -> Any:
    """Small arrays, such as a row's ids, stay where they are."""
    least = tokens.segment_ids_BT.size * 64
    if not tokens.setup.compute.offload_activations:
        return saved
    return jax.tree.map(lambda x: move(x) if x.size >= least else x, saved)


def _forward(cfg: ModelConfig, stacks: ByKind, x_BTD: Array, tokens: Tokens) -> Any:
    order = _Order(cfg, tokens)

    def step(place: _Place, may_start: bool, carry: Any, _: None) -> Any:
        at, (bank, partial), weights, saved_before = carry
        coming, _ = order.transfers(place, stacks, place.after, at + 1)
        parked = _moved(on_host, saved_before, tokens)
        if may_start:
            bank, partial = Depth(bank, partial).closed(at // order.period, at % order.period == 0)

        def work(partial: Array) -> Any:
            function, whole = _function(cfg, place.kind), join_weights(weights, order.setup.mesh)
            partial, *found = microbatches.forward(function, partial, bank, whole, at // 2, tokens)
            return partial, found

        partial, (stats, saved) = order.compute(place, work, partial)
        # The next gather takes its index from here, so it cannot start early and hold memory.
        at, partial, coming, saved, stats = jax.lax.optimization_barrier(
            (at + 1, partial, coming, saved, stats)
        )
        return (at, Depth(bank, partial), coming, saved), (stats, parked)

    x_BTD, bank = zeros_with(x_BTD, (cfg.num_blocks, *x_BTD.shape), x_BTD.dtype)
    first = jnp.zeros((), jnp.int32)
    start = first, Depth(bank, x_BTD), order.fetch(stacks, order.places[0].kind, first), None
    (_, depth, _, saved), outputs = order.run(step, start)
    stats, parked = ([[pair[part] for pair in found] for found in outputs] for part in (0, 1))
    return (depth, order.by_kind(stats)), (stacks, tokens, depth.bank_NBTD, saved, parked)


def _backward(cfg: ModelConfig, kept: Any, cotangents: tuple[Depth, ByKind]) -> tuple[ByKind, Array, None]:
    (stacks, tokens, bank, saved, parked), (d_depth, d_stats) = kept, cotangents
    order, mesh = _Order(cfg, tokens), tokens.setup.mesh

    def step(place: _Place, may_start: bool, carry: Any, parked: Any) -> tuple[Any, None]:
        at, (d_bank, d_partial), weights, saved, pieces, gradients = carry
        coming, reduced = order.transfers(place, stacks, place.before, at - 1, pieces)
        saved_before = _moved(on_device, parked, tokens)
        d_losses = order.take(microbatches.losses_in(d_stats[place.kind]), at)

        def work(sums: tuple[Array, Array]) -> Any:
            d_partial, d_bank, d_weights = microbatches.backward(
                saved, bank, join_weights(weights, mesh), *sums, d_losses
            )
            return (d_partial, d_bank), cut_gradients(d_weights, mesh, tokens.setup.dtype)

        (d_partial, d_bank), pieces = order.compute(place, work, (d_partial, d_bank))
        if may_start:
            d_partial = jnp.where(at % order.period == 0, block_at(d_bank, at // order.period), d_partial)
        done = at, Depth(d_bank, d_partial), coming, saved_before, pieces, reduced
        at, *done, reduced = jax.lax.optimization_barrier(done)
        if place.after:
            gradients = gradients | {place.after: order.put(gradients[place.after], at + 1, reduced)}
        return (at - 1, *done, gradients), None

    last, d_depth, zero = jax.lax.optimization_barrier(
        (jnp.int32(len(order.places) - 1), d_depth, jnp.zeros(()))
    )
    zeros = jax.tree.map(lambda x: jnp.full(x.shape, zero, x.dtype), unfrozen(stacks))
    start = last, d_depth, order.fetch(stacks, order.places[-1].kind, last), saved, None, zeros
    (at, d_depth, _, _, pieces, gradients), _ = order.run(step, start, parked)
    kind = order.places[0].kind
    gradients[kind] = order.put(gradients[kind], at + 1, reduce_gradients(pieces, mesh))
    return gradients, d_depth.partial_BTD, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def stream_layers(cfg: ModelConfig, stacks: ByKind, x_BTD: Array, tokens: Tokens) -> tuple[Depth, ByKind]:
    """All the layers, from the embedding. `stacks` are this device's shards."""
    return _forward(cfg, stacks, x_BTD, tokens)[0]


stream_layers.defvjp(_forward, _backward)
