"""KDA's kernels that work on every chunk at once: all that needs no state, and the inputs' gradients.

With `G` the sum of `g` from the chunk's start, a chunk that is given the state `S` does this:

    written = X (beta * (v - (k e^G) S))        X = (I + beta * A(k))^-1
    o = (q e^G) S + A(q) written                A(x)[r, s] = sum(x[r] k[s] e^(G[r] - G[s]))
    S <- e^G[-1] S + (k e^(G[-1] - G))^T written

`A` is a matmul once each exponent is cut in two at a pivot. The chunk is halved down to tiles of 16 tokens,
and a pair's pivot is the middle of the smallest span that holds both. Across halves both factors are at most
1; within a tile they stay within e**40. `first` and `spans` are from `triton._documents`.

With a `FLOOR`, what is given as `g` is a `Gate`'s `f`, and `gate` has each head's rate and then its bias.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

import k3train.ops.kda.chunk
from k3train.ops.kda.triton_tiles import (
    dot,
    dot_precise,
    dot_split,
    in_tiles,
    in_tokens,
    opening,
    rounded,
    split,
)

TILE = tl.constexpr(k3train.ops.kda.chunk.TILE)
SPANS = tl.constexpr(5)  # Matrices for each chunk: two edges and three levels.
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _gate(f: tensor, gate_in: tensor, head: tensor, channel: tensor, K: constexpr) -> tuple[tensor, tensor]:
    """The rate, and `f` with its bias."""
    rate = tl.load(in_tiles(gate_in, head, 0, channel, 2, K))
    return rate, f.to(tl.float32) + tl.load(in_tiles(gate_in, head, 1, channel, 2, K))


@triton.jit
def _log_decay(
    g: tensor, gate_in: tensor, head: tensor, channel: tensor, K: constexpr, FLOOR: constexpr
) -> tensor:
    if FLOOR != 0:
        rate, f = _gate(g, gate_in, head, channel, K)
        return FLOOR * opening(rate * f)
    else:
        return g


@triton.jit
def _spans(spans_in: tl.tensor, chunk: tl.tensor, which: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The matrix that takes `g` to `G` less its value at one kind of pivot."""
    token = tl.arange(0, C)
    return tl.load(in_tiles(spans_in, chunk * SPANS + which, token[:, None], token[None, :], C, C))


