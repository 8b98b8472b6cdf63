"""The experts' matmul, on rows that are sorted by expert into tiles."""

from jax import Array

from k3train.ops.backends import backend
from k3train.ops.grouped_matmul.tiles import Tiles

BACKENDS = {
    "reference": "k3train.ops.grouped_matmul.reference:gathered_matmul",
    "xla": "k3train.ops.grouped_matmul.xla:looped_matmul",
    "triton": "k3train.ops.grouped_matmul.triton:triton_grouped_matmul",
    "pallas": "k3train.ops.grouped_matmul.pallas:ragged_matmul",
}


def grouped_matmul(x_NTI: Array, w_EIO: Array, tiles: Tiles, *, impl: str) -> Array:
    """Each tile times its expert's matrix, in the type of `x`. An empty tile gives zeros, whatever it holds.

    y_n = x_n w_{expert(n)}
    """
    return backend(BACKENDS, impl)(x_NTI, w_EIO, tiles)
