"""KDA's arithmetic on a run of chunks, and its gradient.

Arrays are stacks of matrices with a row for each token: one for each chunk, row and head, in that order.
With `total` the log-decay summed from a chunk's start, and `S` the state there:

    a[r, s] = sum_c x[r, c] k[s, c] exp(total[r, c] - total[s, c])      for x = q and k, and s < r
    error = (I + a_kk beta)^-1 (v - k exp(total) S),  u = beta error
    o = (q exp(total) S + (a_qk + diag(q k)) u) / sqrt(K)
    S <- exp(total[-1]) S + (k exp(total[-1] - total))^T u

`document` counts the restarts so far within the chunk, so 0 goes on from the incoming state.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.blocks import padded
from k3train.ops.matmul import matmul

# Sixteen log-decays of -5 span 80, and e**80 still fits float32 and bfloat16.
TILE = 16


class Saved(NamedTuple):
    """What the gradient needs beside the inputs. `a` is `a_qk + diag(q k)`, in the matmuls' type."""

    total: Array
    a: Array
    a_kk: Array
    inverse: Array
    error: Array
    state: Array


def block_inverse(a: Array) -> Array:
    """`(I + a)^-1` for strictly lower-triangular `a`, by doubling the size of the inverted diagonal blocks.

    The shorter product `(I - a)(I + a^2)(I + a^4)...` overflows when keys are alike.
    """
    row, column = np.indices(a.shape[-2:])

    def corners(size: int) -> Array:
        return jnp.where((row // size == column // size + 1) & (column // size % 2 == 0), a, 0)

    x = jnp.eye(a.shape[-1], dtype=a.dtype) - corners(1)
    for level in range(1, (a.shape[-1] - 1).bit_length()):
        x -= matmul(matmul(x, corners(2**level)), x)
    return x


def _stacked(x: Array, y: Array, factor: Array | float = 1) -> Array:
    """The rows of `x * factor`, then those of `y * factor`, so that one matmul serves both."""
    # On a CPU, a concatenation would be neither vectorised nor fused.
    both = jnp.where(np.arange(2)[:, None, None] == 0, (x * factor)[:, None], (y * factor)[:, None])
    return both.reshape(len(x), -1, x.shape[-1])


def _halves(x: Array) -> tuple[Array, Array]:
    return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]


def _rounding(x: Array, dtype: DTypeLike) -> Array:
    """What rounding to `dtype` adds. XLA may drop a pair of casts, but not this."""
    return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant) - x


def _visible(document: Array, diagonal: int = 0) -> Array:
    return (document == document.mT) & np.tri(document.shape[-2], k=diagonal, dtype=bool)


def _decays(total: Array, document: Array) -> tuple[Array, Array]:
    """From the chunk's start to each token, and from each token to the chunk's end; zero across documents."""
    to_end = jnp.where(document == document[:, -1:], total[:, -1:] - total, -jnp.inf)
    return jnp.exp(jnp.where(document == 0, total, -jnp.inf)), jnp.exp(to_end)


