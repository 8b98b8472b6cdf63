"""KDA on a GPU: lays the inputs out for the kernels, cuts long rows into pieces, and ties in the gradients.

P counts the pieces of all rows, N the chunks of all pieces, and W the columns of a state.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from k3train.ops.blocks import padded
from k3train.ops.kda.api import Operands, State
from k3train.ops.kda.chunk import TILE
from k3train.ops.kda.gate import NO_DECAY, Gate
from k3train.ops.kda.triton_chunks import kda_key_gradients, kda_prepare, kda_value_gradients
from k3train.ops.kda.triton_states import kda_advance, kda_retreat
from k3train.ops.matmul import einsum
from k3train.ops.triton_call import launch, target_capability

# An H100's multiprocessors. Each takes one program of a state pass.
PROCESSORS = 132
CHUNKS = (TILE, 2 * TILE, 4 * TILE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """With a `floor`, `g` is a `Gate`'s `f`, and `gate` holds its rates and biases."""

    q_NCHK: Array
    k_NCHK: Array
    v_NCHV: Array
    g_NCHK: Array
    gate_H2K: Array
    beta_NHC: Array
    floor: float = dataclasses.field(metadata={"static": True})
    tiling: int = dataclasses.field(metadata={"static": True})
    """Each next one gives a program of a state pass half as many columns."""


class Chunks(NamedTuple):
    """What the state passes read of each chunk, in the notation of `triton_chunks.py`."""

    queries_NHCK: Array
    """`q e^G`, scaled."""
    readers_NHCK: Array
    """`k e^G`."""
    writers_NHCK: Array
    """`k e^(G[-1] - G)`."""
    decay_NHK: Array
    scores_NHCC: Array
    """`A(q)`, scaled."""
    inverse_NH2CC: Array
    """`X`, rounded, and what the rounding lost."""


class Prepared(NamedTuple):
    """All that is found before the incoming state is known. Gradients go straight to `Inputs` instead."""

    first_NC: Array
    spans_N5CC: Array
    chunks: Chunks
    summaries_PHKW: Array | None
    """Each piece's `[Z | M]`, where a row has several or the caller asks for it."""


def _padded_size(size: int) -> int:
    return max(TILE, 1 << (size - 1).bit_length())


