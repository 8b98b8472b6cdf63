"""The convolution, SiLU and L2 norm in one pass, and their gradient as far as the convolution's output.

A program takes one head of q, of k and of v through a span of one row, a few tokens at a time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax import ShapeDtypeStruct as Shape
from triton.language import constexpr, tensor

from k3train.ops import elementwise
from k3train.ops.convolution.xla import input_gradients
from k3train.ops.triton_call import launch

EPS = tl.constexpr(elementwise.L2_EPS)
_SPAN = 256


@triton.jit
def _windows(
    x: tensor, halo: tensor, ids: tensor, row: tensor, head: tensor, token: tensor, channel: tensor,
    T: constexpr, H: constexpr, K: constexpr, W: constexpr, BLOCK_W: constexpr,
) -> tensor:  # fmt: skip
    """`[taps, tokens, channels]`: what each tap of each token reads; zero outside the token's document."""
    tap = tl.arange(0, BLOCK_W)[:, None, None]
    place, real = token[None, :, :] + tap, (tap < W) & (token[None, :, :] < T)
    ids += row * (T + W - 1)
    same = tl.load(ids + place, real, 0) == tl.load(ids + token + (W - 1), token < T, 0)[None, :, :]
    wanted, column = real & same & (channel[None, :, :] < K), head * K + channel[None, :, :]
    own = tl.load(x + (row * T + place - (W - 1)) * (3 * H * K) + column, wanted & (place >= W - 1), 0.0)
    if tl.min(token) < W - 1:
        own += tl.load(halo + (row * (W - 1) + place) * (3 * H * K) + column, wanted & (place < W - 1), 0.0)
    return own.to(tl.float32)


@triton.jit
def _of_taps(
    head: tensor, H: constexpr, K: constexpr, W: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr
) -> tuple[tensor, tensor]:
    """The places of a head's taps, and which of them exist."""
    tap, channel = tl.arange(0, BLOCK_W)[:, None, None], tl.arange(0, BLOCK_K)[None, None, :]
    return (tap * (3 * H) + head) * K + channel, (tap < W) & (channel < K)


@triton.jit
def convolve_qkv(
    x: tensor, halo: tensor, taps: tensor, ids: tensor, q: tensor, k: tensor, v: tensor,
    T: constexpr, H: constexpr, K: constexpr, W: constexpr,
    SPAN: constexpr, BLOCK_T: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr,
) -> None:  # fmt: skip
    spans, channel = (T + SPAN - 1) // SPAN, tl.arange(0, BLOCK_K)[None, :]
    row, first = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * SPAN
    for part in tl.static_range(3):
        head = part * H + tl.program_id(1)
        places, exist = _of_taps(head, H, K, W, BLOCK_K, BLOCK_W)
        weights = tl.load(taps + places, exist, 0.0)
        for start in range(first, tl.minimum(first + SPAN, T), BLOCK_T):
            token = start + tl.arange(0, BLOCK_T)[:, None]
            z = tl.sum(_windows(x, halo, ids, row, head, token, channel, T, H, K, W, BLOCK_W) * weights, 0)
            y = z * tl.sigmoid(z)
            if part < 2:
                y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] + EPS)
            out = (q, k, v)[part] + ((row * T + token) * H + tl.program_id(1)) * K + channel
            tl.store(out, y, (token < T) & (channel < K))


@triton.jit
def convolve_qkv_gradients(
    x: tensor, halo: tensor, taps: tensor, ids: tensor, dq: tensor, dk: tensor, dv: tensor,
    dz_out: tensor, d_taps_out: tensor,
    T: constexpr, H: constexpr, K: constexpr, W: constexpr,
    SPAN: constexpr, BLOCK_T: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr,
) -> None:  # fmt: skip
    """The gradient of the convolution's output, and this span's share of the taps'."""
    spans, channel = (T + SPAN - 1) // SPAN, tl.arange(0, BLOCK_K)[None, :]
    row, first = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * SPAN
    d_taps_out += tl.program_id(0).to(tl.int64) * (W * 3 * H * K)
    for part in tl.static_range(3):
        head = part * H + tl.program_id(1)
        places, exist = _of_taps(head, H, K, W, BLOCK_K, BLOCK_W)
        weights, d_taps = (
            tl.load(taps + places, exist, 0.0),
            tl.zeros((BLOCK_W, BLOCK_T, BLOCK_K), tl.float32),
        )
        for start in range(first, tl.minimum(first + SPAN, T), BLOCK_T):
            token = start + tl.arange(0, BLOCK_T)[:, None]
            real = (token < T) & (channel < K)
            windows = _windows(x, halo, ids, row, head, token, channel, T, H, K, W, BLOCK_W)
            z = tl.sum(windows * weights, 0)
            gate = tl.sigmoid(z)
            dy = tl.load(
                (dq, dk, dv)[part] + ((row * T + token) * H + tl.program_id(1)) * K + channel, real, 0.0
            )
            dy = dy.to(tl.float32)
            if part < 2:
                y = z * gate
                scale = tl.rsqrt(tl.sum(y * y, 1)[:, None] + EPS)
                dy = scale * (dy - y * (scale * scale * tl.sum(dy * y, 1)[:, None]))
            dz = dy * gate * (1 + z * (1 - gate))
            tl.store(dz_out + ((row * T + token) * (3 * H) + head) * K + channel, dz, real)
            d_taps += windows * dz[None, :, :]
        tl.store(d_taps_out + places, tl.sum(d_taps, 1)[:, None, :], exist)


def _spans(x_BTHK: Array) -> int:
    return len(x_BTHK) * triton.cdiv(x_BTHK.shape[1], _SPAN)


def _launch(kernel: Any, x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, *rest: Array, out: Any) -> Any:
    (_, length, heads, size), width = x_BTHK.shape, len(taps_WHK)
    block = triton.next_power_of_2(size)
    return launch(
        kernel,
        *(x_BTHK, halo_BWHK if width > 1 else x_BTHK, taps_WHK, *rest),  # An empty array has no pointer.
        out_shape=out,
        grid=(_spans(x_BTHK), heads // 3),
        T=length,
        H=heads // 3,
        K=size,
        W=width,
        SPAN=_SPAN,
        BLOCK_T=min(max(1024 // block, 1), _SPAN),
        BLOCK_K=block,
        BLOCK_W=triton.next_power_of_2(width),
    )


@jax.custom_vjp
def triton_qkv(x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, ids_BS: Array) -> tuple[Array, ...]:
    """`convolved_qkv` for NVIDIA GPUs."""
    rows, length, heads, size = x_BTHK.shape
    out = (Shape((rows, length, heads // 3, size), x_BTHK.dtype),) * 3
    return _launch(convolve_qkv, x_BTHK, halo_BWHK, taps_WHK, ids_BS, out=out)


def _backward(saved: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Array, Array, Array, None]:
    x_BTHK, _, taps_WHK, ids_BS = saved
    out = x_BTHK, Shape((_spans(x_BTHK), *taps_WHK.shape), jnp.float32)
    dz_BTHK, d_taps = _launch(convolve_qkv_gradients, *saved, *cotangents, out=out)
    dx, d_halo = (x.astype(x_BTHK.dtype) for x in input_gradients(dz_BTHK, taps_WHK, ids_BS))
    return dx, d_halo, d_taps.sum(0).astype(taps_WHK.dtype), None


triton_qkv.defvjp(lambda *args: (triton_qkv(*args), args), _backward)
