"""The mix in plain JAX, and the gradient that every backend uses: two passes over the bank."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.matmul import einsum

# `depth_mix`'s arguments -> the mix; and `[M, B, T]` each slot's logit, and the scale that normalises it.
# Those of a slot that is not filled may be anything finite.
Forward = Callable[[Array, Array, Array, Array, float], tuple[Array, Array, Array]]
# Up to so many slots, as in K3, are written out one by one, and so fuse. More would only grow the program.
_UNROLLED = 8


def _weights(logits_MBT: Array, filled_M: Array) -> Array:
    # An empty slot would have logit 0, and so some weight.
    return jax.nn.softmax(jnp.where(filled_M[:, None, None], logits_MBT, -jnp.inf), axis=0)


def _of_each(function: Callable[[Array], Array], bank_NBTD: Array, partial_BTD: Array) -> Array:
    """`[M, B, T]`. It is given matrices: on CPU, a sum of products over more axes can be ten times slower."""
    found = (function(x.reshape(-1, x.shape[-1]).astype(jnp.float32)) for x in (bank_NBTD, partial_BTD))
    return jnp.concatenate([*found]).reshape(-1, *partial_BTD.shape[:2])


def _mix(
    bank: Array, partial: Array, query_D: Array, filled_M: Array, eps: float
) -> tuple[Array, Array, Array]:
    scales_MBT = jax.lax.rsqrt(_of_each(lambda x: (x * x).mean(-1), bank, partial) + eps)
    logits_MBT = _of_each(lambda x: (x * query_D).sum(-1), bank, partial) * scales_MBT
    weights_MBT1 = _weights(logits_MBT, filled_M)[..., None]
    if len(bank) > _UNROLLED:
        mixed = (weights_MBT1[:-1] * bank).sum(0) + weights_MBT1[-1] * partial
    else:
        mixed = functools.reduce(
            jnp.add, (weight * x for weight, x in zip(weights_MBT1, (*bank, partial), strict=True))
        )
    return mixed.astype(partial.dtype), logits_MBT, scales_MBT


def _forward(
    forward: Forward, bank: Array, partial: Array, query_D: Array, filled_M: Array, eps: float
) -> Any:
    mixed, logits_MBT, scales_MBT = forward(bank, partial, query_D, filled_M, eps)
    weights_MBT = _weights(logits_MBT, filled_M)
    return (mixed, weights_MBT), (bank, partial, query_D, weights_MBT, logits_MBT, scales_MBT)


def _backward(forward: Forward, eps: float, saved: Any, cotangents: tuple[Array, Array]) -> tuple:
    bank, partial, query_D, weights_MBT, logits_MBT, scales_MBT = saved
    # Else XLA skips the rounding of the cotangent, and stores it in float32.
    dy_BTD = jax.lax.optimization_barrier(cotangents[0]).astype(jnp.float32)
    slots = (bank, partial) if len(bank) > _UNROLLED else (*bank, partial)
    products = ((x * dy_BTD).sum(-1).reshape(-1, *dy_BTD.shape[:2]) for x in slots)
    d_weights = jnp.concatenate([*products]) + cotangents[1]
    by_query = weights_MBT * (d_weights - (weights_MBT * d_weights).sum(0)) * scales_MBT
    by_itself = by_query * logits_MBT * scales_MBT / len(query_D)

    def gradient(x: Array, slots: Any) -> Array:
        a, b, c = (factor[slots][..., None] for factor in (weights_MBT, by_query, by_itself))
        return (a * dy_BTD + b * query_D - c * x).astype(x.dtype)

    d_query = einsum("nbt,nbtd->d", by_query[:-1], bank) + einsum("bt,btd->d", by_query[-1], partial)
    return gradient(bank, slice(-1)), gradient(partial, -1), d_query.astype(query_D.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def mix_by(forward: Forward, bank: Array, partial: Array, query_D: Array, filled_M: Array, eps: float) -> Any:
    """`depth_mix`, given a forward pass. XLA adds the bank's gradient to its running sum in the same pass."""
    return _forward(forward, bank, partial, query_D, filled_M, eps)[0]


mix_by.defvjp(_forward, _backward)
xla_mix = functools.partial(mix_by, _mix)
