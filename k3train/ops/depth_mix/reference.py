"""`depth_mix` by its definition, with JAX's own gradient."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.elementwise import rms_norm


def plain_mix(
    bank_NBTD: Array, partial_BTD: Array, query_D: Array, filled_M: Array, eps: float
) -> tuple[Array, Array]:
    slots_MBTD = jnp.concatenate([bank_NBTD, partial_BTD[None]]).astype(jnp.float32)
    weights_MBT = jax.nn.softmax(rms_norm(slots_MBTD, query_D, eps).sum(-1), 0, filled_M[:, None, None])
    return (weights_MBT[..., None] * slots_MBTD).sum(0).astype(partial_BTD.dtype), weights_MBT
