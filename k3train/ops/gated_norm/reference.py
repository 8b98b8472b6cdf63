"""`gated_norm` by its definition."""

from jax import Array

from k3train.ops.elementwise import gated, rms_norm


def plain_gated_norm(x_BTHK: Array, gate_BTHK: Array, gain_K: Array, eps: float) -> Array:
    return gated(rms_norm(x_BTHK, gain_K, eps), gate_BTHK)
