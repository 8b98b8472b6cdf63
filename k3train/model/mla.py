"""The gated Multi-head Latent Attention sub-layer, with no position encoding."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.params import matrix, vector
from k3train.core.stats import Max, Stats
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache, Sublayer
from k3train.ops.attention.api import Mask, attention
from k3train.ops.attention.paged import paged_attention
from k3train.ops.attention.trial import Attention
from k3train.ops.blocks import join_blocks, split_blocks
from k3train.ops.elementwise import gated, rms_norm
from k3train.ops.matmul import einsum, matmul, project
from k3train.ops.pages import Pages
from k3train.parallel import context
from k3train.parallel.links import sent_along

# The release builds the two latent norms without passing `rms_norm_eps`.
LATENT_EPS = 1e-6
# For up to this many queries, attending to the cached latents costs less than expanding them.
_FEW_QUERIES = 16


def expand_latent(weights: tuple[Array, Array], latent_BSL: Array) -> tuple[Array, Array]:
    """Every head's keys and values from `[normalised latent ; shared key channels]`."""
    own, shared = jnp.split(latent_BSL, [len(weights[0])], axis=-1)
    k_BSHK = project(own, weights[0])
    shared = jnp.broadcast_to(shared[:, :, None], (*k_BSHK.shape[:3], shared.shape[-1]))
    return jnp.concatenate([k_BSHK, shared], axis=-1), project(own, weights[1])


def _expand_pages(weights: tuple[Array, Array], pages: Pages, addresses_BS: Array) -> tuple[Array, Array]:
    return expand_latent(weights, pages.at(addresses_BS))


def _in_latent_space(weights: tuple[Array, Array], q_BTHK: Array) -> Array:
    """The queries `[B, T H, L]`."""
    size = weights[0].shape[-1]
    own_BTHL = einsum("bthk,lhk->bthl", q_BTHK[..., :size], weights[0], q_BTHK.dtype)
    return jax.lax.collapse(jnp.concatenate([own_BTHL, q_BTHK[..., size:]], axis=-1), 1, 3)


def _values(weights: tuple[Array, Array], mixed_BTHL: Array, dtype: DTypeLike) -> Array:
    return einsum("bthl,lhv->bthv", mixed_BTHL[..., : len(weights[1])], weights[1], dtype)


def latent_logits(weights: tuple[Array, Array], q_BTHK: Array, latent_BSL: Array) -> Array:
    """Scaled logits `[B, T, H, S]`, from queries that are moved into the latent's space."""
    # In this order XLA:CPU transposes the queries, and not the latents.
    logits_BSQ = matmul(latent_BSL, _in_latent_space(weights, q_BTHK).mT, q_BTHK.dtype)
    return logits_BSQ.mT.reshape(*q_BTHK.shape[:3], -1) * q_BTHK.shape[-1] ** -0.5


def latent_values(weights: tuple[Array, Array], p_BTHS: Array, latent_BSL: Array) -> Array:
    """The mix of values `[B, T, H, V]`, from the mix of latents."""
    return _values(weights, einsum("bths,bsl->bthl", p_BTHS, latent_BSL, latent_BSL.dtype), latent_BSL.dtype)


def attend_to_latents(weights: tuple[Array, Array], q_BTHK: Array, pages: Pages, tokens: Tokens) -> Array:
    """Attention that never makes a key or a value."""
    last_BQ = jnp.repeat(jnp.where(tokens.real_BT, tokens.positions_BT, -1), q_BTHK.shape[2], axis=1)
    q_BQL, scale = _in_latent_space(weights, q_BTHK).astype(q_BTHK.dtype), q_BTHK.shape[-1] ** -0.5
    mixed_BQL = paged_attention(q_BQL, last_BQ, pages, scale, tokens.setup.platform)
    return _values(weights, mixed_BQL.reshape(*q_BTHK.shape[:3], -1), q_BTHK.dtype)


def peak_stats(peak_BTH: Array, tokens: Tokens) -> Stats:
    """What QK-Clip reads."""
    return {"max_logit": Max(jnp.where(tokens.real_BT[..., None], peak_BTH, -jnp.inf).max((0, 1)))}


