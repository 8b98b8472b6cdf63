"""The experts' network in Triton: `w1` and `w3` in one kernel, and SiTU and its gradient in epilogues."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax import ShapeDtypeStruct as Shape
from triton.language import constexpr, tensor

from k3train.ops.grouped_matmul.tiles import Tiles
from k3train.ops.grouped_matmul.triton import (
    add_product,
    blocks_of,
    load_left,
    load_right,
    over_tiles,
    own_block,
    product,
    weight_gradient,
)
from k3train.ops.situ import SituGlu
from k3train.ops.triton_call import target_capability

# Two sums, or one and its epilogue's operands, fill the registers at this many columns.
_COLUMNS = 128


@triton.jit
def _tanh(x: tensor, dtype: constexpr) -> tensor:
    decay = tl.exp(-2 * tl.abs(x))
    y = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
    if dtype == tl.float32:  # Near zero that difference loses bits, and the Taylor series does not.
        s = tl.minimum(x * x, 1.0)
        y = tl.where(s < 0.06, x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))), y)
    return y


@triton.jit
def _half(
    total: tensor, half: constexpr, TILE: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Half of this program's columns, their places in its tile, and which exist. All at once would spill."""
    _, rows, _, real_rows, _ = own_block(TILE, OUT, ROWS, COLUMNS)
    first = tl.program_id(0) % ((OUT + COLUMNS - 1) // COLUMNS) * COLUMNS + half * (COLUMNS // 2)
    columns = first + tl.arange(0, COLUMNS // 2)[None, :]
    part = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))[half]
    return part, rows * OUT + columns, real_rows & ((columns < OUT) | (OUT % COLUMNS == 0))


@triton.jit
def situ_inner(
    x: tensor, w1: tensor, w3: tensor, scales: tensor, experts: tensor, used: tensor,
    inner_out: tensor, gate_out: tensor, up_out: tensor,
    GATE_CAP: constexpr, UP_CAP: constexpr, SAVE: constexpr,
    TILE: constexpr, IN: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """What `w2` multiplies; and with `SAVE`, the two products."""
    dtype: tl.constexpr = x.dtype.element_ty
    tile, rows, columns, real_rows, real_columns = own_block(TILE, OUT, ROWS, COLUMNS)
    busy, expert = tile < tl.load(used), tl.load(experts + tile).to(tl.int64) * (IN * OUT)
    gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.where(busy, IN, 0), DEPTH):
        left = load_left(x + tile * (TILE * IN), start, rows, real_rows, IN, DEPTH)
        right = load_right(w1 + expert, start, columns, real_columns, IN, OUT, DEPTH, False)
        gate = tl.dot(left, right, gate, input_precision="ieee")
        right = load_right(w3 + expert, start, columns, real_columns, IN, OUT, DEPTH, False)
        up = tl.dot(left, right, up, input_precision="ieee")
    scale = tl.load(scales + tile * TILE + rows, real_rows & busy, 0.0) * (GATE_CAP * UP_CAP)
    gates, ups, first = gate.to(dtype), up.to(dtype), tile * (TILE * OUT)
    for half in tl.static_range(2):
        g, places, real = _half(gates, half, TILE, OUT, ROWS, COLUMNS)
        u, _, _ = _half(ups, half, TILE, OUT, ROWS, COLUMNS)
        if SAVE:
            tl.store(gate_out + first + places, g, real)
            tl.store(up_out + first + places, u, real)
        g, u = g.to(tl.float32), u.to(tl.float32)
        inner = _tanh(g * (1 / GATE_CAP), dtype) * tl.sigmoid(g) * _tanh(u * (1 / UP_CAP), dtype)
        tl.store(inner_out + first + places, inner * scale, real)


