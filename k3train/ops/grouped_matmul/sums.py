"""Takes the experts' results from their tiles back to tokens, most of whose pairs are on other devices."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.backends import backend
from k3train.ops.buffers import zeros_with
from k3train.ops.grouped_matmul.tiles import Tiles, take_rows

BACKENDS = {
    "reference": f"{__name__}:gathered_sums",
    "xla": f"{__name__}:scattered_sums",
    "triton": "k3train.ops.grouped_matmul.triton_sums:triton_sums",
}


def sum_by_token(y_NTL: Array, tiles: Tiles, *, impl: str) -> Array:
    """`[S, L]`: for each token, the sum of those of its slots that are in `y`. It has no gradient."""
    return backend(BACKENDS, impl)(y_NTL, tiles)


def gathered_sums(y_NTL: Array, tiles: Tiles) -> Array:
    return take_rows(jax.lax.collapse(y_NTL, 0, 2), tiles.slot_SK).sum(1, jnp.float32).astype(y_NTL.dtype)


def scattered_sums(y_NTL: Array, tiles: Tiles) -> Array:
    y_NTL, zeros = zeros_with(y_NTL, (len(tiles.slot_SK), y_NTL.shape[-1]), y_NTL.dtype)
    return zeros.at[tiles.token_of_slot_NT].add(y_NTL, mode="drop")
