"""The experts' matmuls as XLA's ragged matmul, which is a native kernel on TPU and dense elsewhere."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.grouped_matmul.tiles import Tiles

# Without this, XLA gives a v6e a masked convolution, whose weight gradient overflows VMEM at K3's shapes.
COMPILER_OPTIONS = {"xla_tpu_enable_ragged_dot_kernel": "true"}

_BY_ROWS = jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def _rows_of_each(tiles: Tiles, experts: int) -> Array:
    count, size = tiles.row_of_slot_NT.shape
    owns_EN = (tiles.expert_N == jnp.arange(experts)[:, None]) & (jnp.arange(count) < tiles.used)
    return owns_EN.sum(1, dtype=jnp.int32) * size


def _ragged(
    x_NTI: Array, other: Array, rows_E: Array, numbers: jax.lax.RaggedDotDimensionNumbers, result: DTypeLike
) -> Array:
    precision = jax.lax.Precision.HIGHEST if x_NTI.dtype == jnp.float32 else None
    x_SI = x_NTI.reshape(-1, x_NTI.shape[-1])
    return jax.lax.ragged_dot_general(x_SI, other.astype(x_SI.dtype), rows_E, numbers, precision, result)


@jax.custom_vjp
def ragged_matmul(x_NTI: Array, w_EIO: Array, tiles: Tiles) -> Array:
    """`grouped_matmul`, for tiles that are sorted by expert."""
    rows_E = _rows_of_each(tiles, len(w_EIO))
    # Where the matmul is dense, what an unused slot holds would be multiplied by zero.
    w_EIO = jax.lax.platform_dependent(
        w_EIO, tpu=lambda w: w, default=lambda w: jnp.where(rows_E[:, None, None] > 0, w, 0)
    )
    y_SO = _ragged(x_NTI, w_EIO, rows_E, _BY_ROWS, x_NTI.dtype)
    # The kernel need not write the rows that belong to no expert.
    used_N11 = jnp.arange(len(x_NTI))[:, None, None] < tiles.used
    return jnp.where(used_N11, y_SO.reshape(*x_NTI.shape[:2], -1), 0)


def _backward(saved: tuple[Array, Array, Tiles], dy_NTO: Array) -> tuple[Array, Array, None]:
    x_NTI, w_EIO, tiles = saved
    rows_E = _rows_of_each(tiles, len(w_EIO))
    dw_EIO = _ragged(x_NTI, dy_NTO.reshape(-1, dy_NTO.shape[-1]), rows_E, _OVER_ROWS, jnp.float32)
    dw_EIO = jnp.where(rows_E[:, None, None] > 0, dw_EIO, 0)
    return ragged_matmul(dy_NTO, w_EIO.mT, tiles), dw_EIO.astype(w_EIO.dtype), None


ragged_matmul.defvjp(lambda *args: (ragged_matmul(*args), args), _backward)
