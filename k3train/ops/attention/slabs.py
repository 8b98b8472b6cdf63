"""Makes `attention` out of a pair of flash kernels that want plain keys and values.

A million tokens' keys would take 64 GB, so they are expanded a slab at a time, forward and backward.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from k3train.ops.attention.api import NO_LOGIT, Mask
from k3train.ops.blocks import block_loop, padded, split_blocks
from k3train.ops.buffers import COSTLY, saved_as, zeros_with

SLAB = 8192


def seen_tiles(mask: Mask, queries: int, keys: int) -> tuple[Array, Array]:
    """`[B, T / queries, S / keys]`: whether any pair in a tile may be visible, and whether all are."""

    def span(ids: Array, size: int) -> tuple[Array, Array]:
        # Padding has id 0 and ends a row. Sorted last, it does not stretch a span over every document.
        ids = (ids - 1).astype(jnp.uint32).reshape(len(ids), -1, size)
        return ids.min(-1), ids.max(-1)

    q_low, q_high = (x[:, :, None] for x in span(mask.query_ids_BT, queries))
    k_low, k_high = (x[:, None] for x in span(mask.key_ids_BS, keys))
    first_query = mask.query_offset + queries * jnp.arange(q_low.shape[1])[:, None]
    first_key = keys * jnp.arange(k_low.shape[2])
    some = (q_low <= k_high) & (k_low <= q_high) & (first_key < first_query + queries)
    return some, (q_low == k_high) & (k_low == q_high) & (first_key + keys - 1 <= first_query)


class Kernels(NamedTuple):
    """Attention to one slab, with logits scaled by `K ** -0.5`. Keys and values have the queries' type."""

    forward: Callable[..., tuple[Array, Array, Array]]
    """`(q_BTHK, k_BSHK, v_BSHV, mask) -> (out_BTHV, log_mass_BHT, peak_BHT)`, all float32."""
    backward: Callable[..., tuple[Array, Array, Array]]
    """`(q, k, v, mask, d_out_BTHV, log_mass_BHT, shift_BHT) -> (dq in float32, dk, dv)`.

    `log_mass` is over all slabs, and `shift` is `(d_out * out).sum(-1)`.
    """
    multiple: int
    """`T` and `S` are padded to a multiple of this."""


def _expanded(dtype: Any, expand: Partial, keys: Any) -> tuple[Array, ...]:
    return tuple(x.astype(dtype) for x in expand(keys))


def _for_seen_slabs(kernels: Kernels, keys: Any, mask: Mask, update: Callable, carry: Any) -> Any:
    """Folds `update(index, the slab's compact keys, its mask, carry)` over the slabs that a query sees."""
    count, _, size = jax.tree.leaves(keys)[0].shape[:3]
    seen = seen_tiles(mask, kernels.multiple, size)[0].any((0, 1))
    (order,) = jnp.nonzero(seen, size=count)

    def visit(step: Array, carry: Any) -> Any:
        index = order[step]
        ids_BS = jax.lax.dynamic_slice_in_dim(mask.key_ids_BS, index * size, size, axis=1)
        own = Mask(mask.query_ids_BT, ids_BS, mask.query_offset - index * size)
        return update(index, jax.tree.map(lambda x: x[index], keys), own, carry)

    return block_loop(0, seen.sum(), visit, carry, (count + 1) / 2)


