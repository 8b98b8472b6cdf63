"""The plain recurrence that defines Kimi Delta Attention."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.kda.api import Operands, State
from k3train.ops.matmul import einsum


def recurrent_kda(operands: Operands, state: State) -> tuple[Array, Array]:
    """`kda`, one token at a time, in float32."""
    (rows, _, heads, key_size), v_BTHV = operands.q_BTHK.shape, operands.v_BTHV
    if callable(state):  # Zero values take the state `I` to `M`, and the real ones take 0 to `Z`.
        identity = jnp.broadcast_to(jnp.eye(key_size), (rows, heads, key_size, key_size))
        _, m = recurrent_kda(operands._replace(v_BTHV=jnp.zeros_like(operands.k_BTHK)), identity)
        state = state(m, recurrent_kda(operands, jnp.zeros((rows, heads, key_size, v_BTHV.shape[-1])))[1])

    def step(state_BHKV: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta, start = token
        state_BHKV = jnp.where(start[:, None, None, None], 0, state_BHKV) * jnp.exp(g)[..., None]
        error = beta[..., None] * (v - einsum("bhk,bhkv->bhv", k, state_BHKV))
        state_BHKV += k[..., None] * error[..., None, :]
        return state_BHKV, einsum("bhk,bhkv->bhv", q, state_BHKV)

    final, o_TBHV = jax.lax.scan(step, state, tuple(jnp.moveaxis(x, 1, 0) for x in operands.arrays()))
    return (jnp.moveaxis(o_TBHV, 0, 1) * key_size**-0.5).astype(v_BTHV.dtype), final
