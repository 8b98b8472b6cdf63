"""The experts' matmul in Triton, and both its gradients. Every program owns its block of the result."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton.language import constexpr, tensor

from k3train.ops.grouped_matmul.tiles import Tiles
from k3train.ops.triton_call import launch


@triton.jit
def own_block(
    TILE: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """This program's tile, its rows and columns there, and which of those exist."""
    # Programs that run together share a few rows and one expert's weights, which then stay in the L2 cache.
    across, down = (OUT + COLUMNS - 1) // COLUMNS, (TILE + ROWS - 1) // ROWS
    block = tl.program_id(0) // across
    rows = block % down * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_rows, real_columns = (rows < TILE) | (TILE % ROWS == 0), (columns < OUT) | (OUT % COLUMNS == 0)
    return (block // down).to(tl.int64), rows, columns, real_rows, real_columns


@triton.jit
def load_left(
    x: tensor, start: tensor, rows: tensor, real: tensor, IN: constexpr, DEPTH: constexpr
) -> tensor:
    inner = tl.arange(0, DEPTH)[None, :]
    return tl.load(x + start + (rows * IN + inner), real & ((start + inner < IN) | (IN % DEPTH == 0)), 0.0)


@triton.jit
def load_right(
    w: tensor, start: tensor, columns: tensor, real: tensor,
    IN: constexpr, OUT: constexpr, DEPTH: constexpr, TRANSPOSED: constexpr,
) -> tensor:  # fmt: skip
    inner = tl.arange(0, DEPTH)[:, None]
    places = w + start + (columns * IN + inner) if TRANSPOSED else w + start * OUT + (inner * OUT + columns)
    return tl.load(places, real & ((start + inner < IN) | (IN % DEPTH == 0)), 0.0)


@triton.jit
def add_product(
    total: tensor, x: tensor, w: tensor, experts: tensor, used: tensor,
    TILE: constexpr, IN: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    TRANSPOSED: constexpr,
) -> tensor:  # fmt: skip
    """This program's block of `x [N, TILE, IN]` times `w [E, IN, OUT]`, or `[E, OUT, IN]` if `TRANSPOSED`."""
    tile, rows, columns, real_rows, real_columns = own_block(TILE, OUT, ROWS, COLUMNS)
    x += tile * (TILE * IN)
    w += tl.load(experts + tile).to(tl.int64) * (IN * OUT)
    for start in range(0, tl.where(tile < tl.load(used), IN, 0), DEPTH):
        left = load_left(x, start, rows, real_rows, IN, DEPTH)
        right = load_right(w, start, columns, real_columns, IN, OUT, DEPTH, TRANSPOSED)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _product_kernel(
    x: tensor, w: tensor, experts: tensor, used: tensor, y: tensor,
    TILE: constexpr, IN: constexpr, OUT: constexpr, TRANSPOSED: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    tile, rows, columns, real_rows, real_columns = own_block(TILE, OUT, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = add_product(total, x, w, experts, used, TILE, IN, OUT, ROWS, COLUMNS, DEPTH, TRANSPOSED)
    tl.store(y + tile * (TILE * OUT) + (rows * OUT + columns), total, real_rows & real_columns)


@triton.jit
def _weight_gradient_kernel(
    x: tensor, dy: tensor, first_tiles: tensor, dw: tensor,
    TILE: constexpr, IN: constexpr, OUT: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """An expert's tiles are adjacent, so its tokens are one run, whatever the size of a tile."""
    across, expert = (OUT + COLUMNS - 1) // COLUMNS, tl.program_id(1)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_rows, real_columns = (rows < IN) | (IN % ROWS == 0), (columns < OUT) | (OUT % COLUMNS == 0)
    inner = tl.arange(0, DEPTH)
    first = tl.load(first_tiles + expert) * TILE
    count = tl.load(first_tiles + expert + 1) * TILE - first
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, count, DEPTH):
        token, real = (first + start).to(tl.int64), (start + inner < count) | (TILE % DEPTH == 0)
        left = tl.load(x + token * IN + (inner[None, :] * IN + rows), real_rows & real[None, :], 0.0)
        right = tl.load(
            dy + token * OUT + (inner[:, None] * OUT + columns), real[:, None] & real_columns, 0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    places = dw + expert.to(tl.int64) * (IN * OUT) + (rows * OUT + columns)
    tl.store(places, total.to(dw.dtype.element_ty), real_rows & real_columns)


# By tiling, the most rows and columns of a block, and the stages of its loads. With the later ones, several
# programs share a multiprocessor, and each fits in 99 KiB of shared memory.
_TILINGS = (128, 256, 4), (128, 128, 3), (64, 128, 3)


def blocks_of(dtype: Any, tiling: int, rows: int, columns: int, most_columns: int = 256) -> dict[str, Any]:
    """How to cut a `[rows, columns]` result. Float32 gets no tensor cores, and so small blocks."""
    most_rows, widest, stages = _TILINGS[tiling]
    most_rows, widest, depth = (64, 64, 16) if dtype == jnp.float32 else (most_rows, widest, 64)
    most_columns = min(most_columns, widest)
    rows = min(triton.next_power_of_2(max(rows, 16)), most_rows)
    # A wide block saves memory traffic, unless much of the last one is past the edge.
    if rows < most_rows or -columns % most_columns > columns // 8:
        most_columns = min(most_columns, 128)
    columns = min(triton.next_power_of_2(max(columns, 16)), most_columns)
    warps = 8 if rows == 128 and columns >= 64 else 4
    return {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "num_warps": warps, "num_stages": stages}


def over_tiles(
    kernel: Any,
    inputs: tuple,
    tiles: Tiles,
    out: tuple,
    matmuls: int,
    most_columns: int = 256,
    **constants: Any,
) -> Any:
    """A program for each block of the first result. It does `matmuls`, as deep as the first input."""
    (count, tile, width), columns = inputs[0].shape, out[0].shape[2]
    blocks = blocks_of(inputs[0].dtype, tiles.tiling, tile, columns, most_columns)
    return launch(
        kernel,
        *(*inputs, tiles.expert_N, tiles.used),
        out_shape=out,
        grid=count * triton.cdiv(tile, blocks["ROWS"]) * triton.cdiv(columns, blocks["COLUMNS"]),
        flops=("grouped", 2 * matmuls * tiles.counted * inputs[0].size * columns),
        TILE=tile,
        IN=width,
        OUT=columns,
        **blocks,
        **constants,
    )


def product(x_NTI: Array, w: Array, tiles: Tiles, transposed: bool) -> Array:
    out = jax.ShapeDtypeStruct((*x_NTI.shape[:2], w.shape[1 if transposed else 2]), x_NTI.dtype)
    # Hopper's tensor cores read weights straight from shared memory, so the kernel cannot round them.
    inputs = x_NTI, w.astype(x_NTI.dtype)
    return over_tiles(_product_kernel, inputs, tiles, (out,), 1, TRANSPOSED=transposed)[0]


def weight_gradient(x_NTI: Array, dy_NTO: Array, w_EIO: Array, tiles: Tiles) -> Array:
    experts, width, out = w_EIO.shape
    earlier = (tiles.expert_N < jnp.arange(experts + 1)[:, None]).sum(-1, dtype=jnp.int32)
    blocks = blocks_of(x_NTI.dtype, tiles.tiling, width, out)
    return launch(
        _weight_gradient_kernel,
        *(x_NTI, dy_NTO, jnp.minimum(earlier, tiles.used)),
        out_shape=w_EIO,
        grid=(triton.cdiv(width, blocks["ROWS"]) * triton.cdiv(out, blocks["COLUMNS"]), experts),
        flops=("grouped", 2 * tiles.counted * x_NTI.size * out),
        TILE=x_NTI.shape[1],
        IN=width,
        OUT=out,
        **blocks,
    )


@jax.custom_vjp
def _multiply(x_NTI: Array, w_EIO: Array, tiles: Tiles) -> Array:
    return product(x_NTI, w_EIO, tiles, transposed=False)


def _backward(saved: tuple[Array, Array, Tiles], dy_NTO: Array) -> tuple[Array, Array, None]:
    x_NTI, w_EIO, tiles = saved
    return product(dy_NTO, w_EIO, tiles, transposed=True), weight_gradient(x_NTI, dy_NTO, w_EIO, tiles), None


_multiply.defvjp(lambda *args: (_multiply(*args), args), _backward)


def triton_grouped_matmul(x_NTI: Array, w_EIO: Array, tiles: Tiles, tiling: int = 0) -> Array:
    """`grouped_matmul` for NVIDIA GPUs."""
    return _multiply(x_NTI, w_EIO, dataclasses.replace(tiles, tiling=tiling))
