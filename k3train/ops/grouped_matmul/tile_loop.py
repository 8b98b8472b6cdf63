"""The experts' whole network in one loop over tiles, for CPUs: a tile and its weights stay in the cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.ops.blocks import block_at, block_loop, with_block
from k3train.ops.buffers import zeros_with
from k3train.ops.grouped_matmul.tiles import Tiles, sort_into_tiles, take_rows, tile_size
from k3train.ops.matmul import matmul
from k3train.ops.situ import SituGlu

# So few would hardly share an expert, so they are neither sorted nor padded.
_FEW_PAIRS = 16


def _for_busy_experts(tiles: Tiles, experts: int, visit: Callable, carry: Any) -> Any:
    """Folds `visit(expert, loop, carry)`, where `loop(step, start)` folds `step` over that expert's tiles."""
    count, most = len(tiles.expert_N), min(experts, len(tiles.expert_N))
    first_N = (jnp.diff(tiles.expert_N, prepend=-1) != 0) & (jnp.arange(count) < tiles.used)
    (edges,) = jnp.nonzero(first_N, size=most + 1, fill_value=tiles.used)

    def step(index: Array, carry: Any) -> Any:
        start, stop = block_at(edges, index), block_at(edges, index + 1)
        loop = functools.partial(block_loop, start, stop, nominal_trips=count / most)
        return visit(block_at(tiles.expert_N, start), loop, carry)

    return block_loop(0, first_N.sum(), step, carry, most)


def _matrices(weights: tuple[Array, ...], expert: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """W_1 beside W_3, and W_2."""
    w1, w3, w2 = (block_at(w, expert).astype(dtype) for w in weights)
    return jnp.concatenate([w1, w3], axis=1), w2


def _of_tile(tiles: Tiles, n: Array) -> tuple[Array, Array]:
    """Its pairs, and their tokens."""
    return block_at(tiles.row_of_slot_NT, n), block_at(tiles.token_of_slot_NT, n)


def _added(total_SL: Array, tokens_T: Array, rows_TL: Array) -> Array:
    return total_SL.at[tokens_T].add(rows_TL.astype(total_SL.dtype), mode="drop", wrap_negative_indices=False)


def _forward(
    network: SituGlu, x_SL: Array, scales_SK: Array, weights: tuple[Array, ...], tiles: Tiles
) -> Any:
    dtype, (experts, _, inner) = x_SL.dtype, weights[0].shape

    def visit(expert: Array, loop: Callable, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, last = _matrices(weights, expert, dtype)

        def step(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            pairs_T, tokens_T = _of_tile(tiles, n)
            both_TI = matmul(take_rows(x_SL, tokens_T), first, dtype).astype(dtype)
            gate_TI, up_TI = jnp.split(both_TI, 2, 1)
            inner_TI = network.activate(gate_TI, up_TI, take_rows(scales_SK.reshape(-1, 1), pairs_T))
            y_TL = matmul(inner_TI, last, dtype).astype(dtype)
            return _added(carry[0], tokens_T, y_TL), with_block(carry[1], n, both_TI)

        return loop(step, carry)

    x_SL, both_NTI = zeros_with(x_SL, (*tiles.row_of_slot_NT.shape, 2 * inner), dtype)
    start = jnp.zeros(x_SL.shape, jnp.float32), both_NTI
    y_SL, both_NTI = _for_busy_experts(tiles, experts, visit, start)
    return y_SL.astype(dtype), (x_SL, scales_SK, weights, tiles, both_NTI)


def _backward(network: SituGlu, saved: Any, dy_SL: Array) -> Any:
    x_SL, scales_SK, weights, tiles, both_NTI = saved
    dtype = x_SL.dtype

    def visit(expert: Array, loop: Callable, carry: Any) -> Any:
        first, last = _matrices(weights, expert, dtype)

        def step(n: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            (pairs_T, tokens_T), (dx_SL, d_scales_NT1, d_first, d_last) = _of_tile(tiles, n), sums
            x_TL, dy_TL, scales_T1 = (
                take_rows(x_SL, tokens_T),
                take_rows(dy_SL, tokens_T),
                take_rows(scales_SK.reshape(-1, 1), pairs_T),
            )
            inner_TI, pull_back = jax.vjp(
                network.activate, *jnp.split(block_at(both_NTI, n), 2, 1), scales_T1
            )
            *d_both, d_scales_T1 = pull_back(matmul(dy_TL, last, dtype, "nt").astype(dtype))
            d_both_TI = jnp.concatenate(d_both, axis=1)
            return (
                _added(dx_SL, tokens_T, matmul(d_both_TI, first, dtype, "nt")),
                with_block(d_scales_NT1, n, d_scales_T1),
                d_first + matmul(x_TL, d_both_TI, dtype, "tn"),
                d_last + matmul(inner_TI, dy_TL, dtype, "tn"),
            )

        *by_row, d_first, d_last = loop(
            step, (*carry[0], *(jnp.zeros(w.shape, jnp.float32) for w in (first, last)))
        )
        own = *jnp.split(d_first, 2, 1), d_last
        return by_row, [with_block(x, expert, dw) for x, dw in zip(carry[1], own, strict=True)]

    by_row = [jnp.zeros(x_SL.shape, jnp.float32), jnp.zeros((*both_NTI.shape[:2], 1), scales_SK.dtype)]
    start = by_row, [zeros_with(dy_SL, w.shape, w.dtype)[1] for w in weights]
    (dx_SL, d_scales_NT1), d_weights = _for_busy_experts(tiles, len(weights[0]), visit, start)
    return dx_SL.astype(dtype), take_rows(d_scales_NT1.ravel(), tiles.slot_SK), tuple(d_weights), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_tile(
    network: SituGlu, x_SL: Array, scales_SK: Array, weights: tuple[Array, ...], tiles: Tiles
) -> Array:
    return _forward(network, x_SL, scales_SK, weights, tiles)[0]


_by_tile.defvjp(_forward, _backward)


def run_on_cpu(
    network: SituGlu, x_SL: Array, scales_SK: Array, experts_SK: Array, weights: tuple[Array, ...]
) -> Array:
    """`Σ_k scale_k expert_k(x)` for each token."""
    pairs, experts = experts_SK.size, len(weights[0])
    if pairs > min(experts, _FEW_PAIRS):
        tiles = sort_into_tiles(experts_SK, experts, tile_size(pairs, experts))
        return _by_tile(network, x_SL, scales_SK, weights, tiles)
    results = [
        network(x_SL[pair[0]], tuple(block_at(w, experts_SK[pair]) for w in weights), scales=scales_SK[pair])
        for pair in np.ndindex(experts_SK.shape)
    ]
    return jnp.stack(results).reshape(*experts_SK.shape, -1).sum(1, jnp.float32).astype(x_SL.dtype)
