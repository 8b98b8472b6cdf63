"""The mix of the closed blocks' sums and the open one's."""

from jax import Array

from k3train.ops.backends import backend

BACKENDS = {
    "reference": "k3train.ops.depth_mix.reference:plain_mix",
    "xla": "k3train.ops.depth_mix.xla:xla_mix",
    "triton": "k3train.ops.depth_mix.triton:triton_mix",
}


def depth_mix(
    bank_NBTD: Array, partial_BTD: Array, query_D: Array, filled_M: Array, eps: float, *, impl: str
) -> tuple[Array, Array]:
    """The mix of those slots that are `filled`, of which `partial` is the last, and its weights `[M, B, T]`.

    Σ_i α_i b_i,    α = softmax_i(query · b_i / sqrt(mean(b_i²) + eps))
    """
    return backend(BACKENDS, impl)(bank_NBTD, partial_BTD, query_D, filled_M, eps)
