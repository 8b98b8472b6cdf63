"""Kimi Delta Attention: a delta rule whose state decays by key channel."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from k3train.ops.backends import backend

BACKENDS = {
    "reference": "k3train.ops.kda.reference:recurrent_kda",
    "xla": "k3train.ops.kda.xla:chunked_kda",
    "triton": "k3train.ops.kda.triton:triton_kda",
    "pallas": "k3train.ops.kda.pallas:pallas_kda",
}
STEP_BACKENDS = {
    **dict.fromkeys(("reference", "xla"), BACKENDS["reference"]),
    "triton": "k3train.ops.kda.triton:triton_kda_step",
}
# `[B, H, K, V]`, or a function that finds it from the `(M, Z)` for which the final state is `M S + Z`.
State = Array | Callable[[Array, Array], Array]


class Operands(NamedTuple):
    """The log-decay `g` is from -5 to 0. The state restarts before each token where `starts` is set."""

    q_BTHK: Array
    k_BTHK: Array
    v_BTHV: Array
    g_BTHK: Array
    beta_BTH: Array
    starts_BT: Array


def kda(operands: Operands, state: State, *, impl: str) -> tuple[Array, Array]:
    """The output `[B, T, H, V]`, in the type of `v`, and the float32 final state.

    S_t = (I - β_t k_t k_tᵀ) Diag(exp g_t) S_{t-1} + β_t k_t v_tᵀ,    o_t = S_tᵀ q_t / √K
    """
    return backend(BACKENDS, impl)(operands, state)


def kda_step(operands: Operands, state: Array, *, impl: str) -> tuple[Array, Array]:
    """`kda` a token at a time, for decoding. Triton's kernel takes only one, and has no gradient."""
    return backend(STEP_BACKENDS, impl)(operands, state)