def _forward(kernels: Kernels, q_BTHK: Array, keys: Any, expand: Partial, mask: Mask) -> Any:
    def read(slab: Any, mask: Mask) -> tuple[Array, Array, Array]:
        return kernels.forward(q_BTHK, *_expanded(q_BTHK.dtype, expand, slab), mask)

    def merge(_: Array, slab: Any, mask: Mask, carry: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        (out, log_mass, peak), (new_out, new_log_mass, new_peak) = carry, read(slab, mask)
        # Two weights from the rounded log-sum-exp would not add up to 1, which the gradient amplifies.
        share = jax.nn.sigmoid(new_log_mass - log_mass).swapaxes(1, 2)[..., None]
        out = (1 - share) * out + share * new_out
        return out, jnp.logaddexp(log_mass, new_log_mass), jnp.maximum(peak, new_peak)

    first = jax.tree.map(lambda x: x[0], keys)
    if len(jax.tree.leaves(keys)[0]) == 1:
        out, log_mass, peak = read(first, mask)
    else:
        value_size = jax.eval_shape(expand, first)[1].shape[-1]
        q_BTHK, out = zeros_with(q_BTHK, (*q_BTHK.shape[:3], value_size), jnp.float32)
        nothing = jnp.full_like(out[..., 0].swapaxes(1, 2), NO_LOGIT)
        out, log_mass, peak = _for_seen_slabs(kernels, keys, mask, merge, (out, nothing, nothing))
    out, log_mass = saved_as(COSTLY, (out, log_mass))
    return (out, peak), (q_BTHK, keys, expand, mask, out, log_mass)


def _backward(kernels: Kernels, saved: Any, cotangents: tuple[Array, Array]) -> Any:
    q_BTHK, keys, expand, mask, out, log_mass = saved
    dtype = q_BTHK.dtype
    d_out, shift = cotangents[0].astype(dtype), (cotangents[0] * out).sum(-1).swapaxes(1, 2)

    def read(slab: Any, mask: Mask) -> tuple[Any, ...]:
        (k, v), pull_back = jax.vjp(functools.partial(_expanded, dtype), expand, slab)
        dq, dk, dv = kernels.backward(q_BTHK, k, v, mask, d_out, log_mass, shift)
        return dq, *pull_back((dk, dv))

    def add(index: Array, slab: Any, mask: Mask, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        dq, d_expand, d_slab = read(slab, mask)
        d_keys = jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), carry[2], d_slab
        )
        return carry[0] + dq, jax.tree.map(jnp.add, carry[1], d_expand), d_keys

    if len(jax.tree.leaves(keys)[0]) == 1:
        dq, d_expand, d_slab = read(jax.tree.map(lambda x: x[0], keys), mask)
        return dq.astype(dtype), jax.tree.map(lambda x: x[None], d_slab), d_expand, None
    d_out, dq = zeros_with(d_out, q_BTHK.shape, jnp.float32)
    sums = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), expand)
    dq, sums, d_keys = _for_seen_slabs(
        kernels, keys, mask, add, (dq, sums, jax.tree.map(jnp.zeros_like, keys))
    )
    return dq.astype(dtype), d_keys, jax.tree.map(lambda x, w: x.astype(w.dtype), sums, expand), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernels: Kernels, q_BTHK: Array, keys: Any, expand: Partial, mask: Mask) -> Any:
    return _forward(kernels, q_BTHK, keys, expand, mask)[0]


_attend.defvjp(_forward, _backward)


def slab_attention(
    kernels: Kernels, q_BTHK: Array, keys: Any, expand: Partial, mask: Mask, block: int | None
) -> tuple[Array, Array]:
    """`attention` by `kernels`."""
    query_ids_BT, key_ids_BS, query_offset = mask
    length, total, multiple = q_BTHK.shape[1], key_ids_BS.shape[1], kernels.multiple
    count = -(-total // (block or SLAB))
    size = -(-total // (count * multiple)) * multiple
    ids = padded(query_ids_BT.astype(jnp.int32), 1, multiple), padded(key_ids_BS.astype(jnp.int32), 1, size)
    slabs = jax.tree.map(lambda x: split_blocks(x, size, axis=1), keys)
    mask = Mask(*ids, jnp.asarray(query_offset, jnp.int32))
    out_BTHV, peak_BHT = _attend(kernels, padded(q_BTHK, 1, multiple), slabs, expand, mask)
    return out_BTHV[:, :length], jax.lax.stop_gradient(peak_BHT).swapaxes(1, 2)[:, :length]
