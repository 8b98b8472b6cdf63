"""Causal attention within documents, to keys that arrive in any compact form, such as MLA's latent."""

from typing import Any, NamedTuple

from jax import Array
from jax.tree_util import Partial

from k3train.ops.backends import backend

BACKENDS = {
    "reference": "k3train.ops.attention.reference:square_attention",
    "xla": "k3train.ops.attention.xla:blockwise_attention",
    "triton": "k3train.ops.attention.triton:triton_attention",
    "pallas": "k3train.ops.attention.pallas:splash_attention",
}
# The largest logit and the log-sum-exp of a query that sees no key. Its output is zero.
NO_LOGIT = -5e29


class Mask(NamedTuple):
    """Query `t` sees key `s` if their ids are equal and `s <= query_offset + t`, which may be negative."""

    query_ids_BT: Array
    key_ids_BS: Array
    query_offset: Array | int = 0


def attention(
    q_BTHK: Array, keys: Any, expand: Partial, mask: Mask, block: int | None = None, *, impl: str
) -> tuple[Array, Array]:
    """The float32 output `[B, T, H, V]`, and each query's largest logit `[B, T, H]`, which has no gradient.

        k, v = expand(keys),    o_t = Σ_s softmax_s(q_tᵀ k_s / √K) v_s,    over the s that t sees

    `keys` is a tree of `[B, S, ...]` arrays, of which about `block` are expanded at a time. `expand` gives
    `[B, S, H, K]` and `[B, S, H, V]`; its weights must be its bound arguments, and so get their gradients.
    """
    return backend(BACKENDS, impl)(q_BTHK, keys, expand, mask, block)
