"""One chunk of KDA for a few heads, in operations that Mosaic can compile and JAX can differentiate.

The tiles, the inverse and the sums within documents are those of `ops/kda/chunk.py`, which gives the reasons.
Here the incoming state is at hand, so one triangular solve does the work of its two.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.kda.chunk import TILE
from k3train.ops.matmul import wide_matmul

CHUNK = 4 * TILE
_SUBLANES = 8


class Chunk(NamedTuple):
    """In float32. Without queries, only the state is wanted."""

    q_HCK: Array | None
    k_HCK: Array
    v_HCV: Array
    g_HCK: Array
    beta_H1C: Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _decayed(x: Array, exponent: Array, dtype: DTypeLike) -> Array:
    """`x exp(exponent)`. The exponent's gradient sees it rounded to `dtype`, as the matmul does."""
    return x * jnp.exp(exponent)


def _decayed_forward(x: Array, exponent: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    factor = jnp.exp(exponent)
    return x * factor, (factor, (x * factor).astype(dtype))


_decayed.defvjp(_decayed_forward, lambda _, saved, d: (d * saved[0], d * saved[1].astype(d.dtype)))


def _index(shape: tuple[int, ...], axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, (1, *shape), axis + 1)


def _block_inverse(a_HCC: Array) -> Array:
    row, column = (_index((CHUNK, CHUNK), axis) for axis in (0, 1))

    def corners(x_HCC: Array, level: int) -> Array:
        return jnp.where(((row ^ column) >> level == 1) & (row > column), x_HCC, 0)

    x = jnp.where(row == column, 1, -corners(a_HCC, 0))
    for level in range(1, (CHUNK - 1).bit_length()):
        # A matmul costs by the row, and the diagonal blocks share no column: lay them side by side.
        count = CHUNK // max(2**level, _SUBLANES)
        blocks = functools.reduce(jnp.add, jnp.split(x, count, axis=1))
        blocks = wide_matmul(wide_matmul(blocks, corners(a_HCC, level)), x)
        x -= corners(jnp.concatenate([blocks] * count, axis=1), level)
    return x


@jax.custom_vjp
def _solve(a_HCC: Array, inverse_HCC: Array, b_HCV: Array) -> Array:
    """`(I + a)^-1 b`, given that inverse. With similar keys its rows nearly cancel, hence float32."""
    return wide_matmul(inverse_HCC, b_HCV)


def _solve_forward(a_HCC: Array, inverse_HCC: Array, b_HCV: Array) -> tuple[Array, tuple[Array, Array]]:
    x_HCV = wide_matmul(inverse_HCC, b_HCV)
    return x_HCV, (inverse_HCC, x_HCV)


def _solve_backward(saved: tuple[Array, Array], dx_HCV: Array) -> tuple[Array, None, Array]:
    db_HCV = wide_matmul(saved[0].mT, dx_HCV)
    return -wide_matmul(db_HCV, saved[1], form="nt"), None, db_HCV


_solve.defvjp(_solve_forward, _solve_backward)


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
            keys.append(_decayed(k_tiles[seen], -exponent, dtype))
        keys += [jnp.zeros_like(keys[0])] * (CHUNK // TILE - len(keys))
        stacked = jnp.concatenate([_decayed(x[tile], exponent, dtype) for x in row_tiles], axis=1)
        product = wide_matmul(stacked, jnp.concatenate(keys, axis=1), dtype, "nt")
        products.append(jnp.split(product, len(rows), 1))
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

    total = wide_matmul(jnp.broadcast_to(visible.astype(g.dtype), (len(g), CHUNK, CHUNK)), g)
    readers = [k] if q is None else [k, q]
    a_kk, *a_qk = _decayed_products(readers, k, total, document, dtype)
    a_kk = beta * jnp.where(visible & (row > column), a_kk, 0)
    inverse_HCC = _block_inverse(a_kk) if inverse_HCC is None else inverse_HCC
    from_start = jnp.where(document == 0, jnp.exp(total), 0)
    to_end = jnp.exp(jnp.where(document == document[:, -1:], last(total) - total, -jnp.inf))

    # What the incoming state holds for each key, and for each query.
    decayed = jnp.concatenate([x * from_start for x in readers], axis=1)
    held, *read = jnp.split(wide_matmul(decayed, state_HVK, dtype, "nt"), len(readers), axis=1)
    written = _solve(a_kk, inverse_HCC, beta * (v - held))
    o = None
    if q is not None:
        own = jnp.where(row == column, (q * k).sum(-1, keepdims=True), 0)
        o = read[0] + wide_matmul(jnp.where(visible & (row > column), a_qk[0], own), written, dtype)
    return (o, last(from_start) * state_HVK + wide_matmul(written.mT, k * to_end, dtype)), inverse_HCC
