"""Takes several microbatches through one sub-layer, whose weights are gathered once for all of them.

The two passes are separate functions, so that their caller decides when weights and activations travel.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.core.params import map_params, unfrozen
from k3train.core.stats import Stats, Sum, is_loss, merge_along
from k3train.execution.remat import checkpointed, input_in_fp8, restored
from k3train.model.setup import Tokens
from k3train.model.sublayer import Sublayer
from k3train.ops.blocks import block_at, with_block
from k3train.parallel.weights import cut_gradients, fetch_weights, join_weights, reduce_gradients

# (the running sum, the bank, a sub-layer, its layer's number, tokens) -> the next running sum, and statistics
Function = Callable[[Array, Any, Any, Any, Tokens], tuple[Array, Stats]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands for a saved array that the backward pass is handed again: the bank, or a weight."""

    index: int = dataclasses.field(metadata={"static": True})


def count_of(tokens: Tokens) -> int:
    return math.gcd(len(tokens.segment_ids_BT), tokens.setup.schedule.per_stage)


def _split(x: Array, count: int, axis: int = 0) -> Array:
    return x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])


def _given(bank_NCBTD: Any, weights: Sublayer, index: Array) -> tuple[Any, Sublayer]:
    """Weights are widened so that their gradients are float32. The compiler drops the round trip."""
    bank = jax.tree.map(lambda x: block_at(x, index, 1), bank_NCBTD)
    return bank, map_params(lambda spec, x: x if spec.frozen else x.astype(jnp.float32), weights)


def losses_in(stats: Stats) -> dict[str, Array]:
    """Those statistics that have a gradient."""
    return {name: x.value for name, x in stats.items() if is_loss(name)}


def _scan(step: Callable, carry: Any, inputs: Any, count: int) -> tuple[Any, Any]:
    if count > 1:
        return jax.lax.scan(step, carry, inputs)
    carry, found = step(carry, jax.tree.map(lambda x: x[0], inputs))
    return carry, jax.tree.map(lambda x: x[None], found)


# Jitted so that what a kind saves has one structure, however many bodies use it.
@functools.partial(jax.jit, static_argnums=0)
def forward(
    function: Function, x_BTD: Array, bank_NBTD: Any, weights: Sublayer, layer: Any, tokens: Tokens
) -> tuple[Array, Stats, Any]:
    """The result, the statistics, and what is saved, which holds neither the bank nor a weight."""
    count, compute = count_of(tokens), tokens.setup.compute
    bank_NCBTD = jax.tree.map(lambda x: _split(x, count, 1), bank_NBTD)

    def one(_: None, inputs: tuple[Array, Array, Array]) -> tuple[None, Any]:
        index, x_BTD, ids_BT = inputs

        def run(x_BTD: Array, bank: Any, module: Sublayer) -> tuple[Any, Stats]:
            y_BTD, stats = function(x_BTD, bank, module, layer, Tokens(ids_BT, tokens.setup))
            return (y_BTD, losses_in(stats)), {name: x for name, x in stats.items() if not is_loss(name)}

        given = _given(bank_NCBTD, weights, index)
        (y_BTD, losses), pull_back, stats = jax.vjp(
            checkpointed(run, compute, prevent_cse=False), x_BTD, *given, has_aux=True
        )
        saved, structure = jax.tree.flatten(pull_back)
        places = {id(x): _Given(at) for at, x in enumerate(jax.tree.leaves(given))}
        saved = [places.get(id(x), x) for x in saved]
        if not any(isinstance(x, _Given) for x in saved):
            raise RuntimeError("this version of JAX does not save a checkpoint's inputs as they are")
        saved = input_in_fp8(saved, (x_BTD,)) if compute.saved_activations == "fp8" else saved
        stats |= {name: Sum(x) for name, x in losses.items()}
        return None, (y_BTD, stats, jax.tree.unflatten(structure, saved))

    inputs = jnp.arange(count), _split(x_BTD, count), _split(tokens.segment_ids_BT, count)
    y_CBTD, stats, saved = _scan(one, None, inputs, count)[1]
    return y_CBTD.reshape(x_BTD.shape), merge_along(stats), saved


@jax.jit
def backward(
    saved: Any, bank_NBTD: Any, weights: Sublayer, dy_BTD: Array, d_bank_NBTD: Any, d_losses: Any
) -> tuple[Array, Any, Sublayer]:
    """The gradients of the input and of the whole weights; and `d_bank`, with this sub-layer's added."""
    count = len(jax.tree.leaves(saved)[0])
    bank_NCBTD, d_bank = jax.tree.map(lambda x: _split(x, count, 1), (bank_NBTD, d_bank_NBTD))

    def one(sums: tuple[Any, Sublayer], inputs: tuple[Array, Array, Any]) -> tuple[Any, Array]:
        index, dy_BTD, saved = inputs
        given = jax.tree.leaves(_given(bank_NCBTD, weights, index))
        pull_back = jax.tree.map(
            lambda x: given[x.index] if isinstance(x, _Given) else x,
            restored(saved),
            is_leaf=lambda x: isinstance(x, _Given),
        )
        dx_BTD, d_bank, d_weights = pull_back((dy_BTD, d_losses))
        d_bank = jax.tree.map(
            lambda x, d: with_block(x, index, block_at(x, index, 1) + d, 1), sums[0], d_bank
        )
        return (d_bank, jax.tree.map(jnp.add, sums[1], unfrozen(d_weights))), dx_BTD

    dy_BTD, zero = jax.lax.optimization_barrier((dy_BTD, jnp.zeros(()))) if count > 1 else (dy_BTD, 0.0)
    start = d_bank, jax.tree.map(lambda x: jnp.full(x.shape, zero, jnp.float32), unfrozen(weights))
    (d_bank, d_weights), dx_CBTD = _scan(one, start, (jnp.arange(count), _split(dy_BTD, count), saved), count)
    return dx_CBTD.reshape(dy_BTD.shape), jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), d_bank), d_weights


def _forward(function: Function, shards: Sublayer, x_BTD: Array, tokens: Tokens) -> Any:
    weights = join_weights(fetch_weights(shards, tokens.setup.mesh, tokens.setup.dtype), tokens.setup.mesh)
    y_BTD, stats, saved = forward(function, x_BTD, None, weights, None, tokens)
    return (y_BTD, stats), (shards, saved, tokens)


def _backward(_: Function, kept: Any, cotangents: tuple[Array, Stats]) -> tuple[Sublayer, Array, None]:
    (shards, saved, tokens), (dy_BTD, d_stats) = kept, cotangents
    mesh, dtype = tokens.setup.mesh, tokens.setup.dtype
    shards, dy_BTD = jax.lax.optimization_barrier((shards, dy_BTD))  # Else the first gather would be kept.
    weights = join_weights(fetch_weights(shards, mesh, dtype), mesh)
    dx_BTD, _, d_weights = backward(saved, None, weights, dy_BTD, None, losses_in(d_stats))
    return reduce_gradients(cut_gradients(d_weights, mesh, dtype), mesh), dx_BTD, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def by_microbatch(function: Function, shards: Sublayer, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
    """Both passes, for a sub-layer outside the stack. `function` gets no bank and no number."""
    return _forward(function, shards, x_BTD, tokens)[0]


by_microbatch.defvjp(_forward, _backward)
