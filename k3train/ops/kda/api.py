"""Kimi Delta Attention: a delta rule whose state decays by key channel."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from k3train.ops.backends import backend
from k3train.ops.kda.gate import Gate

BACKENDS = {
    "reference": "k3train.ops.kda.reference:recurrent_kda",
    "xla": "k3train.ops.kda.xla:chunked_kda",
    "triton": "k3train.ops.kda.triton:triton_kda",
    "pallas": "k3train.ops.kda.pallas:pallas_kda",
}
# `[B, H, K, V]`, or a function that finds it from the `(M, Z)` for which the final state is `M S + Z`.
State = Array | Callable[[Array, Array], Array]


class Operands(NamedTuple):
    """The log-decay `g` is from -5 to 0. The state restarts before each token where `starts` is set."""

    q_BTHK: Array
    k_BTHK: Array
    v_BTHV: Array
    g_BTHK: Array | Gate
    beta_BTH: Array
    starts_BT: Array

    def arrays(self) -> tuple[Array, ...]:
        """All six, with `g` worked out if it is given as a `Gate`."""
        g = self.g_BTHK
        return *self[:3], g.log_decay() if isinstance(g, Gate) else g, *self[4:]


def kda(operands: Operands, state: State, *, impl: str) -> tuple[Array, Array]:
    """The output `[B, T, H, V]`, in the type of `v`, and the float32 final state.

    S_t = (I - β_t k_t k_tᵀ) Diag(exp g_t) S_{t-1} + β_t k_t v_tᵀ,    o_t = S_tᵀ q_t / √K
    """
    return backend(BACKENDS, impl)(operands, state)
