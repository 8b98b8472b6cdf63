"""Ways to keep large arrays from living longer than they must, and to keep those that should."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

# What is saved for the backward pass whatever else is recomputed, and what is unless remat is `full`.
ALWAYS_SAVED, COSTLY = "always_saved", "costly"


def saved_as(name: str, arrays: Any) -> Any:
    return jax.tree.map(functools.partial(checkpoint_name, name=name), arrays)


def zeros_with(x: Array, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Array, Array]:
    """`x`, and zeros that cannot exist before it.

    Plain zeros depend on nothing, so XLA:GPU allocates those of every layer at the start of the step.
    """
    # Like `x`, so that in a `shard_map` the zeros vary over the same axes.
    x, zero = jax.lax.optimization_barrier((x, jnp.zeros_like(x, dtype, shape=())))
    return x, jnp.broadcast_to(zero, shape)


@jax.custom_vjp
def gradients_together(arrays: Any) -> Any:
    """`arrays`, none of whose gradients is used until all are there."""
    return arrays


gradients_together.defvjp(lambda x: (x, None), lambda _, found: (jax.lax.optimization_barrier(found),))


def choose(condition: Array, a: Array, b: Array | int) -> Array:
    """`jnp.where` for a small condition, which is not saved at full size for the gradient."""
    return jax.checkpoint(jnp.where, prevent_cse=False)(condition, a, b)


@jax.custom_vjp
def look_up(table: Array, ids: Array) -> Array:
    """`table[ids]`, NaN for an id out of range. The table's gradient exists only once it is needed."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def _look_up_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None]:
    no_columns, ids = saved
    gradient, zeros = zeros_with(gradient, (len(no_columns), gradient.shape[-1]), gradient.dtype)
    return zeros.at[ids].add(gradient), None


look_up.defvjp(lambda table, ids: (look_up(table, ids), (table[:, :0], ids)), _look_up_backward)
