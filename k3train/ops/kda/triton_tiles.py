"""What the KDA kernels share: where a tile lies in memory, the gate, and matmuls of each precision.

A kernel sees the batch as one list of chunks of C tokens. The op's own arrays are `[chunks, C, H, width]`,
which is how `[B, T, H, width]` already lies. What the kernels hand each other is `[chunks, H, rows, width]`.
"""

import triton
import triton.language as tl


@triton.jit
def in_tokens(
    array: tl.tensor,
    chunk: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return array + (chunk.to(tl.int64) * (C * H) + head) * WIDTH + (token * (H * WIDTH) + column)


@triton.jit
def in_tiles(
    array: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return array + tile.to(tl.int64) * (ROWS * WIDTH) + (row * WIDTH + column)


@triton.jit
def opening(z: tl.tensor) -> tl.tensor:
    """The sigmoid, which does not overflow on the way."""
    return tl.sigmoid(tl.where(z < -80, -80.0, z))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a b` in float32. By default, Triton would round float32 operands to TF32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest value that `dtype` holds, as float32. A cast there and back takes slow instructions."""
    if dtype == tl.float32:
        return x
    else:
        return ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def split(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x` rounded to `dtype`, and what the rounding lost. In bfloat16 the two hold 16 bits of it."""
    high = rounded(x, dtype)
    return high.to(dtype), (x - high).to(dtype)


@triton.jit
def dot_split(a: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """`a (high + low)`. In float32, `low` is zero and is not read."""
    if a.dtype == tl.float32:
        return dot(a, high)
    else:
        return dot(a, high, dot(a, low))


@triton.jit
def dot_precise(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The product of two float32 matrices, from three products in bfloat16 if that is `dtype`."""
    if dtype == tl.float32:
        return dot(a, b)
    else:
        a_high, a_low = split(a, dtype)
        b_high, b_low = split(b, dtype)
        return dot(a_low, b_high, dot_split(a_high, b_high, b_low))
