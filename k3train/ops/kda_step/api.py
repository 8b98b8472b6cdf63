"""KDA's decoding step: the convolution, the gates, the recurrence and the gated norm."""

from typing import NamedTuple

from jax import Array

from k3train.ops.backends import backend
from k3train.ops.kda.gate import Gate

BACKENDS = {
    "reference": "k3train.ops.kda_step.reference:plain_step",
    "xla": "k3train.ops.kda_step.reference:xla_step",
    "triton": "k3train.ops.kda_step.triton:triton_step",
}


class State(NamedTuple):
    """All that decoding keeps of any number of tokens."""

    s_BHKV: Array
    tail_BWHK: Array
    """The convolutions' last inputs: the heads of q, then of k, then of v."""


class Token(NamedTuple):
    """The projections of one token of each row. A row that is not `real` keeps its state."""

    qkv_B1HK: Array
    decay: Gate
    beta_B1H: Array
    gate_B1HK: Array
    real_B1: Array


def kda_step(
    token: Token, state: State, taps_WHK: Array, gain_K: Array, eps: float, *, impl: str
) -> tuple[Array, State]:
    """What the output projection reads, and the next state. There is no gradient."""
    return backend(BACKENDS, impl)(token, state, taps_WHK, gain_K, eps)
