"""Flash attention in Triton: one kernel forward, and one each for the queries' and the keys' gradients.

Every program owns the rows that it writes, so there are no atomics. Arrays stay `[B, T, H, channels]`.
A key's channels are held as two powers of two, `K1` and `K2`, so MLA's 192 costs 128 + 64, not 256.
Each kernel loops twice: over the tiles that are wholly visible, and over those that need the mask.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax.tree_util import Partial
from triton.language import constexpr, tensor

from k3train.ops.attention.api import NO_LOGIT, Mask
from k3train.ops.attention.slabs import SLAB, Kernels, seen_tiles, slab_attention
from k3train.ops.triton_call import launch, target_capability

_LOG2_E = constexpr(1.4426950408889634)
_NO_LOGIT = constexpr(NO_LOGIT)


@triton.jit
def _load(x: tensor, rows: tl.tuple, SIZE: constexpr, START: constexpr, WIDTH: constexpr) -> tensor:
    """Channels of `x [rows, SIZE]`. `rows` is the first row, in int64, and the others' distances from it."""
    channels = START + tl.arange(0, WIDTH)[None, :]
    places = x + rows[0] * SIZE + (rows[1][:, None] * SIZE + channels)
    return tl.load(places, (channels < SIZE) | (START + WIDTH <= SIZE), 0.0)


@triton.jit
def _store(x: tensor, rows: tl.tuple, SIZE: constexpr, START: constexpr, tile: tensor) -> None:
    channels = START + tl.arange(0, tile.shape[1])[None, :]
    places = x + rows[0] * SIZE + (rows[1][:, None] * SIZE + channels)
    tl.store(places, tile.to(x.dtype.element_ty), (channels < SIZE) | (START + tile.shape[1] <= SIZE))


@triton.jit
def _rows(tile: tensor, SIZE: constexpr, LENGTH: constexpr, H: constexpr) -> tl.tuple:
    """Where a tile of this program's head is among the rows of `[B, LENGTH, H]`."""
    token = tl.program_id(2).to(tl.int64) * LENGTH + tile * SIZE
    return token * H + tl.program_id(1), tl.arange(0, SIZE) * H


@triton.jit
def _statistics(tile: tensor, SIZE: constexpr, T: constexpr, H: constexpr) -> tensor:
    """Where a tile of this program's head is in `[B, H, T]`."""
    return (tl.program_id(2).to(tl.int64) * H + tl.program_id(1)) * T + tile * SIZE + tl.arange(0, SIZE)


@triton.jit
def _steps(visits: tensor, tile: tensor, MASKED: constexpr) -> tl.tuple:
    """A loop's bounds, and the step from which it must jump over how many tiles. See `_visits`."""
    own = visits + 4 * (tl.program_id(2) * tl.num_programs(0) + tile)
    clear, count = tl.load(own + 2), tl.load(own + 3)
    if MASKED:
        return tl.load(own), tl.load(own + 1) - count, clear, count
    else:
        return clear, clear + count, 0, 0


@triton.jit
def _tokens(ids: tensor, tile: tensor, SIZE: constexpr, LENGTH: constexpr) -> tl.tuple:
    """A tile's segment ids and positions."""
    positions = tile * SIZE + tl.arange(0, SIZE)
    return tl.load(ids + tl.program_id(2) * LENGTH + positions), positions


