"""The norms and gates that layers and ops share. Each computes in float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

L2_EPS = 1e-6


def inner_products(a: Array, b: Array) -> Array:
    """Over the last axis, which is kept."""
    # It rounds nothing. Without it, XLA:CPU gives what follows to a library that is three times slower at it.
    return jax.lax.reduce_precision((a * b).sum(-1, keepdims=True), 8, 23)


def _normalize(x: Array, gain_D: Array, eps: float) -> tuple[Array, tuple[Array, ...]]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return (wide * scale * gain_D).astype(x.dtype), (x, scale, gain_D)


def _norm_gradients(eps: float, saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array]:
    (x, scale, gain_D), dy = saved, dy.astype(jnp.float32)
    product_SD, scale_S1 = (dy * x).reshape(-1, len(gain_D)), scale.reshape(-1, 1)
    along = inner_products(product_SD, gain_D).reshape(scale.shape) * (scale * scale / len(gain_D))
    d_gain_D = (product_SD * scale_S1).sum(0)
    return (scale * (dy * gain_D - along * x)).astype(x.dtype), d_gain_D.astype(gain_D.dtype)


_norm = jax.custom_vjp(lambda x, gain, eps: _normalize(x, gain, eps)[0], nondiff_argnums=(2,))
_norm.defvjp(_normalize, _norm_gradients)


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    """`gain ⊙ x / sqrt(mean(x²) + eps)` over the last axis, in float32."""
    by_hand = jnp.shape(gain) == x.shape[-1:] and isinstance(eps, int | float)
    return _norm(x, gain, eps) if by_hand else _normalize(x, gain, eps)[0]


def l2_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + L2_EPS)


@jax.custom_vjp
def gated(x: Array, gate: Array) -> Array:
    """`x * sigmoid(gate)` in float32, for two of one shape. It has the gate's type."""
    # Given `x * sigmoid(gate)`, XLA:CPU stores the sigmoid.
    return (x / (1 + jnp.exp(-gate.astype(jnp.float32)))).astype(gate.dtype)


def _gate_gradients(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, gate = saved
    share = jax.nn.sigmoid(gate.astype(jnp.float32))
    return (dy * share).astype(x.dtype), (dy * share * (1 - share) * x).astype(gate.dtype)


gated.defvjp(lambda *inputs: (gated(*inputs), inputs), _gate_gradients)


def cheap(function: Callable) -> Callable:
    """For elementwise work: recomputing it is faster than saving what its gradient needs."""
    return jax.checkpoint(function)
