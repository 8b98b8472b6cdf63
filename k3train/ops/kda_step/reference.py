"""`kda_step` from the plain definitions of its parts."""

import functools

import jax.numpy as jnp
from jax import Array

from k3train.ops.convolution.api import convolved_qkv
from k3train.ops.gated_norm.reference import plain_gated_norm
from k3train.ops.kda.api import Operands
from k3train.ops.kda.reference import recurrent_kda
from k3train.ops.kda_step.api import State, Token


def plain_step(
    token: Token, state: State, taps_WHK: Array, gain_K: Array, eps: float, impl: str = "reference"
) -> tuple[Array, State]:
    qkv_B1HK, decay, beta_B1H, gate_B1HK, real_B1 = token
    ids_BS, real_B111 = jnp.ones((len(real_B1), len(taps_WHK)), jnp.int32), real_B1[..., None, None]
    q, k, v = convolved_qkv(qkv_B1HK, state.tail_BWHK, taps_WHK, ids_BS, impl=impl)
    gates = decay.log_decay() * real_B111, beta_B1H * real_B1[..., None]
    o_B1HK, s_BHKV = recurrent_kda(Operands(q, k, v, *gates, jnp.zeros_like(real_B1)), state.s_BHKV)
    tail_BWHK = jnp.where(real_B111, jnp.concatenate([state.tail_BWHK, qkv_B1HK], 1)[:, 1:], state.tail_BWHK)
    return plain_gated_norm(o_B1HK, gate_B1HK, gain_K, eps), State(s_BHKV, tail_BWHK)


xla_step = functools.partial(plain_step, impl="xla")
"""The plain convolution gathers its windows, which takes a CPU longer than the recurrence."""