@triton.jit
def _forward_kernel(
    q: tensor, k: tensor, v: tensor, query_ids: tensor, key_ids: tensor, offset: tensor, visits: tensor,
    out: tensor, log_mass: tensor, peak: tensor,
    T: constexpr, S: constexpr, H: constexpr, K: constexpr, V: constexpr, SCALE: constexpr,
    K1: constexpr, K2: constexpr, V1: constexpr, QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    # Late queries see the most keys, so they start first.
    i = tl.num_programs(0) - 1 - tl.program_id(0)
    own = _rows(i, QUERIES, T, H)
    q1, q2 = _load(q, own, K, 0, K1), _load(q, own, K, K1, K2)
    # The running peak, in bits, is finite from the start, so that a masked logit always gets weight 0.
    top = tl.full([QUERIES], _NO_LOGIT * _LOG2_E, tl.float32)
    mass, total = tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, V1], 0, tl.float32)
    for masked in tl.static_range(2):
        start, stop, gap, jump = _steps(visits, i, masked)
        if masked:
            q_id, q_at = _tokens(query_ids, i, QUERIES, T)
            q_at += tl.load(offset)
        for step in range(start, stop):
            j = step + tl.where(step >= gap, jump, 0)
            rows = _rows(j, KEYS, S, H)
            logits = tl.dot(q1, _load(k, rows, K, 0, K1).T, input_precision="ieee")
            logits = tl.dot(q2, _load(k, rows, K, K1, K2).T, logits, input_precision="ieee")
            if masked:
                k_id, k_at = _tokens(key_ids, j, KEYS, S)
                visible = (q_id[:, None] == k_id[None, :]) & (q_at[:, None] >= k_at[None, :])
                logits = tl.where(visible, logits, float("-inf"))
            new_top = tl.maximum(top, tl.max(logits, 1) * (SCALE * _LOG2_E))
            p, fade = tl.exp2(logits * (SCALE * _LOG2_E) - new_top[:, None]), tl.exp2(top - new_top)
            top, mass = new_top, mass * fade + tl.sum(p, 1)
            values = _load(v, rows, V, 0, V1)
            total = tl.dot(p.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
    mass = tl.where(mass == 0, 1.0, mass)
    _store(out, own, V, 0, total * (1 / mass)[:, None])
    places = _statistics(i, QUERIES, T, H)
    tl.store(log_mass + places, (top + tl.log2(mass)) / _LOG2_E)
    tl.store(peak + places, top / _LOG2_E)


@triton.jit
def _query_gradient_kernel(
    q: tensor, k: tensor, v: tensor, query_ids: tensor, key_ids: tensor, offset: tensor, visits: tensor,
    d_out: tensor, log2_mass: tensor, shift: tensor, dq: tensor,
    T: constexpr, S: constexpr, H: constexpr, K: constexpr, V: constexpr, SCALE: constexpr,
    K1: constexpr, K2: constexpr, V1: constexpr, QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    i = tl.num_programs(0) - 1 - tl.program_id(0)
    own = _rows(i, QUERIES, T, H)
    q1, q2, d_o = _load(q, own, K, 0, K1), _load(q, own, K, K1, K2), _load(d_out, own, V, 0, V1)
    places = _statistics(i, QUERIES, T, H)
    bits, mean = tl.load(log2_mass + places), tl.load(shift + places)
    dq1, dq2 = tl.full([QUERIES, K1], 0, tl.float32), tl.full([QUERIES, K2], 0, tl.float32)
    for masked in tl.static_range(2):
        start, stop, gap, jump = _steps(visits, i, masked)
        if masked:
            q_id, q_at = _tokens(query_ids, i, QUERIES, T)
            q_at += tl.load(offset)
        for step in range(start, stop):
            j = step + tl.where(step >= gap, jump, 0)
            rows = _rows(j, KEYS, S, H)
            k1, k2 = _load(k, rows, K, 0, K1), _load(k, rows, K, K1, K2)
            logits = tl.dot(q2, k2.T, tl.dot(q1, k1.T, input_precision="ieee"), input_precision="ieee")
            dp = tl.dot(d_o, _load(v, rows, V, 0, V1).T, input_precision="ieee")
            if masked:
                k_id, k_at = _tokens(key_ids, j, KEYS, S)
                visible = (q_id[:, None] == k_id[None, :]) & (q_at[:, None] >= k_at[None, :])
                logits = tl.where(visible, logits, float("-inf"))
            p = tl.exp2(logits * (SCALE * _LOG2_E) - bits[:, None])
            d_logits = (p * (dp - mean[:, None])).to(k1.dtype)
            dq1 = tl.dot(d_logits, k1, dq1, input_precision="ieee")
            dq2 = tl.dot(d_logits, k2, dq2, input_precision="ieee")
    _store(dq, own, K, 0, dq1 * SCALE)
    _store(dq, own, K, K1, dq2 * SCALE)


@triton.jit
def _key_gradient_kernel(
    q: tensor, k: tensor, v: tensor, query_ids: tensor, key_ids: tensor, offset: tensor, visits: tensor,
    d_out: tensor, log2_mass: tensor, shift: tensor, dk: tensor, dv: tensor,
    T: constexpr, S: constexpr, H: constexpr, K: constexpr, V: constexpr, SCALE: constexpr,
    K1: constexpr, K2: constexpr, V1: constexpr, QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Tiles are keys by queries here, so that the probabilities feed a matmul without being transposed."""
    j = tl.program_id(0)
    own = _rows(j, KEYS, S, H)
    k1, k2, values = _load(k, own, K, 0, K1), _load(k, own, K, K1, K2), _load(v, own, V, 0, V1)
    dk1, dk2 = tl.full([KEYS, K1], 0, tl.float32), tl.full([KEYS, K2], 0, tl.float32)
    d_values = tl.full([KEYS, V1], 0, tl.float32)
    for masked in tl.static_range(2):
        start, stop, gap, jump = _steps(visits, j, masked)
        if masked:
            k_id, k_at = _tokens(key_ids, j, KEYS, S)
            k_at -= tl.load(offset)
        for step in range(start, stop):
            i = step + tl.where(step >= gap, jump, 0)
            rows, places = _rows(i, QUERIES, T, H), _statistics(i, QUERIES, T, H)
            q1, q2, d_o = _load(q, rows, K, 0, K1), _load(q, rows, K, K1, K2), _load(d_out, rows, V, 0, V1)
            logits = tl.dot(k2, q2.T, tl.dot(k1, q1.T, input_precision="ieee"), input_precision="ieee")
            if masked:
                q_id, q_at = _tokens(query_ids, i, QUERIES, T)
                visible = (q_id[None, :] == k_id[:, None]) & (q_at[None, :] >= k_at[:, None])
                logits = tl.where(visible, logits, float("-inf"))
            p = tl.exp2(logits * (SCALE * _LOG2_E) - tl.load(log2_mass + places)[None, :])
            d_values = tl.dot(p.to(d_o.dtype), d_o, d_values, input_precision="ieee")
            dp = tl.dot(values, d_o.T, input_precision="ieee")
            d_logits = (p * (dp - tl.load(shift + places)[None, :])).to(q1.dtype)
            dk1 = tl.dot(d_logits, q1, dk1, input_precision="ieee")
            dk2 = tl.dot(d_logits, q2, dk2, input_precision="ieee")
    _store(dk, own, K, 0, dk1 * SCALE)
    _store(dk, own, K, K1, dk2 * SCALE)
    _store(dv, own, V, 0, d_values)


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    seen: float = 1.0
    """The share of a slab's tiles that are visited, if a row is one document."""


def _tilings(dtype: Any, channels: int, tiling: int = 0) -> tuple[_Tiling, ...]:
    """For the three kernels in order, given a key's and a value's channels together."""
    if dtype == jnp.float32 or channels > 320:
        side = 32 if channels * dtype.itemsize <= 1024 else 16
        return (_Tiling(side, side, 4, 1),) * 3
    # Each list starts with the largest tiles that neither overflow shared memory nor spill registers at
    # 192 + 128 channels, and ends with some that fit in 99 KiB.
    stages = 2 if (target_capability() or 0) >= 100 else 3
    large = _Tiling(128, 64, 8, stages), _Tiling(128, 16, 8, 4), _Tiling(16, 128, 8, 4)
    small = _Tiling(64, 32, 4, 3), _Tiling(64, 16, 4, 3), _Tiling(16, 64, 4, 3)
    if target_capability() == 90:
        largest = _Tiling(128, 128, 8, 2), _Tiling(128, 64, 8, 3), _Tiling(32, 128, 8, 3)
        return (largest, large, small)[tiling]
    return (large, (_Tiling(128, 32, 8, 3), _Tiling(128, 16, 8, 2), _Tiling(16, 128, 8, 2)), small)[tiling]


def _visits(some: Array, every: Array) -> Array:
    """For each row of tiles: the range that holds all it sees, and the start and length of a clear run."""
    count, tiles = some.shape[-1], jnp.arange(some.shape[-1], dtype=jnp.int32)
    start, stop = jnp.where(some, tiles, count).min(-1), jnp.where(some, tiles + 1, 0).max(-1)
    clear = jnp.where(every, tiles, count).min(-1)
    end = jnp.where(~every & (tiles > clear[..., None]), tiles, count).min(-1)
    return jnp.stack([start, stop, clear, end - clear], axis=-1)


def _widths(key_size: int, value_size: int) -> dict[str, Any]:
    def fit(size: int) -> int:
        return triton.next_power_of_2(max(size, 16))

    first = fit(-(-key_size // 2))
    return {"K1": first, "K2": fit(key_size - first), "V1": fit(value_size)}


def _run(
    kernel: Any, tiling: _Tiling, q: Array, k: Array, v: Array, mask: Mask, *more: Array, out: Any
) -> Any:
    (rows, length, heads, key_size), (_, total, _, value_size) = q.shape, v.shape
    tiles = seen_tiles(mask, tiling.queries, tiling.keys)
    visits = _visits(*(x.swapaxes(1, 2) if kernel is _key_gradient_kernel else x for x in tiles))
    sizes: dict[str, Any] = {"T": length, "S": total, "H": heads, "K": key_size, "V": value_size}
    # The logits, and then the output; or the probabilities' gradient, and then those that it gives.
    channels = key_size + value_size + (kernel is not _forward_kernel) * key_size
    channels += (kernel is _key_gradient_kernel) * value_size
    return launch(
        kernel,
        *(q, k, v, *map(jnp.asarray, mask), visits, *more),
        out_shape=out,
        grid=(visits.shape[1], heads, rows),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        flops=("attention", 2 * tiling.seen * rows * heads * length * total * channels),
        QUERIES=tiling.queries,
        KEYS=tiling.keys,
        SCALE=key_size**-0.5,
        **_widths(key_size, value_size) | sizes,
    )


def _forward(tilings: tuple[_Tiling, ...], q: Array, k: Array, v: Array, mask: Mask) -> Any:
    rows, length, heads, _ = q.shape
    shapes = (rows, length, heads, v.shape[-1]), (rows, heads, length), (rows, heads, length)
    out = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return _run(_forward_kernel, tilings[0], q, k, v, mask, out=out)


def _backward(tilings: tuple[_Tiling, ...], q: Array, k: Array, v: Array, mask: Mask, *rest: Array) -> Any:
    d_out, log_mass, shift = rest
    inputs = q, k, v, mask, d_out, log_mass * _LOG2_E.value, shift
    dq = _run(_query_gradient_kernel, tilings[1], *inputs, out=jax.ShapeDtypeStruct(q.shape, jnp.float32))
    return dq, *_run(_key_gradient_kernel, tilings[2], *inputs, out=(k, v))


def triton_attention(
    q_BTHK: Array, keys: Any, expand: Partial, mask: Mask, block: int | None = None, tiling: int = 0
) -> tuple[Array, Array]:
    """`attention` for NVIDIA GPUs."""
    k_BSHK, v_BSHV = jax.eval_shape(expand, keys)
    tilings = _tilings(q_BTHK.dtype, sum(_widths(k_BSHK.shape[-1], v_BSHV.shape[-1]).values()), tiling)
    tilings = tuple(x._replace(seen=0.5 if k_BSHK.shape[1] <= (block or SLAB) else 1) for x in tilings)
    multiple = max(max(x.queries, x.keys) for x in tilings)
    kernels = Kernels(functools.partial(_forward, tilings), functools.partial(_backward, tilings), multiple)
    return slab_attention(kernels, q_BTHK, keys, expand, mask, block)
