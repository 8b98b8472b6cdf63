"""KDA's q, k and v, from their projections."""

from jax import Array

from k3train.ops.backends import backend

BACKENDS = {
    "reference": "k3train.ops.convolution.reference:plain_qkv",
    "xla": "k3train.ops.convolution.xla:xla_qkv",
    "triton": "k3train.ops.convolution.triton:triton_qkv",
}


def convolved_qkv(
    x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, ids_BS: Array, *, impl: str
) -> tuple[Array, Array, Array]:
    """A causal depthwise convolution within documents, then SiLU. q and k get unit length.

    `x` has the heads of q, then of k, then of v. `halo` is the tokens before it that the taps reach, and
    `ids` covers both.
    """
    return backend(BACKENDS, impl)(x_BTHK, halo_BWHK, taps_WHK, ids_BS)
