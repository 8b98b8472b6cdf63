"""KDA in chunkwise form: a loop over runs of chunks, which carries the state on and its gradient back."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.blocks import padded
from k3train.ops.buffers import zeros_with
from k3train.ops.kda.api import Operands, State
from k3train.ops.kda.chunk import TILE, Saved, backward, forward
from k3train.ops.matmul import einsum, matmul

_MOST_CHUNKS_IN_A_RUN = 16


class _Runs(NamedTuple):
    """Cuts `[B, T, H, K]` into runs of chunks, as `chunk.py` takes them: `[chunks * B * H, C, K]`."""

    chunks: int
    chunk: int

    def starts(self, length: int) -> Array:
        return jnp.arange(0, length, self.chunks * self.chunk)

    def take(self, x_BTHK: Array, start: Array) -> Array:
        x = jax.lax.dynamic_slice_in_dim(
            x_BTHK, start, self.chunks * self.chunk, 1, allow_negative_indices=False
        )
        x_BNCHK = x.reshape(len(x), *self, *x.shape[2:])
        return x_BNCHK.transpose(1, 0, 3, 2, 4).reshape(-1, self.chunk, x.shape[-1])

    def put(self, x_BTHK: Array, start: Array, run: Array) -> Array:
        rows, _, heads, size = x_BTHK.shape
        x_NBHCK = run.reshape(self.chunks, rows, heads, self.chunk, size).astype(x_BTHK.dtype)
        x = x_NBHCK.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, size)
        return jax.lax.dynamic_update_slice_in_dim(x_BTHK, x, start, 1, allow_negative_indices=False)


def _forward(
    runs: _Runs, out_type: DTypeLike, tokens: tuple[Array, ...], document: Array, state: Array
) -> Any:
    q, k, v, g, beta = tokens

    def step(carry: tuple[Array, Array], start: Array) -> Any:
        pieces = (runs.take(x, start) for x in (q, k, v, g, beta, document))
        state, o, saved = forward(carry[1], *pieces)
        return (runs.put(carry[0], start, o), state), saved

    v, o = zeros_with(v, v.shape, out_type)
    results, saved = jax.lax.scan(step, (o, state), runs.starts(q.shape[1]))
    return results, ((q, k, beta, document), saved)


def _backward(runs: _Runs, _: DTypeLike, kept: Any, cotangents: tuple[Array, Array]) -> Any:
    (inputs, saved), (do, d_state) = kept, cotangents
    q, k, beta, _ = inputs

    def step(carry: tuple[list[Array], Array], run: tuple[Array, Saved]) -> Any:
        start, saved = run
        d_out, q, k, beta, document = (runs.take(x, start) for x in (do, *inputs))
        d_state, found = backward(carry[1], d_out, q, k, beta, document, saved)
        return ([runs.put(x, start, piece) for x, piece in zip(carry[0], found, strict=True)], d_state), None

    zeros = []
    for like, typed in ((q, q), (k, k), (do, saved.a), (q, saved.total), (beta, beta)):
        do, gradient = zeros_with(do, like.shape, typed.dtype)
        zeros.append(gradient)
    (d_tokens, d_state), _ = jax.lax.scan(
        step, (zeros, d_state), (runs.starts(q.shape[1]), saved), reverse=True
    )
    return tuple(d_tokens), None, d_state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_runs(
    runs: _Runs, out_type: DTypeLike, tokens: tuple[Array, ...], document: Array, state: Array
) -> Any:
    return _forward(runs, out_type, tokens, document, state)[0]


_in_runs.defvjp(_forward, _backward)


def chunked_kda(operands: Operands, state: State, chunk: int | None = None) -> tuple[Array, Array]:
    """`kda`, `chunk` tokens at a time."""
    q_BTHK, k_BTHK, v_BTHV, g_BTHK, beta_BTH, starts_BT = operands.arrays()
    dtype, (rows, length, heads, key_size) = v_BTHV.dtype, q_BTHK.shape
    chunk = chunk or (TILE if key_size <= 64 else 4 * TILE)
    chunks = -(-length // chunk)
    # One small chunk stays in a CPU's cache. An accelerator needs many at once to be kept busy.
    most = 1 if chunk == TILE and jax.default_backend() == "cpu" else _MOST_CHUNKS_IN_A_RUN
    fewest_runs = -(-chunks // most)
    runs = _Runs(-(-chunks // fewest_runs), chunk)
    span = runs.chunks * chunk
    document_BT = jnp.cumsum(padded(starts_BT, 1, span).reshape(rows, -1, chunk), -1).reshape(rows, -1)

    def run(v: Array, state_BHKV: Array, out_type: DTypeLike) -> tuple[Array, Array]:
        # Zero padding has g = 0 and beta = 0, which leaves the state alone.
        wide = g_BTHK.astype(jnp.float32), beta_BTH[..., None].astype(jnp.float32)
        tokens = tuple(padded(x, 1, span) for x in (q_BTHK, k_BTHK, v, *wide))
        document = jnp.broadcast_to(document_BT[..., None, None], tokens[-1].shape)
        o, final = _in_runs(runs, out_type, tokens, document, state_BHKV.reshape(rows * heads, key_size, -1))
        return o[:, :length], final.reshape(state_BHKV.shape)

    if not callable(state):
        return run(v_BTHV, state, dtype)
    # Both results are affine in the state: from `[I | 0]`, the values `[0 | V]` give `[slope | offset]`.
    v = jnp.pad(v_BTHV, [(0, 0)] * 3 + [(key_size, 0)])
    identity = jnp.eye(key_size, v.shape[-1], dtype=jnp.float32)
    results = run(v, jnp.broadcast_to(identity, (rows, heads, *identity.shape)), jnp.float32)
    (reads, o), (m, z) = (jnp.split(x, [key_size], axis=-1) for x in results)
    initial = state(m, z)
    # As one einsum, this is a bfloat16 product in a layout that XLA:CPU cannot run.
    o += matmul(reads.swapaxes(1, 2), initial, dtype).swapaxes(1, 2)
    return o.astype(dtype), einsum("bhij,bhjv->bhiv", m, initial) + z
