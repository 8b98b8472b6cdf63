"""The gated norm in one pass, and its gradients in another. All heads of all tokens are one list of rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton.language import constexpr, tensor

from k3train.ops.triton_call import launch

# The rows of one program.
_SPAN = 512


@triton.jit
def _read(
    x_in: tensor, gate_in: tensor, start: tensor,
    R: constexpr, K: constexpr, EPS: constexpr, BLOCK_R: constexpr, BLOCK_K: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor]:  # fmt: skip
    """A block's places and which of them exist; its norm before the gain, the norm's scale, and the gate."""
    row, channel = start.to(tl.int64) + tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK_K)[None, :]
    places, real = row * K + channel, (row < R) & (channel < K)
    x = tl.load(x_in + places, real, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / K + EPS)
    return places, real, x * scale, scale, tl.sigmoid(tl.load(gate_in + places, real, 0.0).to(tl.float32))


@triton.jit
def norm_and_gate(
    x_in: tensor, gate_in: tensor, gain_in: tensor, y_out: tensor,
    R: constexpr, K: constexpr, EPS: constexpr, SPAN: constexpr, BLOCK_R: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    channel, first = tl.arange(0, BLOCK_K)[None, :], tl.program_id(0) * SPAN
    gain = tl.load(gain_in + channel, channel < K, 0.0)
    for offset in range(0, tl.minimum(SPAN, R - first), BLOCK_R):
        places, real, normed, _, gate = _read(x_in, gate_in, first + offset, R, K, EPS, BLOCK_R, BLOCK_K)
        tl.store(y_out + places, normed * gain * gate, real)


@triton.jit
def norm_and_gate_gradients(
    x_in: tensor, gate_in: tensor, gain_in: tensor, dy_in: tensor,
    dx_out: tensor, d_gate_out: tensor, d_gain_out: tensor,
    R: constexpr, K: constexpr, EPS: constexpr, SPAN: constexpr, BLOCK_R: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    channel, first = tl.arange(0, BLOCK_K)[None, :], tl.program_id(0) * SPAN
    gain, d_gain = tl.load(gain_in + channel, channel < K, 0.0), tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    for offset in range(0, tl.minimum(SPAN, R - first), BLOCK_R):
        places, real, normed, scale, gate = _read(x_in, gate_in, first + offset, R, K, EPS, BLOCK_R, BLOCK_K)
        passed = tl.load(dy_in + places, real, 0.0).to(tl.float32) * gate
        d_gain += passed * normed
        passed *= gain
        tl.store(d_gate_out + places, passed * normed * (1 - gate), real)
        tl.store(dx_out + places, scale * (passed - normed * (tl.sum(passed * normed, 1)[:, None] / K)), real)
    tl.store(d_gain_out + tl.program_id(0) * K + channel, tl.sum(d_gain, 0)[None, :], channel < K)


def _programs(x: Array) -> int:
    return triton.cdiv(x.size // x.shape[-1], _SPAN)


def _launch(kernel: Any, eps: float, x: Array, *rest: Array, out: Any) -> Any:
    size, block = x.shape[-1], triton.next_power_of_2(x.shape[-1])
    blocks = {"SPAN": _SPAN, "BLOCK_R": min(max(2048 // block, 1), _SPAN), "BLOCK_K": block}
    return launch(
        kernel, x, *rest, out_shape=out, grid=_programs(x), R=x.size // size, K=size, EPS=eps, **blocks
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def triton_gated_norm(x_BTHK: Array, gate_BTHK: Array, gain_K: Array, eps: float) -> Array:
    """`gated_norm` for NVIDIA GPUs."""
    return _launch(norm_and_gate, eps, x_BTHK, gate_BTHK, gain_K, out=gate_BTHK)


def _backward(eps: float, saved: tuple[Array, Array, Array], dy_BTHK: Array) -> tuple[Array, Array, Array]:
    x_BTHK, gate_BTHK, gain_K = saved
    out = x_BTHK, gate_BTHK, jax.ShapeDtypeStruct((_programs(x_BTHK), len(gain_K)), jnp.float32)
    dx, d_gate, d_gains = _launch(norm_and_gate_gradients, eps, *saved, dy_BTHK, out=out)
    return dx, d_gate, d_gains.sum(0).astype(gain_K.dtype)


triton_gated_norm.defvjp(lambda *args: (triton_gated_norm(*args), args[:3]), _backward)