@triton.jit
def situ_gradients(
    dy: tensor, w2: tensor, gate_in: tensor, up_in: tensor, scales: tensor, experts: tensor, used: tensor,
    d_gate_out: tensor, d_up_out: tensor, d_scales_out: tensor,
    GATE_CAP: constexpr, UP_CAP: constexpr,
    TILE: constexpr, IN: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """From the result's gradient, those of the two products, and these columns' share of the scales'."""
    dtype: tl.constexpr = dy.dtype.element_ty
    tile, rows, _, real_rows, _ = own_block(TILE, OUT, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = add_product(total, dy, w2, experts, used, TILE, IN, OUT, ROWS, COLUMNS, DEPTH, True).to(dtype)
    scale = tl.load(scales + tile * TILE + rows, real_rows & (tile < tl.load(used)), 0.0)
    first, d_scale = tile * (TILE * OUT), tl.zeros((ROWS, 1), tl.float32)
    for half in tl.static_range(2):
        d_inner, places, real = _half(total, half, TILE, OUT, ROWS, COLUMNS)
        gate = tl.load(gate_in + first + places, real, 0.0).to(tl.float32)
        up = _tanh(tl.load(up_in + first + places, real, 0.0).to(tl.float32) * (1 / UP_CAP), dtype)
        gate, opening = _tanh(gate * (1 / GATE_CAP), dtype), tl.sigmoid(gate)
        d_inner = d_inner.to(tl.float32) * opening * (GATE_CAP * UP_CAP)
        d_scale += tl.sum(d_inner * gate * up, 1)[:, None]
        slope = (1 - gate * gate) * (1 / GATE_CAP) + gate * (1 - opening)
        tl.store(d_gate_out + first + places, d_inner * scale * up * slope, real)
        tl.store(d_up_out + first + places, d_inner * scale * gate * (1 - up * up) * (1 / UP_CAP), real)
    across = (OUT + COLUMNS - 1) // COLUMNS
    tl.store(d_scales_out + (tile * TILE + rows) * across + tl.program_id(0) % across, d_scale, real_rows)


@triton.jit
def situ_input_gradient(
    d_gate: tensor, d_up: tensor, w1: tensor, w3: tensor, experts: tensor, used: tensor, dx: tensor,
    TILE: constexpr, IN: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    tile, rows, columns, real_rows, real_columns = own_block(TILE, OUT, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = add_product(total, d_gate, w1, experts, used, TILE, IN, OUT, ROWS, COLUMNS, DEPTH, True)
    total = add_product(total, d_up, w3, experts, used, TILE, IN, OUT, ROWS, COLUMNS, DEPTH, True)
    tl.store(dx + tile * (TILE * OUT) + (rows * OUT + columns), total, real_rows & real_columns)


def _caps(network: SituGlu) -> dict[str, Any]:
    return {"GATE_CAP": float(network.gate_cap), "UP_CAP": float(network.up_cap)}


def _forward(
    network: SituGlu,
    x_NTL: Array,
    weights: tuple[Array, ...],
    scales_NT1: Array,
    tiles: Tiles,
    save: bool = True,
) -> Any:
    w1, w3, w2 = (w.astype(x_NTL.dtype) for w in weights)
    inner = Shape((*x_NTL.shape[:2], w1.shape[2]), x_NTL.dtype)
    out = inner, *[inner if save else Shape((1,), x_NTL.dtype)] * 2
    inputs = x_NTL, w1, w3, scales_NT1.astype(jnp.float32)
    # Before Hopper, a matmul's operands take registers too.
    most = _COLUMNS if (target_capability() or 90) >= 90 else _COLUMNS // 2
    inner_NTI, *products = over_tiles(situ_inner, inputs, tiles, out, 2, most, SAVE=save, **_caps(network))
    return product(inner_NTI, w2, tiles, transposed=False), (
        x_NTL,
        weights,
        scales_NT1,
        tiles,
        inner_NTI,
        products,
    )


def _backward(network: SituGlu, saved: Any, dy_NTL: Array) -> tuple:
    x_NTL, weights, scales_NT1, tiles, inner_NTI, products = saved
    w1, w3, w2 = (w.astype(x_NTL.dtype) for w in weights)
    count, tile, width = inner_NTI.shape
    across = triton.cdiv(width, blocks_of(x_NTL.dtype, tiles.tiling, tile, width, _COLUMNS)["COLUMNS"])
    inputs = dy_NTL, w2, *products, scales_NT1.astype(jnp.float32)
    out = *products, Shape((count, tile, across), jnp.float32)
    d_gate, d_up, d_scales = over_tiles(situ_gradients, inputs, tiles, out, 1, _COLUMNS, **_caps(network))
    (dx_NTL,) = over_tiles(situ_input_gradient, (d_gate, d_up, w1, w3), tiles, (x_NTL,), 2)
    pairs = (x_NTL, d_gate), (x_NTL, d_up), (inner_NTI, dy_NTL)
    d_weights = tuple(weight_gradient(*pair, w, tiles) for pair, w in zip(pairs, weights, strict=True))
    return dx_NTL, d_weights, d_scales.sum(-1, keepdims=True).astype(scales_NT1.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _network(
    network: SituGlu, x_NTL: Array, weights: tuple[Array, ...], scales_NT1: Array, tiles: Tiles
) -> Array:
    return _forward(network, x_NTL, weights, scales_NT1, tiles, save=False)[0]


# A pass whose products are recomputed later then does not write them.
_network.defvjp(lambda *args: _forward(*args), _backward, optimize_remat=True)


def triton_situ_glu(
    network: SituGlu,
    x_NTL: Array,
    weights: tuple[Array, ...],
    scales_NT1: Array,
    tiles: Tiles,
    tiling: int = 0,
) -> Array:
    """`run_network` for NVIDIA GPUs."""
    return _network(network, x_NTL, weights, scales_NT1, dataclasses.replace(tiles, tiling=tiling))