def _tiles(total: Array, document: Array) -> Iterator[tuple[tuple, tuple, Array, Array]]:
    """Each tile's tokens, the tokens that they see, and factors for both whose product is the decay."""
    for start in range(0, total.shape[-2], TILE):
        tile, seen = np.s_[..., start : start + TILE, :], np.s_[..., : start + TILE, :]
        first, middle = np.s_[..., start, None, :], np.s_[..., start + TILE // 2 - 1, None, :]
        # Referred to the tile's middle, factors stay within e**40. From its edge they would go subnormal.
        # A document that misses the middle has at most 8 tokens here, and is referred to its own first.
        origin = jnp.where(document[seen] == document[first], total[first], 0)
        origin = jnp.where(document[seen] == document[middle], total[middle], origin)
        exponent = jnp.where(document[seen] >= document[first], total[seen] - origin, 0)
        yield tile, seen, jnp.exp(exponent[tile]), jnp.exp(-exponent)


def _in_turn(step: Callable, state: Array, inputs: tuple[Array, ...], reverse: bool = False) -> Any:
    """Scans the chunks, of which each has as many matrices as the state."""
    if len(inputs[0]) == len(state):
        return step(state, inputs)
    by_chunk = tuple(x.reshape(-1, len(state), *x.shape[1:]) for x in inputs)
    state, results = jax.lax.scan(step, state, by_chunk, reverse=reverse)
    return state, tuple(x.reshape(-1, *x.shape[2:]) for x in results)


def forward(
    state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array, document: Array
) -> tuple[Array, Array, Saved]:
    """The state after the chunks, and their float32 output. `beta` and `document` are columns."""
    dtype, chunk = v.dtype, q.shape[-2]
    # Summed within each document, so that not even rounding carries one document into the next.
    total = matmul(jnp.broadcast_to(_visible(document), (*g.shape[:-1], chunk)), g)
    rows = [
        _halves(padded(matmul(_stacked(q[tile], k[tile], up), k[seen] * down, dtype, "nt"), 1, 1, chunk))
        for tile, seen, up, down in _tiles(total, document)
    ]
    a_qk, a_kk = (
        jnp.where(_visible(document, -1), jnp.concatenate(x, -2), 0) for x in zip(*rows, strict=True)
    )
    # A token meets itself undecayed. Through the matmul, the gate's gradient would be what is left of two
    # terms e**5 times its size, and in bfloat16 that is mostly rounding.
    own = (q.astype(jnp.float32) * k).sum(-1, keepdims=True)
    a = jnp.where(np.eye(chunk, dtype=bool), own, a_qk).astype(dtype)
    inverse = block_inverse(a_kk * beta.mT)
    from_start, to_end = _decays(total, document)

    def advance(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        readers, writers, v, beta, inverse, decay = inputs
        read_q, read_k = _halves(matmul(readers, state, dtype))
        # With similar keys the rows of the inverse nearly cancel, so it is applied in float32.
        error = matmul(inverse, v - read_k)
        return decay * state + matmul(writers, beta * error, dtype, "tn"), (read_q, error, state)

    readers, writers = _stacked(q, k, from_start).astype(dtype), (k * to_end).astype(dtype)
    inputs = readers, writers, v, beta, inverse, from_start[..., -1, :, None]
    state, (read_q, error, states) = _in_turn(advance, state, inputs)
    o = (read_q + matmul(a, beta * error, dtype)) * q.shape[-1] ** -0.5
    return state, o, Saved(total, a, a_kk, inverse, error, states)


def backward(
    d_state: Array, do: Array, q: Array, k: Array, beta: Array, document: Array, saved: Saved
) -> tuple[Array, tuple[Array, ...]]:
    """From the gradients of `forward`'s results, those of its state and of q, k, v, g and beta."""
    total, a, a_kk, inverse, error, states = saved
    dtype, chunk, do = a.dtype, q.shape[-2], do.astype(jnp.float32) * q.shape[-1] ** -0.5
    from_start, to_end = _decays(total, document)

    def retreat(d_state: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        readers, writers, do, du, beta, inverse, decay = inputs
        du += matmul(writers, d_state, dtype)
        dv = matmul(inverse, beta * du, form="tn")
        d_read = _stacked(do, -dv)
        return decay * d_state + matmul(readers, d_read, dtype, "tn"), (du, dv, d_read, d_state)

    readers, writers = _stacked(q, k, from_start).astype(dtype), (k * to_end).astype(dtype)
    decay = from_start[..., -1, :, None]
    inputs = readers, writers, do, matmul(a, do, dtype, "tn"), beta, inverse, decay
    d_state, (du, dv, d_read, d_next) = _in_turn(retreat, d_state, inputs, reverse=True)

    by_error = matmul(d_read, error, dtype, "nt")
    d_beta = (du * error).sum(-1, keepdims=True) + (a_kk * _halves(by_error)[1]).sum(-2)[..., None]
    da_qk, da_kk = _halves(by_error * beta.mT)
    d_own = jnp.where(np.eye(chunk, dtype=bool), da_qk, 0).sum(-1, keepdims=True)
    da_qk, da_kk = (jnp.where(_visible(document, -1), x, 0) for x in (da_qk, da_kk))

    # A key's gradients as a reader and as a writer enter the gate's with opposite signs.
    d_rows, dk_writer = [], matmul(beta * error, d_next, dtype, "nt") * to_end
    d_last = (k * dk_writer).sum(-2, keepdims=True) + ((states * d_next).sum(-1, keepdims=True) * decay).mT
    d_total = jnp.zeros_like(total)
    for tile, seen, up, down in _tiles(total, document):
        da = _stacked(da_qk[tile], da_kk[tile])[..., : down.shape[-2]]
        rows, keys = _stacked(q[tile], k[tile], up), k[seen] * down
        d_row, d_key = matmul(da, keys, dtype), matmul(da, rows, dtype, "tn")
        d_rows.append([x * up for x in _halves(d_row)])
        dk_writer += padded(d_key * down, 1, chunk)
        if dtype != jnp.float32:
            # A pair's two terms cancel before its first token only if both have the same rounded operands.
            as_row = padded(jnp.add(*_halves(d_row * _rounding(rows, dtype))), 1, chunk)
            d_total += jnp.roll(as_row, keys.shape[1] - TILE, 1)
            d_total -= padded(d_key * _rounding(keys, dtype), 1, chunk)
    across = _halves(matmul(d_read, states, dtype, "nt"))
    dq, dk_reader = (jnp.concatenate([x[i] for x in d_rows], 1) + across[i] * from_start for i in range(2))
    is_last = np.arange(chunk)[:, None] == chunk - 1
    d_total += q * dq + k * (dk_reader - dk_writer) + jnp.where(is_last, d_last, 0)
    dg = matmul(jnp.broadcast_to(_visible(document).mT, inverse.shape), d_total)
    return d_state, (dq + d_own * k, dk_reader + dk_writer + d_own * q, dv, dg, d_beta)
