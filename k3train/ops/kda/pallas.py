"""KDA on TPU: kernels that walk the chunks of a row, forward or back, with the state held in VMEM.

Tokens are read as `[B, T, H * K]`, where a head is a run of whole lanes, so they need no transposing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from k3train.ops.blocks import padded
from k3train.ops.kda.api import Operands, State
from k3train.ops.kda.pallas_chunk import CHUNK, Chunk, advance

_LANES = 128


class _Options(NamedTuple):
    scale: float
    interpret: bool


def _heads_a_step(state_BHVK: Array, dtype: Any) -> int:
    """A head's matmuls each wait for the one before. Others fill the gaps: as many as fit 16 MiB of VMEM."""
    _, heads, values, keys = state_BHVK.shape
    most = max(2**18 // (values * keys * dtype.itemsize), 1)
    return max(size for size in range(1, most + 1) if heads % size == 0)


def _walk(
    kernel: Callable, inputs: Any, outputs: Any, state_BHVK: Array, backward: bool, interpret: bool
) -> tuple[Any, Array]:
    """`lax.scan` over chunks, for `kernel(inputs, state) -> (outputs, state)` on a few heads in float32.

    `inputs` start with the tokens, and `outputs` give only shapes and types. Their arrays are
    `[B, T, H * width]` or `[B, chunks, H or 1, rows, columns]`.
    """
    rows, heads = state_BHVK.shape[:2]
    chunks = inputs[0].k_HCK.shape[1] // CHUNK
    group = _heads_a_step(state_BHVK, inputs[0].v_HCV.dtype)

    def spec(x: Any) -> pl.BlockSpec:
        def at(step: Array) -> Array:
            return chunks - 1 - step if backward else step

        if x.ndim == 3:
            return pl.BlockSpec((None, CHUNK, x.shape[2] // heads * group), lambda b, h, n: (b, at(n), h))
        if x.shape[2] == 1:
            return pl.BlockSpec((None, None, *x.shape[2:]), lambda b, h, n: (b, at(n), 0, 0, 0))
        return pl.BlockSpec((None, None, group, *x.shape[3:]), lambda b, h, n: (b, at(n), h, 0, 0))

    def step(input_refs: Any, first_ref: Any, output_refs: Any, state_ref: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            state_ref[...] = first_ref[...]

        values = jax.tree.map(lambda ref: _read(ref, group), input_refs)
        results, state_ref[...] = kernel(values, state_ref[...])
        jax.tree.map(_write, output_refs, results)

    state_spec = pl.BlockSpec((None, group, *state_BHVK.shape[2:]), lambda b, h, n: (b, h, 0, 0))
    return pl.pallas_call(
        step,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (outputs, state_BHVK)),
        grid=(rows, heads // group, chunks),
        in_specs=(jax.tree.map(spec, inputs), state_spec),
        out_specs=(jax.tree.map(spec, outputs), state_spec),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="kda_backward" if backward else "kda_forward",
    )(inputs, state_BHVK)


def _read(ref: Any, heads: int) -> Array:
    x = ref[...].astype(jnp.float32)
    return x if x.ndim == 3 else jnp.stack(jnp.split(x, heads, axis=1))


def _write(ref: Any, x: Array) -> None:
    ref[...] = (x if ref.ndim == 3 else jnp.concatenate(jnp.unstack(x), axis=1)).astype(ref.dtype)


def _advance(
    chunk: Chunk, state_HVK: Array, document: Array, inverse: Array | None, dtype: Any, scale: float
) -> tuple[tuple[Array | None, Array], Array]:
    """`advance`, with zero values for any rows that the state has in front of its own."""
    if extra := state_HVK.shape[1] - chunk.v_HCV.shape[-1]:
        zeros = jnp.zeros((*chunk.v_HCV.shape[:2], extra), jnp.float32)
        chunk = chunk._replace(v_HCV=jnp.concatenate([zeros, chunk.v_HCV], axis=-1))
    (o, state_HVK), inverse = advance(chunk, state_HVK, document, inverse, dtype)
    return (None if o is None else o * scale, state_HVK), inverse


def _forward(
    options: _Options, tokens: Chunk, state: Array, document: Array, known: Array | None, save: bool = True
) -> tuple[tuple[Array | None, Array, Array], Any]:
    def kernel(inputs: Any, state: Array) -> tuple[Any, Array]:
        chunk, document, known = inputs
        (o, after), inverse = _advance(chunk, state, document, known, tokens.v_HCV.dtype, options.scale)
        return (o, inverse if known is None else None, state if save else None), after

    each = tokens.beta_H1C.shape[:3]
    outputs = (
        None if tokens.q_HCK is None else tokens.v_HCV,
        jax.ShapeDtypeStruct((*each, CHUNK, CHUNK), jnp.float32) if known is None else None,
        jax.ShapeDtypeStruct((*each, *state.shape[2:]), jnp.float32) if save else None,
    )
    (o, found, states), final = _walk(
        kernel, (tokens, document, known), outputs, state, False, options.interpret
    )
    inverses = found if known is None else known
    return (o, final, inverses), (tokens, document, inverses, states)


def _backward(options: _Options, saved: Any, cotangents: Any) -> tuple[Chunk, Array, None, None]:
    tokens, (d_o, d_final, _) = saved[0], cotangents

    def kernel(inputs: Any, d_state: Array) -> tuple[Chunk, Array]:
        chunk, document, inverse, state, d_o = inputs

        def step(chunk: Chunk, state: Array) -> Any:
            return _advance(chunk, state, document, inverse, tokens.v_HCV.dtype, options.scale)[0]

        return jax.vjp(step, chunk, state)[1]((d_o, d_state))

    return *_walk(kernel, (*saved, d_o), tokens, d_final, True, options.interpret), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(
    options: _Options, tokens: Chunk, state: Array, document: Array, known: Array | None
) -> tuple[Any, Array, Array]:
    """The output, the final state, and the chunks' inverses, which a second pass may take as `known`."""
    return _forward(options, tokens, state, document, known, save=False)[0]


_run.defvjp(_forward, _backward)


def pallas_kda(operands: Operands, state: State, *, interpret: bool = False) -> tuple[Array, Array]:
    """`kda` as TPU kernels. With `interpret`, they run on any device."""
    q_BTHK, k_BTHK, v_BTHV, g_BTHK, beta_BTH, starts_BT = operands.arrays()
    (rows, length, heads, key_size), value_size = q_BTHK.shape, v_BTHV.shape[-1]
    options = _Options(key_size**-0.5, interpret)
    # Zero padding, of tokens or of channels, leaves the state alone.
    q, k, v, g = (
        padded(x, 1, CHUNK, 1, _LANES).reshape(rows, length + -length % CHUNK, -1)
        for x in (q_BTHK, k_BTHK, v_BTHV, g_BTHK)
    )
    beta_BNH1C = padded(beta_BTH, 1, CHUNK, 1).reshape(rows, -1, CHUNK, heads).mT[..., None, :]
    document = jnp.cumsum(padded(starts_BT, 1, CHUNK).reshape(rows, -1, 1, 1, CHUNK), -1, jnp.float32)
    tokens, inverses = Chunk(q, k, v, g, beta_BNH1C), None

    if callable(state):
        # From the state `[I | 0]`, the values `[0 | V]` end at `[M | Z]`.
        keys, values = k.shape[-1] // heads, v.shape[-1] // heads
        start = jnp.broadcast_to(jnp.eye(keys + values, keys), (rows, heads, keys + values, keys))
        _, end, inverses = _run(options, tokens._replace(q_HCK=None), start, document, None)
        end = end.mT[:, :, :key_size]
        state = state(end[..., :key_size], end[..., keys : keys + value_size])

    o, final, _ = _run(options, tokens, padded(state, 1, 1, _LANES, _LANES).mT, document, inverses)
    o = o.reshape(*o.shape[:2], heads, -1)[:, :length, :, :value_size]
    return o, final.mT[:, :, :key_size, :value_size]
