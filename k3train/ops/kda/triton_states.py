"""KDA's serial kernels: the state carried through the chunks, and its gradient carried back.

A program owns some value columns of one head of one piece of a row. It holds the state transposed, so that
what it computes is always a matmul's left operand, which stays in registers, and what it loads is the right.
The state has `W` columns. Any beyond the values' `V` see zeros, which is how the summary's `M` is found.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from k3train.ops.kda.triton_tiles import dot, dot_split, in_tiles, in_tokens


@triton.jit
def kda_advance(
    queries_in: tensor, readers_in: tensor, writers_in: tensor, decay_in: tensor, scores_in: tensor,
    inverse_in: tensor, beta_in: tensor, v_in: tensor, initial_in: tensor,
    final_out: tensor, o_out: tensor, states_out: tensor, written_out: tensor,
    OUTPUTS: constexpr, RECORD: constexpr, N: constexpr, C: constexpr, H: constexpr, K: constexpr,
    V: constexpr, W: constexpr, BLOCK_W: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """The state after a piece's `N` chunks. `RECORD` keeps what each chunk was given, and what it wrote."""
    dtype: tl.constexpr = v_in.dtype.element_ty
    lane = tl.program_id(0) // (W // BLOCK_W)
    piece, head = lane // H, lane % H
    row, column, channel = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], tl.arange(0, K)[None, :]
    value = tl.program_id(0) % (W // BLOCK_W) * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]

    state = tl.load(in_tiles(initial_in, lane, channel, value, K, W))
    for step in tl.range(N, num_stages=STAGES):
        chunk = piece * N + step
        tile = chunk * H + head
        rounded = state.to(dtype)
        read = dot(rounded, tl.trans(tl.load(in_tiles(readers_in, tile, row, channel, C, K))))
        v = tl.load(in_tokens(v_in, chunk, head, column, value, C, H, V), value < V, 0.0)
        error = (v.to(tl.float32) - read) * tl.load(in_tiles(beta_in, tile, 0, column, 1, C))
        # With similar keys the rows of the inverse nearly cancel, so one bfloat16 cannot hold it.
        high = tl.load(in_tiles(inverse_in, tile, row, column, 2 * C, C))
        low = tl.load(in_tiles(inverse_in, tile, C + row, column, 2 * C, C))
        written = dot_split(error.to(dtype), tl.trans(high), tl.trans(low)).to(dtype)
        state *= tl.load(in_tiles(decay_in, tile, 0, channel, 1, K))
        state = dot(written, tl.load(in_tiles(writers_in, tile, row, channel, C, K)), state)
        if OUTPUTS:
            o = dot(rounded, tl.trans(tl.load(in_tiles(queries_in, tile, row, channel, C, K))))
            o = dot(written, tl.trans(tl.load(in_tiles(scores_in, tile, row, column, C, C))), o)
            tl.store(in_tokens(o_out, chunk, head, column, value, C, H, W), o.to(dtype))
        if RECORD:
            tl.store(in_tiles(states_out, tile, value, channel, W, K), rounded)
            tl.store(in_tiles(written_out, tile, column, value, C, W), written)
    tl.store(in_tiles(final_out, lane, channel, value, K, W), state)


@triton.jit
def kda_retreat(
    queries_in: tensor, readers_in: tensor, writers_in: tensor, decay_in: tensor, scores_in: tensor,
    inverse_in: tensor, beta_in: tensor, do_in: tensor, d_final_in: tensor,
    d_initial_out: tensor, d_states_out: tensor, d_errors_out: tensor,
    OUTPUTS: constexpr, RECORD: constexpr, N: constexpr, C: constexpr, H: constexpr, K: constexpr,
    W: constexpr, BLOCK_W: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """The transpose of `kda_advance`. `RECORD` keeps the gradients of each chunk's end state and errors."""
    dtype: tl.constexpr = readers_in.dtype.element_ty
    lane = tl.program_id(0) // (W // BLOCK_W)
    piece, head = lane // H, lane % H
    row, column, channel = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], tl.arange(0, K)[None, :]
    value = tl.program_id(0) % (W // BLOCK_W) * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]

    d_state = tl.load(in_tiles(d_final_in, lane, channel, value, K, W))
    for step in tl.range(N, num_stages=STAGES):
        chunk = piece * N + (N - 1 - step)
        tile = chunk * H + head
        rounded = d_state.to(dtype)
        if RECORD:
            tl.store(in_tiles(d_states_out, tile, value, channel, W, K), rounded)
        d_written = dot(rounded, tl.trans(tl.load(in_tiles(writers_in, tile, row, channel, C, K))))
        d_state *= tl.load(in_tiles(decay_in, tile, 0, channel, 1, K))
        if OUTPUTS:
            do = tl.trans(tl.load(in_tokens(do_in, chunk, head, row, tl.trans(value), C, H, W)))
            d_written = dot(do, tl.load(in_tiles(scores_in, tile, row, column, C, C)), d_written)
            d_state = dot(do, tl.load(in_tiles(queries_in, tile, row, channel, C, K)), d_state)
        high = tl.load(in_tiles(inverse_in, tile, row, column, 2 * C, C))
        low = tl.load(in_tiles(inverse_in, tile, C + row, column, 2 * C, C))
        d_error = dot_split(d_written.to(dtype), high, low)
        if RECORD:
            tl.store(in_tokens(d_errors_out, chunk, head, column, value, C, H, W), d_error.to(dtype))
        d_read = (-d_error * tl.load(in_tiles(beta_in, tile, 0, column, 1, C))).to(dtype)
        d_state = dot(d_read, tl.load(in_tiles(readers_in, tile, row, channel, C, K)), d_state)
    tl.store(in_tiles(d_initial_out, lane, channel, value, K, W), d_state)
