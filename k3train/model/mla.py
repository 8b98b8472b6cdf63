"""The gated Multi-head Latent Attention sub-layer, with no position encoding."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from k3train.config.model import ModelConfig
from k3train.core.params import matrix, vector
from k3train.core.stats import Carried, Max, Stats
from k3train.model.attn_res import DepthMix
from k3train.model.layers import gated, rms_norm
from k3train.model.setup import Past, Tokens
from k3train.ops.attention.api import Mask, attention
from k3train.ops.matmul import einsum, project
from k3train.parallel import context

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


def latent_logits(weights: tuple[Array, Array], q_BTHK: Array, latent_BSL: Array) -> Array:
    """Scaled logits `[B, T, H, S]`, from queries that are moved into the latent's space."""
    dtype, size = q_BTHK.dtype, weights[0].shape[-1]
    own_BTHL = einsum("bthk,lhk->bthl", q_BTHK[..., :size], weights[0], dtype)
    q_BTHL = jnp.concatenate([own_BTHL, q_BTHK[..., size:]], axis=-1)
    return einsum("bthl,bsl->bths", q_BTHL, latent_BSL, dtype) * q_BTHK.shape[-1] ** -0.5


def latent_values(weights: tuple[Array, Array], p_BTHS: Array, latent_BSL: Array) -> Array:
    """The mix of values `[B, T, H, V]`, from the mix of latents."""
    mixed_BTHL = einsum("bths,bsl->bthl", p_BTHS, latent_BSL, latent_BSL.dtype)[..., : len(weights[1])]
    return einsum("bthl,lhv->bthv", mixed_BTHL, weights[1], latent_BSL.dtype)


def attend_to_latents(
    weights: tuple[Array, Array], q_BTHK: Array, latent_BSL: Array, position_BT: Array
) -> Array:
    """Attention that never makes a key or a value."""
    visible = jnp.arange(latent_BSL.shape[1]) <= position_BT[..., None, None]
    p_BTHS = jax.nn.softmax(jnp.where(visible, latent_logits(weights, q_BTHK, latent_BSL), -jnp.inf))
    return latent_values(weights, p_BTHS, latent_BSL)


def _decode(
    attend: Callable,
    weights: tuple[Array, Array],
    q_BTHK: Array,
    latent_BTL: Array,
    real_BT: Array,
    past: Past,
) -> tuple[Array, Array]:
    """The output, and the cached latents with these tokens' added."""
    (rows, length), capacity = real_BT.shape, past.memory.shape[1]
    position_BT = past.length_B[:, None] + jnp.arange(length)
    slots = past.memory.at[jnp.arange(rows)[:, None], jnp.where(real_BT, position_BT, capacity)]
    memory = slots.set(latent_BTL, mode="drop")
    if length <= _FEW_QUERIES:
        return attend_to_latents(weights, q_BTHK, memory, position_BT), memory
    # Rows differ in length, so the new tokens go after the whole cache, whose unused part is padding.
    keys = jnp.concatenate([past.memory, latent_BTL], axis=1)
    ids_BS = jnp.concatenate([jnp.arange(capacity) < past.length_B[:, None], real_BT], axis=1).astype(int)
    ids_BT = ids_BS[:, capacity:]
    return attend(q_BTHK, keys, Partial(expand_latent, weights), Mask(ids_BT, ids_BS, capacity))[0], memory


def peak_stats(peak_BTH: Array, tokens: Tokens) -> Stats:
    """What QK-Clip reads."""
    return {"max_logit": Max(jnp.where(tokens.real_BT[..., None], peak_BTH, -jnp.inf).max((0, 1)))}


class MLA(nnx.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg, std = cfg, cfg.initializer_range
        width, heads, rank = cfg.hidden_size, cfg.num_attention_heads, cfg.kv_lora_rank
        own, shared = cfg.qk_nope_head_dim, cfg.qk_rope_head_dim
        self.read = DepthMix(cfg)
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

    def empty_memory(self, rows: int, capacity: int, dtype: DTypeLike) -> Array:
        return jnp.zeros((rows, capacity, self.cfg.kv_lora_rank + self.cfg.qk_rope_head_dim), dtype)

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
        mesh, ids_BT = tokens.setup.mesh, tokens.segment_ids_BT
        attend = functools.partial(attention, impl=tokens.setup.compute.attention)
        q_BTHK, latent_BTL, weights = self.inputs(x_BTD)
        if tokens.past:
            o_BTHV, memory = _decode(attend, weights, q_BTHK, latent_BTL, tokens.real_BT, tokens.past)
            return self.output(o_BTHV, x_BTD), {"memory": Carried(memory)}
        keys, ids_BS = context.whole_row(latent_BTL, mesh), context.whole_row(ids_BT, mesh)
        first = context.first_position(x_BTD.shape[1], mesh)
        o_BTHV, peak_BTH = attend(q_BTHK, keys, Partial(expand_latent, weights), Mask(ids_BT, ids_BS, first))
        return self.output(o_BTHV, x_BTD), peak_stats(peak_BTH, tokens)
