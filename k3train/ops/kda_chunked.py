"""KDA in chunkwise form: matmuls within a chunk, and a scan that carries the state between chunks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.blocks import join_blocks, split_blocks
from k3train.ops.matmul import matmul

# Sixteen log-decays of -5 span 80, and e**80 still fits float32 and bfloat16.
TILE = 16


class _Transition(NamedTuple):
    """How each chunk changes the state: `S <- decay * S + k^T (u - w S)`."""

    w_NBHCK: Array
    u_NBHCV: Array
    k_NBHCK: Array
    decay_NBHK: Array


@jax.custom_vjp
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


def _block_inverse_forward(a: Array) -> tuple[Array, Array]:
    x = block_inverse(a)
    return x, x


def _block_inverse_backward(x: Array, dx: Array) -> tuple[Array]:
    return (-matmul(matmul(x, dx, form="tn"), x, form="nt"),)


block_inverse.defvjp(_block_inverse_forward, _block_inverse_backward)


def _decayed_products(
    q: Array, k: Array, total: Array, document: Array, dtype: DTypeLike
) -> tuple[Array, Array]:
    """`sum_c x[r, c] k[s, c] exp(total[r, c] - total[s, c])` for x = q and k; s <= r, in one document."""
    chunk, fixed = q.shape[-2], jax.lax.stop_gradient(total)
    rows_qk, rows_kk = [], []
    for start in range(0, chunk, TILE):
        tile, seen = np.s_[..., start : start + TILE, :], np.s_[..., : start + TILE, :]
        first, middle = np.s_[..., start, None, :], np.s_[..., start + TILE // 2 - 1, None, :]
        # Referred to the tile's middle, factors stay within e**40. From its edge they would go subnormal.
        # A document that misses the middle has at most 8 tokens here, and is referred to its own first.
        origin = jnp.where(document[seen] == document[first], fixed[first], 0)
        origin = jnp.where(document[seen] == document[middle], fixed[middle], origin)
        exponent = jnp.where(document[seen] >= document[first], total[seen] - origin, 0)
        factor, keys = jnp.exp(exponent[tile]), k[seen] * jnp.exp(-exponent)
        padding = [(0, 0)] * (q.ndim - 1) + [(0, chunk - start - TILE)]
        rows_qk.append(jnp.pad(matmul(q[tile] * factor, keys, dtype, "nt"), padding))
        rows_kk.append(jnp.pad(matmul(k[tile] * factor, keys, dtype, "nt"), padding))
    return jnp.concatenate(rows_qk, axis=-2), jnp.concatenate(rows_kk, axis=-2)


def _advance(state_BHKV: Array, chunk: _Transition) -> tuple[Array, Array]:
    w, u, k, decay = chunk
    written_BHCV = u - matmul(w, state_BHKV, w.dtype)
    return decay[..., None] * state_BHKV + matmul(k, written_BHCV, k.dtype, "tn"), written_BHCV


def _summarise(chunks: _Transition) -> tuple[Array, Array]:
    """`(M, Z)` with `S_out = M S_in + Z`: from the state `[I | 0]`, the values `[0 | V]` end at `[M | Z]`."""
    _, rows, heads, key_size = chunks.decay_NBHK.shape
    wide = chunks._replace(u_NBHCV=jnp.pad(chunks.u_NBHCV, [(0, 0)] * 4 + [(key_size, 0)]))
    width = wide.u_NBHCV.shape[-1]
    start = jnp.broadcast_to(jnp.eye(key_size, width, dtype=jnp.float32), (rows, heads, key_size, width))
    end, _ = jax.lax.scan(lambda state, chunk: (_advance(state, chunk)[0], None), start, wide)
    return end[..., :key_size], end[..., key_size:]


def chunked_kda(
    q_BTHK: Array,
    k_BTHK: Array,
    v_BTHV: Array,
    g_BTHK: Array,
    beta_BTH: Array,
    starts_BT: Array,
    state: Array | Callable[[Array, Array], Array],
    chunk: int | None = None,
) -> tuple[Array, Array]:
    """The output and the final state. The state restarts before each token where `starts_BT` is set.

    `state` is the incoming state, or a function that finds it from these tokens' summary `(M, Z)`.
    """
    dtype, length, key_size = v_BTHV.dtype, q_BTHK.shape[1], q_BTHK.shape[-1]
    chunk = chunk or (TILE if key_size <= 64 else 4 * TILE)
    # Zero padding has g = 0 and beta = 0, which leaves the state alone.
    q, k, v, g, beta = (
        split_blocks(x, chunk, axis=1).swapaxes(2, 3) for x in (q_BTHK, k_BTHK, v_BTHV, g_BTHK, beta_BTH)
    )
    document = jnp.cumsum(split_blocks(starts_BT, chunk, axis=1), axis=-1)[:, :, None, :, None]
    continues, reaches_end = document == 0, document == document[..., -1:, :]
    visible = (document == document.swapaxes(-1, -2)) & np.tri(chunk, dtype=bool)

    # Summed within each document, so that not even rounding carries one document into the next.
    total = matmul(jnp.broadcast_to(visible, (*g.shape[:3], chunk, chunk)), g)
    a_qk, a_kk = _decayed_products(q, k, total, document, dtype)
    earlier = visible & np.tri(chunk, k=-1, dtype=bool)
    # A token meets itself undecayed. Through the matmul, the gate's gradient would be what is left of two
    # terms e**5 times its size, and in bfloat16 that is mostly rounding.
    own = (q.astype(jnp.float32) * k).sum(-1, keepdims=True)
    a_qk = jnp.where(earlier, a_qk, jnp.where(np.eye(chunk, dtype=bool), own, 0)).astype(dtype)
    a_kk = jnp.where(earlier, a_kk, 0)
    solve = block_inverse(beta[..., None] * a_kk) * beta[..., None, :]
    from_start = jnp.where(continues, jnp.exp(total), 0)
    to_end = jnp.exp(jnp.where(reaches_end, total[..., -1:, :] - total, -jnp.inf))
    # With similar keys the rows of `solve` nearly cancel, so it is applied in float32.
    chunks = _Transition(
        w_NBHCK=matmul(solve, k * from_start).astype(dtype),
        u_NBHCV=matmul(solve, v),
        k_NBHCK=(k * to_end).astype(dtype),
        decay_NBHK=from_start[..., -1, :],
    )

    def step(state_BHKV: Array, inputs: tuple[_Transition, Array, Array]) -> tuple[Array, Array]:
        transition, q_BHCK, a_BHCC = inputs
        next_state, written_BHCV = _advance(state_BHKV, transition)
        o_BHCV = matmul(q_BHCK, state_BHKV, dtype)
        o_BHCV += matmul(a_BHCC, written_BHCV, dtype)
        return next_state, (o_BHCV * key_size**-0.5).astype(dtype)

    initial = state(*_summarise(chunks)) if callable(state) else state
    final, o = jax.lax.scan(step, initial, (chunks, (q * from_start).astype(dtype), a_qk))
    return join_blocks(o.swapaxes(2, 3), length, axis=1), final
