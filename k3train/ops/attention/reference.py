"""Attention by its definition, with the whole matrix of logits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from k3train.ops.attention.api import NO_LOGIT, Mask
from k3train.ops.matmul import einsum


def square_attention(
    q_BTHK: Array, keys: Any, expand: Partial, mask: Mask, block: int | None = None
) -> tuple[Array, Array]:
    """`attention` in float32, on all the keys at once whatever `block` is."""
    k_BSHK, v_BSHV = expand(keys)
    causal_TS = jnp.arange(k_BSHK.shape[1]) <= mask.query_offset + jnp.arange(q_BTHK.shape[1])[:, None]
    visible = (causal_TS & (mask.query_ids_BT[:, :, None] == mask.key_ids_BS[:, None]))[:, :, None]
    logits = einsum("bthk,bshk->bths", q_BTHK, k_BSHK) * q_BTHK.shape[-1] ** -0.5
    logits = jnp.where(visible, logits, NO_LOGIT)
    out_BTHV = einsum("bths,bshv->bthv", jax.nn.softmax(logits) * visible, v_BSHV)
    return out_BTHV, jax.lax.stop_gradient(logits.max(-1))