@triton.jit
def _edge_factors(
    spans_in: tl.tensor, first_in: tl.tensor, chunk: tl.tensor, high: tl.tensor, low: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The decay from the chunk's start to each token, and from each token to its end; 0 across documents."""
    C: tl.constexpr = high.shape[0]
    first = tl.load(first_in + chunk * C + tl.arange(0, C)[:, None])
    from_start = tl.exp2(dot_split(_spans(spans_in, chunk, 0, C), high, low))
    to_end = tl.exp2(-dot_split(_spans(spans_in, chunk, 1, C), high, low))
    reaches_end = first == tl.load(first_in + chunk * C + C - 1)
    return tl.where(first < 0, from_start, 0.0), tl.where(reaches_end, to_end, 0.0)


@triton.jit
def _pair_factors(
    spans_in: tl.tensor, chunk: tl.tensor, level: tl.tensor, high: tl.tensor, low: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's factor as a row of `A` and as a column. `high + low` is `g`, for powers of 2."""
    exponent = dot_split(_spans(spans_in, chunk, 2 + level, high.shape[0]), high, low)
    # Across halves a token plays one part. Its factor for the other meets zeros, so it must be finite.
    cap = tl.where(level == 0, 127.0, 32.0)
    return tl.exp2(tl.minimum(exponent, cap)), tl.exp2(tl.minimum(-exponent, cap))


@triton.jit
def _pairs(level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The pairs of tokens whose smallest span has `TILE << level` tokens."""
    tile = tl.arange(0, C) // TILE
    return ((tile[:, None] ^ tile[None, :]) * 2 + 1) >> level == 1


@triton.jit
def _inverse(a: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`chunk.block_inverse`, with the diagonal tiles inverted as a batch of small matrices."""
    C: tl.constexpr = a.shape[0]
    tile, inner, token = tl.arange(0, C // TILE), tl.arange(0, TILE), tl.arange(0, C)
    diagonal = tile[:, None, None, None] == tile[None, None, :, None]
    tiles = tl.sum(tl.where(diagonal, tl.reshape(a, (C // TILE, TILE, C // TILE, TILE)), 0.0), 2)
    apart = inner[None, :, None] ^ inner[None, None, :]
    x = tl.where(apart == 0, 1.0, tl.where(apart == 1, -tiles, 0.0))
    for level in tl.static_range(1, 4):
        x -= dot_precise(dot_precise(x, tl.where(apart >> level == 1, tiles, 0.0), dtype), x, dtype)
    x = tl.reshape(tl.where(diagonal, x[:, :, None, :], 0.0), (C, C))
    for level in tl.static_range(4, 6):
        if 1 << level < C:
            corners = tl.where((token[:, None] ^ token[None, :]) >> level == 1, a, 0.0)
            x -= dot_precise(dot_precise(x, corners, dtype), x, dtype)
    return x


@triton.jit
def kda_prepare(
    q_in: tensor, k_in: tensor, g_in: tensor, gate_in: tensor, beta_in: tensor,
    first_in: tensor, spans_in: tensor,
    queries_out: tensor, readers_out: tensor, writers_out: tensor, decay_out: tensor, scores_out: tensor,
    inverse_out: tensor,
    SCALE: constexpr, FLOOR: constexpr, LEVELS: constexpr, C: constexpr, H: constexpr, K: constexpr,
    BLOCK_K: constexpr,
) -> None:  # fmt: skip
    """One head of one chunk: its `triton.Chunks`."""
    dtype: tl.constexpr = scores_out.dtype.element_ty
    tile = tl.program_id(0)
    chunk, head = tile // H, tile % H
    row, column = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    unbroken = tl.load(first_in + chunk * C + C - 1) < 0

    a_q, a_k = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for block in range(K // BLOCK_K):
        channels = block * BLOCK_K + tl.arange(0, BLOCK_K)
        channel = channels[None, :]
        q = tl.load(in_tokens(q_in, chunk, head, row, channel, C, H, K)).to(tl.float32) * SCALE
        k = tl.load(in_tokens(k_in, chunk, head, row, channel, C, H, K)).to(tl.float32)
        g = tl.load(in_tokens(g_in, chunk, head, row, channel, C, H, K))
        g = _log_decay(g, gate_in, head, channel, K, FLOOR)
        high, low = split(g * LOG2_E, dtype)
        from_start, to_end = _edge_factors(spans_in, first_in, chunk, high, low)
        tl.store(in_tiles(queries_out, tile, row, channel, C, K), (q * from_start).to(dtype))
        tl.store(in_tiles(readers_out, tile, row, channel, C, K), (k * from_start).to(dtype))
        tl.store(in_tiles(writers_out, tile, row, channel, C, K), (k * to_end).to(dtype))
        tl.store(in_tiles(decay_out, tile, 0, channels, 1, K), tl.where(unbroken, tl.exp(tl.sum(g, 0)), 0.0))
        for level in range(LEVELS):
            as_row, as_column = _pair_factors(spans_in, chunk, level, high, low)
            keys, pairs = tl.trans((k * as_column).to(dtype)), _pairs(level, C)
            a_q = tl.where(pairs, dot((q * as_row).to(dtype), keys, a_q), a_q)
            a_k = tl.where(pairs, dot((k * as_row).to(dtype), keys, a_k), a_k)

    first = tl.load(first_in + chunk * C + row)
    a_q = tl.where((column >= first) & (column <= row), a_q, 0.0)
    tl.store(in_tiles(scores_out, tile, row, column, C, C), a_q.to(dtype))
    beta = tl.load(in_tiles(beta_in, tile, row, 0, C, 1))
    x_high, x_low = split(
        _inverse(tl.where((column >= first) & (column < row), beta * a_k, 0.0), dtype), dtype
    )
    tl.store(in_tiles(inverse_out, tile, row, column, 2 * C, C), x_high)
    tl.store(in_tiles(inverse_out, tile, C + row, column, 2 * C, C), x_low)


@triton.jit
def kda_value_gradients(
    v_in: tensor, beta_in: tensor, first_in: tensor, written_in: tensor, d_errors_in: tensor, do_in: tensor,
    dv_out: tensor, d_beta_out: tensor, da_out: tensor,
    OUTPUTS: constexpr, C: constexpr, H: constexpr, V: constexpr, W: constexpr, BLOCK_W: constexpr,
) -> None:  # fmt: skip
    """One head of one chunk: the gradients of v, `A(q)` and `beta * A(k)`, and v's share of beta's.

    `d_errors` is the gradient of what `X` multiplies. Without `OUTPUTS`, `do` is zero and is not read.
    """
    dtype: tl.constexpr = v_in.dtype.element_ty
    tile = tl.program_id(0)
    chunk, head = tile // H, tile % H
    row, column = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    beta = tl.load(in_tiles(beta_in, tile, row, 0, C, 1))

    da_q, da_k, d_beta = (
        tl.zeros((C, C), tl.float32),
        tl.zeros((C, C), tl.float32),
        tl.zeros((C,), tl.float32),
    )
    for block in range(W // BLOCK_W):
        value = block * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
        written = tl.trans(tl.load(in_tiles(written_in, tile, row, value, C, W)))
        d_error = tl.load(in_tokens(d_errors_in, chunk, head, row, value, C, H, W))
        v = tl.load(in_tokens(v_in, chunk, head, row, value, C, H, V), value < V, 0.0)
        if OUTPUTS:
            da_q = dot(tl.load(in_tokens(do_in, chunk, head, row, value, C, H, W)), written, da_q)
        da_k = dot(d_error, written, da_k)
        d_beta += tl.sum(d_error.to(tl.float32) * v.to(tl.float32), 1)
        tl.store(
            in_tokens(dv_out, chunk, head, row, value, C, H, V), beta * d_error.to(tl.float32), value < V
        )

    tl.store(in_tiles(d_beta_out, tile, tl.arange(0, C), 0, C, 1), d_beta)
    related = column >= tl.load(first_in + chunk * C + row)
    da_q, da_k = (
        tl.where(related & (column <= row), da_q, 0.0),
        tl.where(related & (column < row), -da_k, 0.0),
    )
    tl.store(in_tiles(da_out, tile, row, column, 2 * C, C), da_q.to(dtype))
    tl.store(in_tiles(da_out, tile, C + row, column, 2 * C, C), da_k.to(dtype))


@triton.jit
def kda_key_gradients(
    q_in: tensor, k_in: tensor, g_in: tensor, gate_in: tensor, beta_in: tensor,
    first_in: tensor, spans_in: tensor,
    states_in: tensor, d_states_in: tensor, written_in: tensor, d_errors_in: tensor, do_in: tensor,
    da_in: tensor,
    dq_out: tensor, dk_out: tensor, dg_out: tensor, d_gate_out: tensor, d_beta_out: tensor,
    OUTPUTS: constexpr, SCALE: constexpr, LEVELS: constexpr, C: constexpr, H: constexpr, K: constexpr,
    W: constexpr, FLOOR: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr,
) -> None:  # fmt: skip
    """Some key channels of one head of one chunk: the gradients of q, k and g, and shares of the others'."""
    dtype: tl.constexpr = written_in.dtype.element_ty
    tile = tl.program_id(0) // (K // BLOCK_K)
    chunk, head = tile // H, tile % H
    row, column = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    channel = tl.program_id(0) % (K // BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    q = tl.load(in_tokens(q_in, chunk, head, row, channel, C, H, K))
    k = tl.load(in_tokens(k_in, chunk, head, row, channel, C, H, K))
    g = tl.load(in_tokens(g_in, chunk, head, row, channel, C, H, K))
    high, low = split(_log_decay(g, gate_in, head, channel, K, FLOOR) * LOG2_E, dtype)
    beta = tl.load(in_tiles(beta_in, tile, row, 0, C, 1))

    # A key is used twice: to read, as a row of `A`, and to write. `d_reader` is for `beta * k`.
    dq, d_reader = tl.zeros((C, BLOCK_K), tl.float32), tl.zeros((C, BLOCK_K), tl.float32)
    d_writer, d_decay = tl.zeros((C, BLOCK_K), tl.float32), tl.zeros((BLOCK_W, BLOCK_K), tl.float32)
    for block in range(W // BLOCK_W):
        values = block * BLOCK_W + tl.arange(0, BLOCK_W)
        value = values[None, :]
        state = tl.load(in_tiles(states_in, tile, values[:, None], channel, W, K))
        d_state = tl.load(in_tiles(d_states_in, tile, values[:, None], channel, W, K))
        if OUTPUTS:
            dq = dot(tl.load(in_tokens(do_in, chunk, head, row, value, C, H, W)), state, dq)
        d_reader = dot(tl.load(in_tokens(d_errors_in, chunk, head, row, value, C, H, W)), state, d_reader)
        d_writer = dot(tl.load(in_tiles(written_in, tile, row, value, C, W)), d_state, d_writer)
        d_decay += state.to(tl.float32) * d_state.to(tl.float32)

    q, k = q.to(tl.float32) * SCALE, k.to(tl.float32)
    from_start, to_end = _edge_factors(spans_in, first_in, chunk, high, low)
    dq, d_reader, d_writer = dq * from_start, -d_reader * from_start, d_writer * to_end
    d_total = q * dq + k * (beta * d_reader - d_writer)
    d_end = tl.sum(d_decay, 0)[None, :] * from_start + tl.sum(k * d_writer, 0)[None, :]
    d_total += tl.where(row == C - 1, d_end, 0.0)
    dk, d_beta = beta * d_reader + d_writer, tl.sum(k * d_reader, 1)

    for level in range(LEVELS):
        as_row, as_column = _pair_factors(spans_in, chunk, level, high, low)
        # A pair adds to one token's `d_total` what it takes from the other's. Only with both terms made
        # from the same rounded operands do they cancel in the sum that gives `dg`.
        keys = rounded(k * as_column, dtype)
        da_k = tl.load(in_tiles(da_in, tile, C + row, column, 2 * C, C), _pairs(level, C), 0.0)
        d_readers, readers = dot(da_k, keys.to(dtype)), rounded(k * as_row * beta, dtype)
        d_total += d_readers * readers
        d_readers *= as_row
        d_beta += tl.sum(k * d_readers, 1)
        dk += beta * d_readers
        d_keys = dot(tl.trans(da_k), readers.to(dtype))
        if OUTPUTS:
            queries = rounded(q * as_row, dtype)
            da_q = tl.load(in_tiles(da_in, tile, row, column, 2 * C, C), _pairs(level, C), 0.0)
            d_queries = dot(da_q, keys.to(dtype))
            dq += d_queries * as_row
            d_total += d_queries * queries
            d_keys = dot(tl.trans(da_q), queries.to(dtype), d_keys)
        dk += d_keys * as_column
        d_total -= d_keys * keys

    if OUTPUTS:
        tl.store(in_tokens(dq_out, chunk, head, row, channel, C, H, K), dq * SCALE)
    tl.store(in_tokens(dk_out, chunk, head, row, channel, C, H, K), dk)
    tl.store(in_tiles(d_beta_out, tl.program_id(0), tl.arange(0, C), 0, C, 1), d_beta)
    high, low = split(d_total, dtype)
    dg = dot_split(tl.trans(_spans(spans_in, chunk, 0, C)), high, low)
    if FLOOR != 0:  # `f` is read again, as there are no registers to keep it in.
        f = tl.load(in_tokens(g_in, chunk, head, row, channel, C, H, K), volatile=True)
        rate, f = _gate(f, gate_in, head, channel, K)
        share = opening(rate * f)
        dg = tl.where(rate * f < -80, 0.0, dg * (FLOOR * share * (1 - share)))
        tl.store(in_tiles(d_gate_out, tile, 0, channel, 2, K), tl.sum(dg * f, 0)[None, :])
        dg *= rate
        tl.store(in_tiles(d_gate_out, tile, 1, channel, 2, K), tl.sum(dg, 0)[None, :])
    tl.store(in_tokens(dg_out, chunk, head, row, channel, C, H, K), dg)
