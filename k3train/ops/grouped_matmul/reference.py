"""The grouped matmul by its definition."""

import jax.numpy as jnp
from jax import Array

from k3train.ops.grouped_matmul.tiles import Tiles
from k3train.ops.matmul import einsum


def gathered_matmul(x_NTI: Array, w_EIO: Array, tiles: Tiles) -> Array:
    """`grouped_matmul` in float32, with a copy of its expert's matrix for each tile."""
    used_N11 = jnp.arange(len(x_NTI))[:, None, None] < tiles.used
    y_NTO = einsum("nti,nio->nto", jnp.where(used_N11, x_NTI, 0), w_EIO[tiles.expert_N])
    return jnp.where(used_N11, y_NTO, 0).astype(x_NTI.dtype)