class MLA(Sublayer):
    """Gated Multi-head Latent Attention: causal softmax attention whose keys and values come from one latent.

        c_s = [norm(x_s W_kv) ; x_s W_shared],    q_t = norm(x_t W_qa) W_qb
        k_s = [c_s W_k ; the shared channels of c_s],    v_s = c_s W_v
        o_t = Σ_{s ≤ t} softmax_s(q_t · k_s / sqrt(K)) v_s,    y_t = (o_t ⊙ σ(x_t W_g)) W_o

    `s` stays within the document of `t`. Decoding keeps only `c`.
    """

    context_parallel = reads_pages = True
    takes_folded = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "g_proj", "o_proj"

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__(cfg)
        std = cfg.initializer_range
        width, heads, rank = cfg.hidden_size, cfg.num_attention_heads, cfg.kv_lora_rank
        own, shared = cfg.qk_nope_head_dim, cfg.qk_rope_head_dim
        self.q_a_proj = matrix(std, embed=width, latent=cfg.q_lora_rank)
        self.q_a_layernorm = vector(1.0, latent=cfg.q_lora_rank)
        # QK-Clip cannot touch the shared key channels, so the query takes the whole factor there.
        clip = (0.5,) * own + (1.0,) * shared
        self.q_b_proj = matrix(std, clip, latent=cfg.q_lora_rank, heads=heads, channel=own + shared)
        self.kv_a_proj_with_mqa = matrix(std, embed=width, latent=rank + shared)
        self.kv_a_layernorm = vector(1.0, latent=rank)
        self.k_b_proj = matrix(std, clip[:own], latent=rank, heads=heads, channel=own)
        self.v_b_proj = matrix(std, latent=rank, heads=heads, channel=cfg.v_head_dim)
        self.g_proj = matrix(std, embed=width, inner=heads * cfg.v_head_dim)
        self.o_proj = matrix(std, inner=heads * cfg.v_head_dim, embed=width)

    def inputs(self, x_BTD: Array) -> tuple[Array, Array, tuple[Array, Array]]:
        """The queries, the latents, and the weights that expand a latent."""
        query_latent = rms_norm(project(x_BTD, self.q_a_proj[...]), self.q_a_layernorm[...], LATENT_EPS)
        own, shared = jnp.split(
            project(x_BTD, self.kv_a_proj_with_mqa[...]), [self.cfg.kv_lora_rank], axis=-1
        )
        latent_BTL = jnp.concatenate([rms_norm(own, self.kv_a_layernorm[...], LATENT_EPS), shared], axis=-1)
        return project(query_latent, self.q_b_proj[...]), latent_BTL, (self.k_b_proj[...], self.v_b_proj[...])

    def output(self, o_BTHV: Array, x_BTD: Array) -> Array:
        gate_BTI = project(x_BTD, self.g_proj[...])
        return project(gated(o_BTHV.reshape(gate_BTI.shape), gate_BTI), self.o_proj[...])

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        setup, mesh, ids_BT = tokens.setup, tokens.setup.mesh, tokens.segment_ids_BT
        (q_BTHK, latent_BTL, weights), length = self.inputs(x_BTD), x_BTD.shape[1]
        keys, ids_BS = context.whole_row(latent_BTL, mesh), context.whole_row(ids_BT, mesh)

        def attend(q_BTHK: Array, ids_BT: Array, first: Array | int) -> tuple[Array, Array]:
            expand, mask = Partial(expand_latent, weights), Mask(ids_BT, ids_BS, first)
            return attention(q_BTHK, keys, expand, mask, impl=setup.compute.attention)

        if mesh.context == 1 or length % 2:
            o_BTHV, peak_BTH = attend(q_BTHK, ids_BT, context.first_position(length, mesh))
            return self.output(o_BTHV, x_BTD), peak_stats(peak_BTH, tokens)
        # Else the last shard would do twice the mean work. Inputs travel, as they are smaller than queries.
        x_BTD, ids_BT = context.mirrored(x_BTD, mesh), context.mirrored(ids_BT, mesh)
        halves = (split_blocks(x, length // 2, axis=1) for x in (self.inputs(x_BTD)[0], ids_BT))
        found = jax.lax.map(lambda half: attend(*half), (*halves, context.mirrored_positions(length, mesh)))
        o_BTHV, peak_BTH = (join_blocks(x, length, axis=1) for x in found)
        return context.mirrored(self.output(o_BTHV, x_BTD), mesh), peak_stats(peak_BTH, Tokens(ids_BT, setup))

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
        return Cache(
            entries=jnp.zeros((rows, capacity, self.cfg.kv_lora_rank + self.cfg.qk_rope_head_dim), dtype)
        )

    def decode(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        q_BTHK, latent_BTL, weights = self.inputs(x_BTD)
        is_paged, places = isinstance(cache.entries, Pages), (tokens.positions_BT, tokens.real_BT)
        pages = (cache.entries if is_paged else Pages.of(cache.entries)).written(*places, latent_BTL)
        if x_BTD.shape[1] <= _FEW_QUERIES:
            o_BTHV = attend_to_latents(weights, q_BTHK, pages, tokens)
        else:
            # Rows differ in length, so the new tokens go after a whole row. No query has its unused part's
            # id, not even one that is padding, so that part is skipped.
            cached_BS, capacity = pages.addresses_below(tokens.cached_B), pages.capacity
            keys = jnp.concatenate([cached_BS, pages.addresses(*places)], axis=1)
            ids_BS = jnp.concatenate([jnp.where(cached_BS > 0, 1, 2), jnp.ones(x_BTD.shape[:2], int)], axis=1)
            mask, impl = Mask(ids_BS[:, capacity:], ids_BS, capacity), tokens.setup.compute.attention
            o_BTHV, _ = attention(q_BTHK, keys, Partial(_expand_pages, weights, pages), mask, impl=impl)
        return self.output(o_BTHV, x_BTD), Cache(
            entries=pages if is_paged else pages.words_PS.view(pages.dtype)
        )

    @property
    def _heads(self) -> tuple[int, int, int]:
        """Their number, and the sizes of a key and of a value."""
        cfg = self.cfg
        return cfg.num_attention_heads, cfg.qk_nope_head_dim + cfg.qk_rope_head_dim, cfg.v_head_dim

    def flops(self, seq_len: int) -> float:
        """A token sees half of the row."""
        heads, key, value = self._heads
        return heads * (key + value) * seq_len

    def saved_bytes(self, setup: Setup, seq_len: int) -> float:
        (heads, key, value), width = self._heads, setup.dtype.itemsize
        return heads * (key * (4 + width) + value * (8 + 3 * width))

    def kept_bytes(self, setup: Setup) -> float:
        heads, _, value = self._heads
        return 4 * heads * (value + 1)

    def workspace_bytes(self, setup: Setup, rows: int, seq_len: int) -> float:
        """With context shards, the latents of whole rows."""
        latent = (self.cfg.kv_lora_rank + self.cfg.qk_rope_head_dim) * setup.dtype.itemsize
        return (setup.mesh.context > 1) * 3 * rows * seq_len * latent

    def sent_bytes(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        cfg, size = self.cfg, rows * seq_len / setup.mesh.context * setup.dtype.itemsize
        latents = setup.passes * size * (cfg.kv_lora_rank + cfg.qk_rope_head_dim)
        mirrored = (setup.passes + 2) * size / 2 * cfg.hidden_size
        return sent_along(setup.mesh, ("context",), all_gather=latents, ppermute=mirrored)

    def overhead(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        """Each context shard expands a whole row's latents, forward and backward. The bytes are fitted."""
        cfg, (heads, key, value) = self.cfg, self._heads
        expanded = rows * seq_len * (1 - 1 / setup.mesh.context) * heads
        flops = 8 * cfg.kv_lora_rank * (cfg.qk_nope_head_dim + value)
        return {"matmul": expanded * flops, "memory": expanded * 13 * (key + value)}

    def trials(self, setup: Setup, rows: int, seq_len: int) -> dict[str, Any]:
        length = seq_len // setup.mesh.context
        length //= 1 if setup.mesh.context == 1 or length % 2 else 2
        return {"attention": Attention(rows, length, seq_len, *self._heads, self.cfg.kv_lora_rank)}

    def figures(self, stats: Mapping[str, np.ndarray], tokens: int, config: Config) -> dict[str, Any]:
        peak_H = stats["max_logit"]
        return {
            "max_logit": peak_H.max(),
            "clipped_heads": (peak_H > (config.optimizer.qk_clip or np.inf)).sum(),
        }
