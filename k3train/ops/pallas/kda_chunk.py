"""One chunk of KDA for a few heads, in operations that Mosaic can compile and JAX can differentiate.

The numerics are those of `kda_chunked.py`, which gives the reasons for them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.kda_chunked import TILE
from k3train.ops.matmul import einsum

CHUNK = 4 * TILE


class Chunk(NamedTuple):
    """In float32. Without queries, only the state is wanted."""

    q_HCK: Array | None
    k_HCK: Array
    v_HCV: Array
    g_HCK: Array
    beta_H1C: Array


def _product(a_HRS: Array, b_HST: Array, dtype: DTypeLike, flip_b: bool = False) -> Array:
    return einsum("hrs,hts->hrt" if flip_b else "hrs,hst->hrt", a_HRS, b_HST, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _matmul(a_HRS: Array, b_HST: Array, dtype: DTypeLike, flip_b: bool = False) -> Array:
    """JAX's own gradient would multiply float32 by bfloat16, and round the result."""
    return _product(a_HRS, b_HST, dtype, flip_b)


def _matmul_backward(dtype: DTypeLike, flip_b: bool, saved: tuple[Array, Array], d: Array) -> tuple:
    a, b = saved
    db = _product(d.mT, a, dtype) if flip_b else _product(a.mT, d, dtype)
    return _product(d, b, dtype, not flip_b), db


_matmul.defvjp(lambda a, b, *options: (_product(a, b, *options), (a, b)), _matmul_backward)


def _index(shape: tuple[int, ...], axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, (1, *shape), axis + 1)


def _block_inverse(a_HCC: Array) -> Array:
    row, column = (_index((CHUNK, CHUNK), axis) for axis in (0, 1))

    def corners(level: int) -> Array:
        return jnp.where((row ^ column) >> level == 1, a_HCC, 0)

    x = jnp.where(row == column, 1, -corners(0))
    for level in range(1, (CHUNK - 1).bit_length()):
        x -= _product(_product(x, corners(level), jnp.float32), x, jnp.float32)
    return x


@jax.custom_vjp
def _inverse_of(a_HCC: Array, x_HCC: Array) -> Array:
    """`x`, known to be `(I + a)^-1`, with the gradient that goes with it."""
    return x_HCC


def _inverse_backward(x: Array, dx: Array) -> tuple[Array, None]:
    return -_product(_product(x.mT, dx, jnp.float32), x, jnp.float32, flip_b=True), None


_inverse_of.defvjp(lambda a, x: (x, x), _inverse_backward)


def _decayed_products(
    rows: list[Array], k: Array, total: Array, document: Array, dtype: DTypeLike
) -> list[Array]:
    """`sum_c x[r, c] k[s, c] exp(total[r, c] - total[s, c])` for x in `rows`; s <= r, in one document."""
    fixed, products = jax.lax.stop_gradient(total), []
    *row_tiles, k_tiles, total_tiles = (jnp.split(x, CHUNK // TILE, axis=1) for x in (*rows, k, total))
    for tile, start in enumerate(range(0, CHUNK, TILE)):
        first, middle = (slice(at, at + 1) for at in (start, start + TILE // 2 - 1))
        keys = []
        for seen in range(tile + 1):
            ids = document[:, seen * TILE : (seen + 1) * TILE]
            origin = jnp.where(ids == document[:, first], fixed[:, first], 0)
            origin = jnp.where(ids == document[:, middle], fixed[:, middle], origin)
            exponent = jnp.where(ids >= document[:, first], total_tiles[seen] - origin, 0)
            keys.append(k_tiles[seen] * jnp.exp(-exponent))
        keys += [jnp.zeros_like(keys[0])] * (CHUNK // TILE - len(keys))
        factor = jnp.exp(exponent)
        stacked = jnp.concatenate([x[tile] * factor for x in row_tiles], axis=1)
        products.append(jnp.split(_matmul(stacked, jnp.concatenate(keys, axis=1), dtype, True), len(rows), 1))
    return [jnp.concatenate(tiles, axis=1) for tiles in zip(*products, strict=True)]


def advance(
    chunk: Chunk, state_HVK: Array, document_11C: Array, inverse_HCC: Array | None, dtype: DTypeLike
) -> tuple[tuple[Array | None, Array], Array]:
    """The unscaled output and the next state; and the chunk's triangular inverse, found if not given.

    The state is transposed, so that its decay runs along the lanes. `document` counts the restarts so far.
    """
    q, k, v, g, beta_H1C = chunk
    row, column = (_index((CHUNK, CHUNK), axis) for axis in (0, 1))
    beta, document_1C1 = (
        jnp.where(row == column, x, 0).sum(-1, keepdims=True) for x in (beta_H1C, document_11C)
    )
    visible = (document_1C1 == document_11C) & (row >= column)
    document = jnp.broadcast_to(document_1C1, (1, *k.shape[1:]))

    def last(x_HCK: Array) -> Array:
        return jnp.where(_index(k.shape[1:], 0) == CHUNK - 1, x_HCK, 0).sum(1, keepdims=True)

    total = _matmul(jnp.broadcast_to(visible.astype(g.dtype), (len(g), CHUNK, CHUNK)), g, jnp.float32)
    a_kk, *a_qk = _decayed_products([k] if q is None else [k, q], k, total, document, dtype)
    a_kk = beta * jnp.where(visible & (row > column), a_kk, 0)
    inverse_HCC = _block_inverse(a_kk) if inverse_HCC is None else _inverse_of(a_kk, inverse_HCC)
    from_start = jnp.where(document == 0, jnp.exp(total), 0)
    to_end = jnp.exp(jnp.where(document == document[:, -1:], last(total) - total, -jnp.inf))
    solved = _matmul(inverse_HCC * beta_H1C, jnp.concatenate([k * from_start, v], axis=-1), jnp.float32)
    w, u = jnp.split(solved, [k.shape[-1]], axis=-1)

    if q is None:
        o, written = None, u - _matmul(w, state_HVK, dtype, True)
    else:
        held, read = jnp.split(_matmul(jnp.concatenate([w, q * from_start], 1), state_HVK, dtype, True), 2, 1)
        written = u - held
        o = read + _matmul(jnp.where(visible, a_qk[0], 0), written, dtype)
    return (o, last(from_start) * state_HVK + _matmul(written.mT, k * to_end, dtype)), inverse_HCC
