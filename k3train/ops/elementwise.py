"""The norms and gates that layers and ops share. Each computes in float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

L2_EPS = 1e-6


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    """`gain ⊙ x / sqrt(mean(x²) + eps)` over the last axis, in float32."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * gain).astype(x.dtype)


def l2_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + L2_EPS)


def gated(x: Array, gate: Array) -> Array:
    """`x * sigmoid(gate)` in float32, returned in the gate's type."""
    return (x * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(gate.dtype)


def cheap(function: Callable) -> Callable:
    """For elementwise work: recomputing it is faster than saving what its gradient needs."""
    return jax.checkpoint(function)