def _documents(starts_NC: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Where each token's document starts in its chunk, or -1; and matrices that take `g` to exponents.

    Each gives `G` less its value at a pivot, summed within the document, so that not even rounding carries
    one document into the next. The pivots: the chunk's start, its end, the middles of 16, 32 and 64 tokens.
    """
    token = np.arange(starts_NC.shape[1], dtype=np.int32)
    first_NC = jax.lax.cummax(jnp.where(starts_NC, token, -1), axis=1)
    middles = [token // span * span + span // 2 - 1 for span in CHUNKS]
    pivots_5C1 = np.stack([np.full_like(token, -1), np.full_like(token, token[-1]), *middles])[..., None]
    signs_5CC = np.tri(len(token), dtype=np.float32) - (token <= pivots_5C1)
    related_N1CC = first_NC[:, None, :, None] == first_NC[:, None, None, :]
    return first_NC, jnp.where(related_N1CC, signs_5CC, 0).astype(dtype)


def _launch(kernel: Any, x: Inputs, inputs: tuple[Array, ...], **settings: Any) -> Any:
    """By default, a program for each head of each chunk. A kernel gets the sizes that it names."""
    count, chunk, heads, key_size = x.q_NCHK.shape
    sizes = {
        "C": chunk,
        "H": heads,
        "K": key_size,
        "V": x.v_NCHV.shape[-1],
        "FLOOR": x.floor,
        "LEVELS": CHUNKS.index(chunk) + 1,
    }
    named = {name: size for name, size in sizes.items() if name in kernel.arg_names}
    # Each kernel makes about three products with the state, and as many within the chunk.
    flops = "tf32", 6 * x.q_NCHK.size * (sizes["V"] + chunk)
    defaults = {"grid": count * heads, "num_warps": chunk // TILE, "flops": flops}
    return launch(kernel, *inputs, **{**defaults, **named, **settings})


def _prepare(x: Inputs, first_NC: Array, spans_N5CC: Array, scale: float) -> Chunks:
    (count, chunk, heads, key_size), dtype = x.q_NCHK.shape, x.v_NCHV.dtype
    keys = Shape((count, heads, chunk, key_size), dtype)
    outputs = (
        *(keys, keys, keys),
        Shape((count, heads, key_size), jnp.float32),
        Shape((count, heads, chunk, chunk), dtype),
        Shape((count, heads, 2, chunk, chunk), dtype),
    )
    inputs = x.q_NCHK, x.k_NCHK, x.g_NCHK, x.gate_H2K, x.beta_NHC, first_NC, spans_N5CC
    return Chunks(*_launch(kda_prepare, x, inputs, out_shape=outputs, SCALE=scale, BLOCK_K=min(key_size, 32)))


def _block(width: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `width`."""
    return min(width & -width, most)


def _state_pass(kernel: Any, x: Inputs, inputs: tuple[Array, ...], kept: list[str], **flags: Any) -> Any:
    """`inputs` end with each piece's state. `kept` spells the further results' axes, with none for a stub."""
    (count, chunk, heads, key_size), (pieces, *_, width) = x.q_NCHK.shape, inputs[-1].shape
    sizes, dtype = {"N": count, "C": chunk, "H": heads, "K": key_size, "W": width}, x.v_NCHV.dtype
    outputs = inputs[-1], *(Shape([sizes[axis] for axis in axes] or [1], dtype) for axes in kept)
    block = _block(width, (128 if key_size * dtype.itemsize <= 256 else 64) >> x.tiling)
    # On Blackwell, four warps spill 64 columns.
    warps = 8 if block >= (64 if (target_capability() or 0) >= 100 else 128) else 4
    programs = {"grid": pieces * heads * width // block, "num_warps": warps, "BLOCK_W": block}
    return _launch(kernel, x, inputs, out_shape=outputs, N=count // pieces, W=width, **programs, **flags)


def _advance(
    x: Inputs, chunks: Chunks, initial_PHKW: Array, outputs: bool = False, record: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Each piece's final state; the output; each chunk's state and what it wrote. Unwanted ones are stubs."""
    inputs = *chunks, x.beta_NHC, x.v_NCHV, initial_PHKW
    kept = ["NCHW" * outputs, "NHWK" * record, "NHCW" * record]
    return _state_pass(kda_advance, x, inputs, kept, OUTPUTS=outputs, RECORD=record, STAGES=3)


def _retreat(
    x: Inputs, chunks: Chunks, do_NCHW: Array | None, d_final_PHKW: Array, record: bool = False
) -> tuple[Array, Array, Array]:
    """The gradients of each piece's initial state, of each chunk's final state, and of its errors."""
    outputs, kept = do_NCHW is not None, ["NHWK" * record, "NCHW" * record]
    inputs = *chunks, x.beta_NHC, x.v_NCHV if do_NCHW is None else do_NCHW, d_final_PHKW
    stages = 2 if x.q_NCHK.shape[1] == 4 * TILE else 3  # With `do`, three of the largest chunks do not fit.
    return _state_pass(kda_retreat, x, inputs, kept, OUTPUTS=outputs, RECORD=record, STAGES=stages)


def _chain(m_PHKK: Array, z_PHKW: Array, state_BHKW: Array, reverse: bool = False) -> tuple[Array, Array]:
    """Takes `S <- M S + Z` through each row's pieces: what leaves the last, and what enters each."""

    def step(state_BHKW: Array, piece: tuple[Array, ...]) -> tuple[Array, Array]:
        return einsum("bhij,bhjw->bhiw", piece[0], state_BHKW) + piece[1], state_BHKW

    pieces = tuple(x.reshape(len(state_BHKW), -1, *x.shape[1:]).swapaxes(0, 1) for x in (m_PHKK, z_PHKW))
    leaving, entering = jax.lax.scan(step, state_BHKW, pieces, reverse=reverse)
    return leaving, entering.swapaxes(0, 1).reshape(z_PHKW.shape)


def _through_summaries(summaries_PHKW: Array, initial_BHKW: Array) -> tuple[Array, Array]:
    z, m = jnp.split(summaries_PHKW, [summaries_PHKW.shape[3] - summaries_PHKW.shape[2]], axis=-1)
    return _chain(m, padded(z, *z.shape[:3], initial_BHKW.shape[-1]), initial_BHKW)


def _entering(prepared: Prepared, initial_BHKW: Array) -> Array:
    """Each piece's initial state."""
    if prepared.summaries_PHKW is None or len(prepared.summaries_PHKW) == len(initial_BHKW):
        return initial_BHKW
    return _through_summaries(prepared.summaries_PHKW, initial_BHKW)[1]


def _zero_and_identity(rows: int, x: Inputs) -> Array:
    """The state `[0 | I]`, which the values `[V | 0]` take to `[Z | M]`."""
    (heads, key_size), value_size = x.q_NCHK.shape[2:], x.v_NCHV.shape[-1]
    state_KW = jnp.eye(key_size, value_size + key_size, value_size, jnp.float32)
    return jnp.broadcast_to(state_KW, (rows, heads, *state_KW.shape))


def _gradients(
    scale: float, x: Inputs, prepared: Prepared, initial_BHKW: Array, do_NCHW: Array | None, d_final: Array
) -> tuple[Inputs, Array]:
    """The gradients of the inputs and of the initial state. The chunks' states are found again."""
    (count, chunk, heads, key_size), (rows, *_, width) = x.q_NCHK.shape, initial_BHKW.shape
    first_NC, spans_N5CC, chunks, summaries_PHKW = prepared
    entering_PHKW = _entering(prepared, initial_BHKW)
    if summaries_PHKW is not None and len(summaries_PHKW) > rows:
        own_PHKW = jnp.zeros_like(entering_PHKW)
        own_PHKW = own_PHKW if do_NCHW is None else _retreat(x, chunks, do_NCHW, own_PHKW)[0]
        _, d_final = _chain(summaries_PHKW[..., -key_size:].mT, own_PHKW, d_final, reverse=True)
    _, _, states, written = _advance(x, chunks, entering_PHKW, record=True)
    d_entering_PHKW, d_states, d_errors_NCHW = _retreat(x, chunks, do_NCHW, d_final, record=True)

    block, outputs = min(key_size, max(TILE, chunk // 2)), do_NCHW is not None
    do_NCHW = x.v_NCHV if do_NCHW is None else do_NCHW
    shared = {"OUTPUTS": outputs, "W": width, "BLOCK_W": _block(width, 2 * chunk)}
    inputs = x.v_NCHV, x.beta_NHC, first_NC, written, d_errors_NCHW, do_NCHW
    like = x.v_NCHV, x.beta_NHC, chunks.inverse_NH2CC
    dv, d_beta, da = _launch(kda_value_gradients, x, inputs, out_shape=like, **shared)
    of_tokens = x.q_NCHK, x.k_NCHK, x.g_NCHK, x.gate_H2K, x.beta_NHC, first_NC, spans_N5CC
    dq, dk, dg, d_gates, d_betas = _launch(
        kda_key_gradients,
        x,
        (*of_tokens, states, d_states, written, d_errors_NCHW, do_NCHW, da),
        out_shape=(
            x.q_NCHK if outputs else Shape((1,), jnp.float32),
            *(x.k_NCHK, x.g_NCHK, Shape((count, heads, 2, key_size) if x.floor else (1,), jnp.float32)),
            Shape((count, heads, key_size // block, chunk), jnp.float32),
        ),
        grid=count * heads * key_size // block,
        SCALE=scale,
        BLOCK_K=block,
        **shared,
    )
    dq = dq if outputs else jnp.zeros_like(x.q_NCHK)
    d_gate = d_gates.sum(0) if x.floor else jnp.zeros_like(x.gate_H2K)
    dx = Inputs(dq, dk, dv, dg, d_gate, d_beta + d_betas.sum(2), x.floor, x.tiling)
    return dx, d_entering_PHKW[:: len(d_entering_PHKW) // rows]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _outputs(scale: float, x: Inputs, prepared: Prepared, initial_BHKV: Array) -> tuple[Array, Array]:
    final_PHKV, o_NCHV, _, _ = _advance(x, prepared.chunks, _entering(prepared, initial_BHKV), outputs=True)
    return o_NCHV, final_PHKV.reshape(len(initial_BHKV), -1, *final_PHKV.shape[1:])[:, -1]


def _outputs_backward(scale: float, saved: Any, cotangents: Any) -> tuple[Inputs, None, Array]:
    dx, d_initial = _gradients(scale, *saved, *cotangents)
    return dx, None, d_initial


_outputs.defvjp(lambda scale, *saved: (_outputs(scale, *saved), saved), _outputs_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summary(rows: int, x: Inputs, prepared: Prepared) -> Array:
    """Each row's `[Z | M]`."""
    assert prepared.summaries_PHKW is not None
    if len(prepared.summaries_PHKW) == rows:
        return prepared.summaries_PHKW
    return _through_summaries(prepared.summaries_PHKW, _zero_and_identity(rows, x))[0]


def _summary_backward(rows: int, saved: tuple[Inputs, Prepared], d_summary: Array) -> tuple[Inputs, None]:
    x, prepared = saved
    return _gradients(1.0, x, prepared, _zero_and_identity(rows, x), None, d_summary)[0], None


_summary.defvjp(lambda rows, *saved: (_summary(rows, *saved), saved), _summary_backward)


def _largest_chunk(key_bytes: int) -> int:
    """The most tokens that leave room for three chunks in shared memory, and spill no registers."""
    # Only Hopper's matmuls read their operands without loading them into registers first.
    most = 4 * TILE if target_capability() in (90, None) else 2 * TILE
    return max(TILE, most * 256 // max(key_bytes, 256))


def count_pieces(lanes: int, chunks: int) -> int:
    """Into how many pieces to cut rows of `chunks` chunks, when rows times heads is `lanes`."""
    pieces = min(PROCESSORS // lanes, chunks // 8)
    # Summaries cost a second pass, of twice the width, so fewer pieces would gain nothing.
    return pieces if pieces >= 4 else 1


def triton_kda(
    operands: Operands, state: State, chunk: int | None = None, pieces: int | None = None, tiling: int = 0
) -> tuple[Array, Array]:
    """`kda`, by Triton kernels.

    `chunk` is 16, 32 or 64 tokens. A row is cut into `pieces` that run side by side, each from the state
    that the summaries of the earlier ones give. The shapes choose both by default.
    """
    q_BTHK, k_BTHK, v_BTHV, g, beta_BTH, starts_BT = operands
    (rows, length, heads, key_size), value_size = q_BTHK.shape, v_BTHV.shape[-1]
    keys, values, scale = _padded_size(key_size), _padded_size(value_size), key_size**-0.5
    chunk = chunk or min(_largest_chunk(keys * v_BTHV.dtype.itemsize), _padded_size(length))
    if chunk not in CHUNKS:
        raise ValueError(f"chunk must be 16, 32 or 64, got {chunk}")
    count = -(-length // chunk)
    piece_length = chunk * -(-count // (pieces or count_pieces(rows * heads, count)))
    pieces = -(-length // piece_length)

    def in_chunks(x: Array, *sizes: int) -> Array:
        # Zero padding has g = 0 and beta = 0, which leaves the state alone.
        return padded(x, rows, pieces * piece_length, *sizes).reshape(-1, chunk, *sizes)

    if isinstance(g, Gate):
        later = [(0, 0), (0, pieces * piece_length - length), (0, 0), (0, 0)]
        g_BTHK, floor = jnp.pad(g.f_BTHK, later, constant_values=NO_DECAY), float(g.floor)
        gate_H2K = padded(jnp.stack([g.rate_HK, g.bias_HK], axis=1), heads, 2, keys)
    else:
        g_BTHK, floor, gate_H2K = g.astype(jnp.float32), 0.0, jnp.zeros((heads, 2, keys))
    x = Inputs(
        q_NCHK=in_chunks(q_BTHK, heads, keys),
        k_NCHK=in_chunks(k_BTHK, heads, keys),
        v_NCHV=in_chunks(v_BTHV, heads, values),
        g_NCHK=in_chunks(g_BTHK, heads, keys),
        gate_H2K=gate_H2K,
        beta_NHC=in_chunks(beta_BTH, heads).astype(jnp.float32).mT,
        floor=floor,
        tiling=tiling,
    )
    fixed, documents = jax.lax.stop_gradient(x), _documents(in_chunks(starts_BT), v_BTHV.dtype)
    chunks, summaries_PHKW = _prepare(fixed, *documents, scale), None
    if pieces > 1 or callable(state):
        summaries_PHKW = _advance(fixed, chunks, _zero_and_identity(rows * pieces, x))[0]
    prepared = Prepared(*documents, chunks, summaries_PHKW)
    if callable(state):
        z, m = jnp.split(_summary(rows, x, prepared)[:, :, :key_size], [values], axis=-1)
        state = state(m[..., :key_size], z[..., :value_size])
    o_NCHV, final = _outputs(scale, x, prepared, padded(state, rows, heads, keys, values).astype(jnp.float32))
    o_BTHV = o_NCHV.reshape(rows, -1, heads, values)[:, :length, :, :value_size]
    return o_BTHV, final[..., :key_size, :value_size]
