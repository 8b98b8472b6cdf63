"""An RMS norm of each head, times a gate."""

from jax import Array

from k3train.ops.backends import backend

BACKENDS = {
    **dict.fromkeys(("reference", "xla"), "k3train.ops.gated_norm.reference:plain_gated_norm"),
    "triton": "k3train.ops.gated_norm.triton:triton_gated_norm",
}


def gated_norm(x_BTHK: Array, gate_BTHK: Array, gain_K: Array, eps: float, *, impl: str) -> Array:
    """`rms_norm(x) ⊙ σ(gate)`, in the gate's type."""
    return backend(BACKENDS, impl)(x_BTHK, gate_BTHK, gain_K, eps)
