"""The experts' whole network in one loop over tiles, for CPUs: a tile and its weights stay in the cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.blocks import block_at, block_loop, with_block
from k3train.ops.buffers import zeros_with
from k3train.ops.grouped_matmul.tiles import Tiles, take_rows
from k3train.ops.matmul import matmul

# (rows, the experts' matrices, a function that multiplies rows by one of those) -> its last product
Network = Callable[[Array, tuple[Array, ...], Callable[[Array, Array], Array]], Array]


@jax.custom_vjp
def _known_product(x_TI: Array, w_IO: Array, y_TO: Array) -> Array:
    """`y`, with the gradient of `x w`."""
    return y_TO


def _product_gradients(saved: tuple[Array, Array], dy_TO: Array) -> tuple[Array, Array, None]:
    x_TI, w_IO = saved
    dtype = x_TI.dtype
    return matmul(dy_TO, w_IO, dtype, "nt").astype(dtype), matmul(x_TI, dy_TO, dtype, "tn"), None


_known_product.defvjp(lambda x, w, y: (y, (x, w)), _product_gradients)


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


def _tokens(x_SL: Array, tiles: Tiles, n: Array) -> Array:
    return take_rows(x_SL, block_at(tiles.row_of_slot_NT, n) // tiles.slot_SK.shape[1])


def _by_token(y_NTL: Array, tiles: Tiles) -> Array:
    return y_NTL.reshape(-1, y_NTL.shape[-1]).at[tiles.slot_SK].get(mode="clip", wrap_negative_indices=False)


def _forward(network: Network, x_SL: Array, weights: tuple[Array, ...], tiles: Tiles) -> Any:
    def products(n: Array, own: tuple[Array, ...]) -> list[Array]:
        found: list[Array] = []

        def record(x: Array, w: Array) -> Array:
            found.append(matmul(x, w, x.dtype).astype(x.dtype))
            return found[-1]

        network(_tokens(x_SL, tiles, n), own, record)
        return found

    def visit(expert: Array, loop: Callable, buffers: list[Array]) -> list[Array]:
        own = tuple(block_at(w, expert) for w in weights)
        return loop(
            lambda n, old: [with_block(x, n, y) for x, y in zip(old, products(n, own), strict=True)], buffers
        )

    buffers = []
    for like in jax.eval_shape(lambda: products(tiles.used, tuple(w[0] for w in weights))):
        x_SL, zeros = zeros_with(x_SL, (len(tiles.expert_N), *like.shape), like.dtype)
        buffers.append(zeros)
    *inner, y_NTL = _for_busy_experts(tiles, len(weights[0]), visit, buffers)
    return _by_token(y_NTL, tiles), (x_SL, weights, tiles, inner)


def _backward(network: Network, saved: Any, dy_SKL: Array) -> Any:
    x_SL, weights, tiles, inner = saved

    def gradients(n: Array, own: tuple[Array, ...]) -> Any:
        dy_TL = take_rows(dy_SKL.reshape(-1, dy_SKL.shape[-1]), block_at(tiles.row_of_slot_NT, n))
        # No gradient reads the last product, so anything of its shape stands in.
        products = iter([*(block_at(x, n) for x in inner), dy_TL])

        def recall(x: Array, w: Array) -> Array:
            return _known_product(x, w, next(products))

        return jax.vjp(lambda x, w: network(x, w, recall), _tokens(x_SL, tiles, n), own)[1](dy_TL)

    def visit(expert: Array, loop: Callable, carry: list[Array]) -> list[Array]:
        # The gradient multiplies by the transposes, so they are made once and not for each tile.
        transposed = [block_at(w, expert).T.astype(jnp.float32) for w in weights]

        def step(n: Array, sums: list[Array]) -> list[Array]:
            dx_TL, found = gradients(n, tuple(w.T for w in transposed))
            return [with_block(sums[0], n, dx_TL), *map(jnp.add, sums[1:], found)]

        dx_NTL, *sums = loop(step, [carry[0], *(jnp.zeros_like(w.T) for w in transposed)])
        return [dx_NTL, *(with_block(x, expert, dw) for x, dw in zip(carry[1:], sums, strict=True))]

    dy_SKL, dx_NTL = zeros_with(dy_SKL, (*tiles.row_of_slot_NT.shape, x_SL.shape[1]), x_SL.dtype)
    start = [dx_NTL, *(zeros_with(dy_SKL, w.shape, w.dtype)[1] for w in weights)]
    dx_NTL, *d_weights = _for_busy_experts(tiles, len(weights[0]), visit, start)
    return _by_token(dx_NTL, tiles).sum(1, dtype=jnp.float32).astype(x_SL.dtype), tuple(d_weights), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_by_tile(network: Network, x_SL: Array, weights: tuple[Array, ...], tiles: Tiles) -> Array:
    """`[S, K, L]`: each token through each of its experts. Every row must have a slot."""
    return _forward(network, x_SL, weights, tiles)[0]


run_by_tile.defvjp(_forward, _backward)
