"""The grouped matmul as a loop over the tiles that are in use."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.blocks import block_loop
from k3train.ops.buffers import zeros_with
from k3train.ops.grouped_matmul.tiles import Tiles
from k3train.ops.matmul import einsum


@jax.custom_vjp
def looped_matmul(x_NTI: Array, w_EIO: Array, tiles: Tiles) -> Array:
    """`grouped_matmul`, in which empty tiles cost nothing."""
    dtype, w_EIO = x_NTI.dtype, w_EIO.astype(x_NTI.dtype)
    x_NTI, zeros = zeros_with(x_NTI, (*x_NTI.shape[:2], w_EIO.shape[2]), dtype)

    def multiply(n: Array, y_NTO: Array) -> Array:
        y_TO = einsum("ti,io->to", x_NTI[n], w_EIO[tiles.expert_N[n]], dtype)
        return jax.lax.dynamic_update_index_in_dim(y_NTO, y_TO.astype(dtype), n, 0)

    return block_loop(0, tiles.used, multiply, zeros, tiles.counted * len(x_NTI))


def _backward(saved: tuple[Array, Array, Tiles], dy_NTO: Array) -> tuple[Array, Array, None]:
    x_NTI, w_EIO, tiles = saved
    dtype, narrow_EIO = x_NTI.dtype, w_EIO.astype(x_NTI.dtype)
    dy_NTO, dx_NTI = zeros_with(dy_NTO, x_NTI.shape, dtype)
    dy_NTO, dw_EIO = zeros_with(dy_NTO, w_EIO.shape, jnp.float32)

    def accumulate(n: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        expert, put = tiles.expert_N[n], jax.lax.dynamic_update_index_in_dim
        dx_TI = einsum("to,io->ti", dy_NTO[n], narrow_EIO[expert], dtype)
        dw_IO = sums[1][expert] + einsum("ti,to->io", x_NTI[n], dy_NTO[n], dtype)
        return put(sums[0], dx_TI.astype(dtype), n, 0), put(sums[1], dw_IO, expert, 0)

    dx_NTI, dw_EIO = block_loop(0, tiles.used, accumulate, (dx_NTI, dw_EIO), tiles.counted * len(x_NTI))
    return dx_NTI, dw_EIO.astype(w_EIO.dtype), None


looped_matmul.defvjp(lambda *args: (looped_matmul(*args), args), _backward)
