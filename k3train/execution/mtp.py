"""Runs the MTP layer: once, or for several steps at every position as it drafts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from k3train.core.stats import Stats, merge_along
from k3train.execution.microbatches import by_microbatch
from k3train.execution.remat import rematerialized
from k3train.execution.stack import call
from k3train.model.mla import MLA, expand_latent, latent_logits, latent_values, peak_stats
from k3train.model.mtp import MTP
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache, Sublayer
from k3train.model.tuning import unfolded
from k3train.ops.attention.api import Mask
from k3train.ops.attention.xla import Others, blockwise_attention
from k3train.ops.matmul import project
from k3train.parallel import context
from k3train.parallel.weights import gather_weights

_BLOCK = 256
_MASKED = -1e30


def fused(mtp: MTP, features_BTD: Array, setup: Setup) -> Array:
    """The layer's input, from the model's features with `mtp.taps`."""
    if not mtp.cfg.draft:
        return features_BTD
    return project(features_BTD, gather_weights(mtp.fuse, setup.mesh, setup.dtype)[...])


def _join(mtp: MTP, h_BTD: Array, next_BTD: Array, setup: Setup) -> Array:
    mtp = jax.tree.map(lambda x: x, mtp)
    own = mtp.enorm, mtp.hnorm, mtp.eh_proj
    mtp.enorm, mtp.hnorm, mtp.eh_proj = gather_weights(own, setup.mesh, setup.dtype)
    return mtp.join(h_BTD, next_BTD)


def _residual(a_BTD: Array, module: Sublayer, tokens: Tokens, cache: Any = None) -> tuple[Array, Stats, Any]:
    module = gather_weights(module, tokens.setup.mesh, tokens.setup.dtype)
    y_BTD, stats, cache = call(module, a_BTD, tokens, cache)
    return a_BTD + y_BTD, stats, cache


def _in_stream(a_BTD: Array, _: None, module: Sublayer, __: None, tokens: Tokens) -> tuple[Array, Stats]:
    return _residual(a_BTD, module, tokens)[:2]


def _trained(a_BTD: Array, module: Sublayer, tokens: Tokens) -> tuple[Array, Stats]:
    if tokens.setup.streams:
        return by_microbatch(_in_stream, module, a_BTD, tokens)
    return rematerialized(_residual, tokens.setup.compute)(a_BTD, module, tokens)[:2]


def _by_path(mla: Stats, ffn: Stats) -> Stats:
    return {f"mtp.{name}.{key}": x for name, own in (("mla", mla), ("ffn", ffn)) for key, x in own.items()}


def empty_mtp_cache(mtp: MTP, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
    """It has entries and no state, so a guess is taken back by writing over it."""
    return mtp.mla.empty_cache(rows, capacity, dtype)


def run_mtp(
    mtp: MTP, h_BTD: Array, next_BTD: Array, tokens: Tokens, cache: Cache | None = None
) -> tuple[Array, Stats, Any]:
    """Its feature before `mtp.read`'s norm, its statistics, and when decoding its attention's cache."""
    a_BTD = _join(mtp, h_BTD, next_BTD, tokens.setup)
    if cache is None:
        a_BTD, of_mla = _trained(a_BTD, mtp.mla, tokens)
    else:
        a_BTD, of_mla, cache = _residual(a_BTD, mtp.mla, tokens, cache)
    a_BTD, of_ffn = _trained(a_BTD, mtp.ffn, tokens)
    return a_BTD, _by_path(of_mla, of_ffn), cache


def _attention(
    a_BTD: Array, mla: MLA, latents_BTJL: Array, step: Array, ids_BT: Array, tokens: Tokens
) -> tuple[Array, Array, Stats]:
    """The MLA sub-layer of `step`, counted from 0, which adds its latents to those of earlier steps."""
    mesh, (rows, length, steps, _) = tokens.setup.mesh, latents_BTJL.shape
    mla = unfolded(gather_weights(mla, mesh, tokens.setup.dtype), tokens.setup)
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

    Step `j` takes the embeddings `next[j]`, and is `real` where that token is in the same document. It
    attends to the first step's keys up to its position, and to the later steps' keys at that position.
    """
    setup, ids_BT, steps = tokens.setup, tokens.segment_ids_BT, len(next_JBTD)

    def one_step(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[Any, Any]:
        (a_BTD, latents_BTJL), (step, next_BTD, real_BT) = carry, inputs
        seen = Tokens(ids_BT * real_BT, setup)
        a_BTD, latents_BTJL, of_mla = rematerialized(_attention, setup.compute)(
            _join(mtp, a_BTD, next_BTD, setup), mtp.mla, latents_BTJL, step, ids_BT, seen
        )
        a_BTD, of_ffn = _trained(a_BTD, mtp.ffn, seen)
        return (a_BTD, latents_BTJL), (a_BTD, _by_path(of_mla, of_ffn))

    empty = mtp.mla.empty_cache(ids_BT.size, steps, setup.dtype).entries.reshape(*ids_BT.shape, steps, -1)
    _, (a_JBTD, stats) = jax.lax.scan(one_step, (a_BTD, empty), (jnp.arange(steps), next_JBTD, real_JBT))
    return a_JBTD, merge_along(stats)
