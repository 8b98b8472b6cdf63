"""Attention of a few queries a row, to paged entries that are both the keys and the values."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.attention.api import NO_LOGIT
from k3train.ops.matmul import einsum, matmul
from k3train.ops.pages import Pages, take

# Each trip of a loop makes an accelerator wait for the host, so there a trip reads this many tokens.
_TOKENS_AT_ONCE = 2**16


def paged_attention(q_BQL: Array, last_BQ: Array, pages: Pages, scale: float, platform: str) -> Array:
    """o = Σ_{s ≤ last} softmax_s(scale · qᵀ c_s) c_s, in float32. With `last` at -1 it is zero.

    The rows' pages are read as one list, some at a time, so a short row costs no more beside a long one.
    """
    (rows, most), size, dtype = pages.table_BN.shape, pages.size, q_BQL.dtype
    end_B = jnp.minimum(last_BQ.max(1) + 1, pages.capacity)
    count_B = -(-end_B // size)
    stop_B = count_B.cumsum()
    width = rows if platform == "cpu" else min(rows * most, max(rows, _TOKENS_AT_ONCE // size))

    def read(trip: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out_BQL, peak_BQ, mass_BQ), item_W = carry, trip * width + jnp.arange(width)
        row_W = (item_W[:, None] >= stop_B).sum(1)
        owns_BW, row_W = row_W == jnp.arange(rows)[:, None], jnp.minimum(row_W, rows - 1)
        number_W = item_W - (stop_B - count_B)[row_W]
        place_WS = number_W[:, None] * size + jnp.arange(size)
        words_WSL = take(pages.words_PS, pages.table_BN[row_W, jnp.minimum(number_W, most - 1)])
        c_WSL = jnp.where((place_WS < end_B[row_W, None])[..., None], words_WSL, 0).view(pages.dtype)
        # In this order XLA:CPU transposes the queries, and not the cache.
        logits_WQS = matmul(c_WSL, q_BQL[row_W].mT, dtype).mT * scale
        logits_WQS = jnp.where(place_WS[:, None] <= last_BQ[row_W, :, None], logits_WQS, 2 * NO_LOGIT)
        new_BQ = jnp.maximum(peak_BQ, jnp.where(owns_BW[..., None], logits_WQS.max(-1), NO_LOGIT).max(1))
        p_WQS, fade_BQ = jnp.exp(logits_WQS - new_BQ[row_W, :, None]), jnp.exp(peak_BQ - new_BQ)
        mixed_WQL = matmul(p_WQS, c_WSL, dtype)
        # A product adds in a fixed order, as a scatter would not. A NaN reaches its own row by the mass.
        added_BQL = einsum("bw,wql->bql", owns_BW, jnp.where(jnp.isfinite(mixed_WQL), mixed_WQL, 0))
        mass_BQ = mass_BQ * fade_BQ + jnp.where(owns_BW[..., None], p_WQS.sum(-1), 0).sum(1)
        return out_BQL * fade_BQ[..., None] + added_BQL, new_BQ, mass_BQ

    nothing_BQ = jnp.zeros(last_BQ.shape, jnp.float32)
    start = jnp.zeros(q_BQL.shape, jnp.float32), nothing_BQ + NO_LOGIT, nothing_BQ
    trips = -(-stop_B[-1] // width)
    out_BQL, _, mass_BQ = read(0, start) if width == rows * most else jax.lax.fori_loop(0, trips, read, start)
    return out_BQL / jnp.maximum(mass_BQ, 1)[..., None]
