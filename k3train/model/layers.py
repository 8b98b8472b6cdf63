"""The norm, the activation and the dense feed-forward."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.params import matrix
from k3train.ops.matmul import project


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    """`gain ⊙ x / sqrt(mean(x²) + eps)` over the last axis, in float32."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * gain).astype(x.dtype)


def gated(x: Array, gate: Array) -> Array:
    """`x * sigmoid(gate)` in float32, returned in the gate's type."""
    return (x * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(gate.dtype)


def situ_glu(
    cfg: ModelConfig,
    x: Array,
    weights: tuple[Array, ...],
    multiply: Callable[[Array, Array], Array] = project,
    scales: Array | None = None,
    narrow: Callable[[Array], Array] = lambda inner: inner,
) -> Array:
    """The feed-forward of dense layers and of all experts: a SwiGLU with both branches softly capped.

        y = (c tanh(g / c) ⊙ σ(g) ⊙ d tanh(u / d)) W_2,    g = x W_1,    u = x W_3

    `narrow` rounds the input of the last matrix, and `scales` then multiplies its rows.
    """
    gate_cap, up_cap = cfg.activation_situ_beta, cfg.activation_situ_linear_beta

    def situ(gate: Array, up: Array) -> Array:
        capped_gate = gate_cap * jnp.tanh(gate.astype(jnp.float32) / gate_cap)
        return gated(capped_gate * up_cap * jnp.tanh(up.astype(jnp.float32) / up_cap), gate)

    inner = narrow(cheap(situ)(multiply(x, weights[0]), multiply(x, weights[1])))
    if scales is not None:
        inner = cheap(lambda inner, scales: (inner * scales).astype(inner.dtype))(inner, scales)
    return multiply(inner, weights[2])


def cheap(function: Callable) -> Callable:
    """For elementwise work: recomputing it is faster than saving what its gradient needs."""
    return jax.checkpoint(function)


class FeedForward(nnx.Module):
    def __init__(self, cfg: ModelConfig, inner: int) -> None:
        self.cfg, std = cfg, cfg.initializer_range
        self.gate_proj = matrix(std, embed=cfg.hidden_size, inner=inner)
        self.up_proj = matrix(std, embed=cfg.hidden_size, inner=inner)
        self.down_proj = matrix(std, inner=inner, embed=cfg.hidden_size)

    def __call__(self, x_BTD: Array) -> Array:
        return situ_glu(self.cfg, x_BTD, (self.gate_proj[...], self.up_proj[...], self.down_proj[...]))
