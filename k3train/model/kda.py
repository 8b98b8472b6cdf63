"""The Kimi Delta Attention sub-layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from k3train.config.model import ModelConfig
from k3train.model.attn_res import DepthMix
from k3train.model.layers import cheap, gated, rms_norm
from k3train.model.setup import Tokens
from k3train.ops.kda import recurrent_kda
from k3train.ops.kda_chunked import chunked_kda
from k3train.ops.matmul import einsum, project
from k3train.parallel import context
from k3train.params import ParamSpec, matrix, param, vector
from k3train.stats import Carried, Stats, Sum


def log_decay(f_BTHK: Array, a_log_H: Array, dt_bias_HK: Array, lower_bound: float) -> Array:
    """In `(lower_bound, 0)`, for each key channel."""
    # Past e**30 the sigmoid is a step either way, and an infinite rate would make its zero slope NaN.
    rate_H = jnp.exp(jnp.minimum(a_log_H, 30))
    return lower_bound * jax.nn.sigmoid(rate_H[:, None] * (f_BTHK + dt_bias_HK))


def short_conv(x_BSHK: Array, taps_WHK: Array, segment_ids_BS: Array) -> Array:
    """A causal depthwise convolution within documents, then SiLU. The first `W - 1` tokens are the halo."""
    length = x_BSHK.shape[1] - len(taps_WHK) + 1
    x_BSHK = x_BSHK.astype(jnp.float32)
    y_BTHK = x_BSHK[:, -length:] * taps_WHK[-1]
    for tap in range(len(taps_WHK) - 1):
        same_BT = segment_ids_BS[:, tap : tap + length] == segment_ids_BS[:, -length:]
        y_BTHK += jnp.where(same_BT[..., None, None], x_BSHK[:, tap : tap + length], 0) * taps_WHK[tap]
    return jax.nn.silu(y_BTHK)


def l2_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


class Memory(NamedTuple):
    """All that decoding keeps of any number of tokens."""

    state_BHKV: Array
    tails: tuple[Array, ...]
    """The last inputs of the three convolutions."""


class KDA(nnx.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg, std = cfg, cfg.initializer_range
        width, heads, size = cfg.hidden_size, cfg.kda_num_heads, cfg.kda_head_dim
        self.read = DepthMix(cfg)
        self.q_proj, self.k_proj, self.v_proj = (
            matrix(std, embed=width, heads=heads, channel=size) for _ in range(3)
        )
        taps = ParamSpec(
            (cfg.short_conv_kernel_size, heads, size),
            ("taps", "heads", "channel"),
            "uniform",
            0.5,
            precise=True,
        )
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (param(taps) for _ in range(3))
        self.b_proj = matrix(std, embed=width, heads=heads)
        self.f_a_proj = matrix(std, embed=width, latent=size)
        self.f_b_proj = matrix(std, latent=size, inner=heads * size)
        self.A_log = vector(0.0, decay=False, heads=heads)
        self.dt_bias = param(
            ParamSpec((heads, size), ("heads", "channel"), "decay_bias", decay=False, precise=True)
        )
        self.o_norm = vector(1.0, channel=size)
        self.g_proj = matrix(std, embed=width, inner=heads * size)
        self.o_proj = matrix(std, inner=heads * size, embed=width)

    def empty_memory(self, rows: int, capacity: int, dtype: DTypeLike) -> Memory:
        heads, size, reach = (
            self.cfg.kda_num_heads,
            self.cfg.kda_head_dim,
            self.cfg.short_conv_kernel_size - 1,
        )
        tails = tuple(jnp.zeros((rows, reach, heads, size), dtype) for _ in range(3))
        return Memory(jnp.zeros((rows, heads, size, size), jnp.float32), tails)

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        cfg, mesh, past, dtype = self.cfg, tokens.setup.mesh, tokens.past, x_BTD.dtype
        reach, ids_BT = cfg.short_conv_kernel_size - 1, tokens.segment_ids_BT
        qkv = [project(x_BTD, weight[...]) for weight in (self.q_proj, self.k_proj, self.v_proj)]
        if past:
            qkv = [jnp.concatenate(pair, axis=1) for pair in zip(past.memory.tails, qkv, strict=True)]
            ids_BS = jnp.ones(qkv[0].shape[:2], jnp.int32)
        else:
            ids_BS, *qkv = (context.with_halo(x, reach, mesh) for x in (ids_BT, *qkv))
        q_BTHK = l2_norm(cheap(short_conv)(qkv[0], self.q_conv1d[...], ids_BS)).astype(dtype)
        k_BTHK = l2_norm(cheap(short_conv)(qkv[1], self.k_conv1d[...], ids_BS)).astype(dtype)
        v_BTHK = cheap(short_conv)(qkv[2], self.v_conv1d[...], ids_BS).astype(dtype)
        beta_BTH = jax.nn.sigmoid(einsum("btd,dh->bth", x_BTD, self.b_proj[...], dtype))
        f_BTI = einsum("btr,ri->bti", project(x_BTD, self.f_a_proj[...]), self.f_b_proj[...], dtype)
        g_BTHK = log_decay(
            f_BTI.reshape(q_BTHK.shape), self.A_log[...], self.dt_bias[...], cfg.gate_lower_bound
        )

        saturated_BT = jnp.mean(g_BTHK < 0.99 * cfg.gate_lower_bound, axis=(2, 3), dtype=jnp.float32)
        stats: Stats = {"saturated": Sum(jnp.sum(saturated_BT * tokens.real_BT))}

        if past:
            real_BT1 = tokens.real_BT[..., None]  # Padding must leave the state alone.
            inputs = q_BTHK, k_BTHK, v_BTHK, g_BTHK * real_BT1[..., None], beta_BTH * real_BT1
            op = recurrent_kda if x_BTD.shape[1] == 1 else chunked_kda
            o_BTHK, final = op(*inputs, jnp.zeros_like(tokens.real_BT), past.memory.state_BHKV)
            last_BW11 = real_BT1.sum(1)[..., None, None] + jnp.arange(reach)[:, None, None]
            tails = tuple(jnp.take_along_axis(x, last_BW11, axis=1) for x in qkv)
            stats["memory"] = Carried(Memory(final, tails))
        else:
            starts_BT = ids_BT != context.with_halo(ids_BT, 1, mesh)[:, :-1]
            empty = self.empty_memory(len(x_BTD), 0, dtype).state_BHKV
            state = context.incoming_state if mesh.context > 1 else empty
            o_BTHK, _ = chunked_kda(q_BTHK, k_BTHK, v_BTHK, g_BTHK, beta_BTH, starts_BT, state)

        o_BTI = rms_norm(o_BTHK, self.o_norm[...], cfg.rms_norm_eps).reshape(f_BTI.shape)
        return project(gated(o_BTI, project(x_BTD, self.g_proj[...])), self.o_proj[...]), stats
