"""The MTP layer as it drafts, at every position at once: each step reads the output of the one before.

A step attends to the first step's keys up to its position, and to the later steps' keys at that position.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from k3train.core.stats import Stats, merge_along
from k3train.execution.remat import rematerialized
from k3train.model.mla import MLA, expand_latent, latent_logits, latent_values, peak_stats
from k3train.model.mtp import MTP, residual
from k3train.model.setup import Tokens
from k3train.ops.attention.api import Mask
from k3train.ops.attention.xla import Others, blockwise_attention
from k3train.parallel import context
from k3train.parallel.weights import gather_weights

_BLOCK = 256
_MASKED = -1e30


def _attention(
    a_BTD: Array, mla: MLA, latents_BTJL: Array, step: Array, ids_BT: Array, tokens: Tokens
) -> tuple[Array, Array, Stats]:
    """The MLA sub-layer of `step`, counted from 0, which adds its latents to those of earlier steps."""
    mesh, (rows, length, steps, _) = tokens.setup.mesh, latents_BTJL.shape
    mla = gather_weights(mla, mesh, tokens.setup.dtype)
    x_BTD = mla.read.normalize(a_BTD)
    q_BTHK, latent_BTL, weights = mla.inputs(x_BTD)
    latents_BTJL = jax.lax.dynamic_update_index_in_dim(latents_BTJL, latent_BTL, step, 2)

    own_SJL, step_J = jax.lax.collapse(latents_BTJL, 0, 2), jnp.arange(steps)
    logits = latent_logits(weights, jax.lax.collapse(q_BTHK, 0, 2)[:, None], own_SJL)
    logits = jnp.where((step_J > 0) & (step_J <= step), logits, _MASKED)
    found = latent_values(weights, jax.nn.softmax(logits), own_SJL), jax.nn.logsumexp(logits, -1)
    others = Others(*(x.reshape(rows, length, *x.shape[2:]) for x in found))

    keys, key_ids = (context.whole_row(x, mesh) for x in (latents_BTJL[:, :, 0], ids_BT))
    mask = Mask(ids_BT, key_ids, context.first_position(length, mesh))
    expand, block = Partial(expand_latent, weights), min(length, _BLOCK)
    o_BTHV, peak_BTH = blockwise_attention(q_BTHK, keys, expand, mask, block, others)
    stats = peak_stats(jnp.maximum(peak_BTH, logits.max(-1).reshape(peak_BTH.shape)), tokens)
    return a_BTD + mla.output(o_BTHV, x_BTD), latents_BTJL, jax.lax.stop_gradient(stats)


def unroll(mtp: MTP, a_BTD: Array, next_JBTD: Array, real_JBT: Array, tokens: Tokens) -> tuple[Array, Stats]:
    """Each step's features `[J, B, T, D]` from the `fused` ones, and the statistics of all steps.

    Step `j` takes the embeddings `next[j]`, and is `real` where that token is in the same document.
    """
    setup, ids_BT, steps = tokens.setup, tokens.segment_ids_BT, len(next_JBTD)

    def one_step(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[Any, Any]:
        (a_BTD, latents_BTJL), (step, next_BTD, real_BT) = carry, inputs
        seen = Tokens(ids_BT * real_BT, setup)
        a_BTD, latents_BTJL, of_mla = rematerialized(_attention, setup.compute)(
            mtp.join(a_BTD, next_BTD, seen), mtp.mla, latents_BTJL, step, ids_BT, seen
        )
        a_BTD, of_ffn = rematerialized(residual, setup.compute)(a_BTD, mtp.ffn, seen)
        return (a_BTD, latents_BTJL), (a_BTD, {"mla": of_mla, "ffn": of_ffn})

    empty = mtp.mla.empty_memory(ids_BT.size, steps, setup.dtype).reshape(*ids_BT.shape, steps, -1)
    _, (a_JBTD, stats) = jax.lax.scan(one_step, (a_BTD, empty), (jnp.arange(steps), next_JBTD, real_JBT))
    stats = merge_along(stats)
    return a_JBTD, {f"mtp.{name}.{figure}": x for name in stats for figure, x in stats[name].items()}
