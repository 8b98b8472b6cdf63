"""`convolved_qkv` by its definition, with JAX's own gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.ops.elementwise import l2_norm


def plain_qkv(x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, ids_BS: Array) -> tuple[Array, ...]:
    places_TW = np.arange(x_BTHK.shape[1])[:, None] + np.arange(len(taps_WHK))
    windows_BTWHK = jnp.concatenate([halo_BWHK, x_BTHK], axis=1).astype(jnp.float32)[:, places_TW]
    same_BTW = ids_BS[:, places_TW] == ids_BS[:, places_TW[:, -1:]]
    q, k, v = jnp.split(jax.nn.silu((windows_BTWHK * same_BTW[..., None, None] * taps_WHK).sum(2)), 3, 2)
    return tuple(x.astype(x_BTHK.dtype) for x in (l2_norm(q), l2_norm(k), v))
