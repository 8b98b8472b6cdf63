"""Attention a block at a time: no T x T matrix exists, forward or backward."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from k3train.ops.attention.api import NO_LOGIT, Mask
from k3train.ops.blocks import block_at, block_loop, join_blocks, split_blocks
from k3train.ops.buffers import COSTLY, saved_as, zeros_with
from k3train.ops.matmul import einsum

_MASKED = 2 * NO_LOGIT


class Others(NamedTuple):
    """Attention to some further keys alone: the output `[B, T, H, V]`, and the log-sum-exp `[B, T, H]`."""

    out: Array
    log_mass: Array


class _Blocks(NamedTuple):
    """A `Mask`, cut into blocks."""

    query_ids_NBT: Array
    key_ids_NBS: Array
    query_offset: Array

    def visible(self, i: Array, j: Array) -> Array:
        """`[B, 1, T, S]` for query block `i` and key block `j`."""
        size = self.key_ids_NBS.shape[-1]
        queries, keys = self.query_offset + i * size + jnp.arange(size), j * size + jnp.arange(size)
        same = self.query_ids_NBT[i][:, :, None] == self.key_ids_NBS[j][:, None, :]
        return (same & (queries[:, None] >= keys))[:, None]

    def _readers(self, j: Array) -> Array:
        """Which query blocks can see any of key block `j`."""
        count, _, size = self.query_ids_NBT.shape
        queries, keys = self.query_ids_NBT, self.key_ids_NBS[j]
        overlap = (queries.min(-1) <= keys.max(-1)) & (keys.min(-1) <= queries.max(-1))
        return overlap.any(-1) & (self.query_offset + (jnp.arange(count) + 1) * size > j * size)

    def for_readers(self, j: Array, update: Callable, carry: Any) -> Any:
        """Loops over the range of those."""
        needed, count = self._readers(j), len(self.query_ids_NBT)
        blocks = jnp.arange(count)
        start, stop = jnp.where(needed, blocks, count).min(), jnp.where(needed, blocks + 1, 0).max()
        return block_loop(start, stop, update, carry, count * (1 + 1 / len(self.key_ids_NBS)) / 2)

    def for_seen_keys(self, update: Callable, carry: Any) -> Any:
        """Loops over the key blocks that have a reader."""
        count = len(self.key_ids_NBS)
        seen = jax.vmap(self._readers)(jnp.arange(count)).any(-1)
        (order,) = jnp.nonzero(seen, size=count)
        return block_loop(
            0, seen.sum(), lambda step, carry: update(block_at(order, step), carry), carry, count
        )


def _heads_first(expand: Partial, keys: Any) -> tuple[Array, Array]:
    k_BSHK, v_BSHV = expand(keys)
    return k_BSHK.swapaxes(1, 2), v_BSHV.swapaxes(1, 2)


def _forward(q_NBHTK: Array, keys: Any, expand: Partial, mask: _Blocks, others: Any) -> Any:
    dtype, scale = q_NBHTK.dtype, q_NBHTK.shape[-1] ** -0.5

    def read_keys(j: Array, carry: Any) -> Any:
        k_BHSK, v_BHSV = _heads_first(expand, jax.tree.map(lambda x: block_at(x, j), keys))

        def update(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            out, peak, mass = (x[i] for x in carry)
            logits = einsum("bhtk,bhsk->bhts", q_NBHTK[i], k_BHSK, dtype) * scale
            logits = jnp.where(mask.visible(i, j), logits, _MASKED)
            new_peak = jnp.maximum(peak, logits.max(-1))
            p_BHTS, fade = jnp.exp(logits - new_peak[..., None]), jnp.exp(peak - new_peak)
            out = out * fade[..., None] + einsum("bhts,bhsv->bhtv", p_BHTS, v_BHSV, dtype)
            new = out, new_peak, mass * fade + p_BHTS.sum(-1)
            return tuple(
                jax.lax.dynamic_update_index_in_dim(x, y, i, 0) for x, y in zip(carry, new, strict=True)
            )

        return mask.for_readers(j, update, carry)

    value_size = jax.eval_shape(expand, jax.tree.map(lambda x: x[0], keys))[1].shape[-1]
    rows = q_NBHTK.shape[:-1]
    q_NBHTK, out = zeros_with(q_NBHTK, (*rows, value_size), jnp.float32)
    # The running peak starts above the mask's value, so that a masked logit always gets weight 0.
    start = out, jnp.full(rows, NO_LOGIT, jnp.float32), jnp.zeros(rows, jnp.float32)
    out, peak, mass = mask.for_seen_keys(read_keys, start)
    mass = jnp.maximum(mass, 1)  # Only rows added to fill a block see no key.
    out /= mass[..., None]
    log_mass, joined = peak + jnp.log(mass), None
    if others is not None:
        share = jax.nn.sigmoid(others.log_mass - log_mass)[..., None]
        out = (1 - share) * out + share * others.out
        log_mass, joined = jnp.logaddexp(log_mass, others.log_mass), (share, others.out - out)
    out, log_mass = saved_as(COSTLY, (out, log_mass))
    return (out, peak), (q_NBHTK, keys, expand, mask, out, log_mass, joined)


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    q_NBHTK, keys, expand, mask, out, log_mass, joined = saved
    dtype, scale = q_NBHTK.dtype, q_NBHTK.shape[-1] ** -0.5
    d_out, shift = cotangents[0].astype(dtype), (cotangents[0] * out).sum(-1)

    def read_keys(carry: tuple[Array, Any], block: tuple[Array, Any]) -> tuple[tuple[Array, Any], Any]:
        j = block[0]
        (k_BHSK, v_BHSV), pull_back = jax.vjp(_heads_first, expand, block[1])
        k_BHKS = k_BHSK.mT

        def update(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            dq, dk, dv = carry
            # Keys by queries, and so too the queries' gradient: no product then needs a block transposed.
            logits = einsum("bhsk,bhtk->bhst", k_BHSK, q_NBHTK[i], dtype) * scale
            logits = jnp.where(mask.visible(i, j).swapaxes(-1, -2), logits, _MASKED)
            p_BHST = jnp.exp(logits - log_mass[i][:, :, None])
            dp_BHST = einsum("bhsv,bhtv->bhst", v_BHSV, d_out[i], dtype)
            d_logits = p_BHST * (dp_BHST - shift[i][:, :, None]) * scale
            dq_BHKT = dq[i] + einsum("bhks,bhst->bhkt", k_BHKS, d_logits, dtype)
            dk += einsum("bhst,bhtk->bhsk", d_logits, q_NBHTK[i], dtype)
            dv += einsum("bhst,bhtv->bhsv", p_BHST, d_out[i], dtype)
            return jax.lax.dynamic_update_index_in_dim(dq, dq_BHKT, i, 0), dk, dv

        start = carry[0], jnp.zeros(k_BHSK.shape, jnp.float32), jnp.zeros(v_BHSV.shape, jnp.float32)
        dq, dk, dv = mask.for_readers(j, update, start)
        d_expand, d_keys = pull_back((dk.astype(k_BHSK.dtype), dv.astype(v_BHSV.dtype)))
        return (dq, jax.tree.map(jnp.add, carry[1], d_expand)), d_keys

    d_out, dq = zeros_with(d_out, q_NBHTK.mT.shape, jnp.float32)
    start = dq, jax.tree.map(jnp.zeros_like, expand)
    (dq, d_expand), d_keys = jax.lax.scan(read_keys, start, (jnp.arange(len(mask.key_ids_NBS)), keys))
    d_others = None
    if joined is not None:  # Given the whole softmax's output and mass, the gradients above need no change.
        share, pull = joined
        d_theirs = share * cotangents[0]
        d_others = Others(d_theirs, (d_theirs * pull).sum(-1))
    return dq.mT.astype(dtype), d_keys, d_expand, None, d_others


@jax.custom_vjp
def _attend(q_NBHTK: Array, keys: Any, expand: Partial, mask: _Blocks, others: Any) -> Any:
    return _forward(q_NBHTK, keys, expand, mask, others)[0]


_attend.defvjp(_forward, _backward)


def blockwise_attention(
    q_BTHK: Array, keys: Any, expand: Partial, mask: Mask, block: int | None = None, others: Any = None
) -> tuple[Array, Array]:
    """`attention`, in one softmax with any `Others`. The largest logit is not of those."""
    length = q_BTHK.shape[1]
    if not block:  # Even ones, so that little of the last is padding.
        count = math.ceil(length / (128 if length <= 512 else 256 if length <= 2048 else 512))
        block = length if count == 1 else 16 * math.ceil(length / count / 16)
    cut = functools.partial(split_blocks, size=block, axis=1)
    blocks = _Blocks(cut(mask.query_ids_BT), cut(mask.key_ids_BS), jnp.asarray(mask.query_offset))
    q_NBHTK, others = jax.tree.map(lambda x: cut(x).swapaxes(2, 3), (q_BTHK, others))
    out, peak = _attend(q_NBHTK, jax.tree.map(cut, keys), expand, blocks, others)
    peak = jax.lax.stop_gradient(peak)
    return join_blocks(out.swapaxes(2, 3), length, axis=1), join_blocks(peak.swapaxes(2, 3), length, axis=1)
