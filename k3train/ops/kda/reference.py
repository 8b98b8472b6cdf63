"""The plain recurrence that defines Kimi Delta Attention."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.matmul import einsum


def recurrent_kda(
    q_BTHK: Array,
    k_BTHK: Array,
    v_BTHV: Array,
    g_BTHK: Array,
    beta_BTH: Array,
    starts_BT: Array,
    state: Array,
) -> tuple[Array, Array]:
    """The gated delta rule, one token at a time, in float32."""

    def step(state_BHKV: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta, start = token
        state_BHKV = jnp.where(start[:, None, None, None], 0, state_BHKV) * jnp.exp(g)[..., None]
        error = beta[..., None] * (v - einsum("bhk,bhkv->bhv", k, state_BHKV))
        state_BHKV += k[..., None] * error[..., None, :]
        return state_BHKV, einsum("bhk,bhkv->bhv", q, state_BHKV)

    tokens = tuple(jnp.moveaxis(x, 1, 0) for x in (q_BTHK, k_BTHK, v_BTHV, g_BTHK, beta_BTH, starts_BT))
    state, o_TBHV = jax.lax.scan(step, state, tokens)
    return (jnp.moveaxis(o_TBHV, 0, 1) * q_BTHK.shape[-1] ** -0.5).astype(v_BTHV.dtype), state
