"""The Kimi Delta Attention sub-layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from k3train.config.model import ModelConfig
from k3train.core.params import ParamSpec, matrix, param, vector
from k3train.core.stats import Carried, Stats, Sum
from k3train.model.attn_res import DepthMix
from k3train.model.layers import gated, rms_norm
from k3train.model.setup import Tokens
from k3train.ops.convolution import short_conv
from k3train.ops.kda.api import Operands, kda, kda_step
from k3train.ops.matmul import einsum, project, project_together
from k3train.parallel import context


def log_decay(f_BTHK: Array, a_log_H: Array, dt_bias_HK: Array, lower_bound: float) -> Array:
    """In `(lower_bound, 0)`, for each key channel."""
    # Past e**30 the sigmoid is a step either way, and an infinite rate would make its zero slope NaN.
    rate_H = jnp.exp(jnp.minimum(a_log_H, 30))
    return lower_bound * jax.nn.sigmoid(rate_H[:, None] * (f_BTHK + dt_bias_HK))


def l2_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


class Memory(NamedTuple):
    """All that decoding keeps of any number of tokens."""

    state_BHKV: Array
    tail_BWHK: Array
    """The convolutions' last inputs: the heads of q, then of k, then of v."""


class Replay(NamedTuple):
    """A state, and the inputs of the tokens after it: enough for the memory after any number of those."""

    state_BHKV: Array
    qkv_BSHK: Array
    """The convolutions' inputs, after the earlier tail."""
    inputs: tuple[Array, ...]

    def run(self, tokens: Tokens) -> tuple[Array, Memory]:
        """The recurrence over the real `tokens`."""
        *qkv, g_BTHK, beta_BTH = self.inputs
        impl, length = tokens.setup.compute.kda, g_BTHK.shape[1]
        stepwise = length == 1 or (tokens.setup.tentative and impl != "triton")
        op = kda_step if stepwise else kda
        real_BT1 = tokens.real_BT[..., None]  # Padding must leave the state alone.
        gates = g_BTHK * real_BT1[..., None], beta_BTH * real_BT1
        operands = Operands._make((*qkv, *gates, jnp.zeros_like(tokens.real_BT)))
        o_BTHK, final = op(operands, self.state_BHKV, impl=impl)
        last_BW = real_BT1.sum(1) + jnp.arange(self.qkv_BSHK.shape[1] - length)
        return o_BTHK, Memory(final, jnp.take_along_axis(self.qkv_BSHK, last_BW[..., None, None], axis=1))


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
        heads, size = self.cfg.kda_num_heads, self.cfg.kda_head_dim
        tail = jnp.zeros((rows, self.cfg.short_conv_kernel_size - 1, 3 * heads, size), dtype)
        return Memory(jnp.zeros((rows, heads, size, size), jnp.float32), tail)

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        cfg, mesh, past, dtype = self.cfg, tokens.setup.mesh, tokens.past, x_BTD.dtype
        reach, ids_BT = cfg.short_conv_kernel_size - 1, tokens.segment_ids_BT
        impl = tokens.setup.compute.kda
        qkv = project_together(x_BTD, (self.q_proj[...], self.k_proj[...], self.v_proj[...]))
        if past:
            qkv = jnp.concatenate([past.memory.tail_BWHK, qkv], axis=1)
            ids_BS = jnp.ones(qkv.shape[:2], jnp.int32)
        else:
            ids_BS, qkv = (context.with_halo(x, reach, mesh) for x in (ids_BT, qkv))
        taps = jnp.concatenate([self.q_conv1d[...], self.k_conv1d[...], self.v_conv1d[...]], axis=1)
        q_BTHK, k_BTHK, v_BTHK = jnp.split(short_conv(qkv, taps, ids_BS), 3, axis=2)
        q_BTHK, k_BTHK, v_BTHK = (x.astype(dtype) for x in (l2_norm(q_BTHK), l2_norm(k_BTHK), v_BTHK))
        beta_BTH = jax.nn.sigmoid(einsum("btd,dh->bth", x_BTD, self.b_proj[...], dtype))
        f_BTI = einsum("btr,ri->bti", project(x_BTD, self.f_a_proj[...]), self.f_b_proj[...], dtype)
        g_BTHK = log_decay(
            f_BTI.reshape(q_BTHK.shape), self.A_log[...], self.dt_bias[...], cfg.gate_lower_bound
        )

        saturated_BT = jnp.mean(g_BTHK < 0.99 * cfg.gate_lower_bound, axis=(2, 3), dtype=jnp.float32)
        stats: Stats = {"saturated": Sum(jnp.sum(saturated_BT * tokens.real_BT))}

        if past:
            replay = Replay(past.memory.state_BHKV, qkv, (q_BTHK, k_BTHK, v_BTHK, g_BTHK, beta_BTH))
            o_BTHK, memory = replay.run(tokens)
            stats["memory"] = Carried(replay if tokens.setup.tentative else memory)
        else:
            starts_BT = ids_BT != context.with_halo(ids_BT, 1, mesh)[:, :-1]
            empty = self.empty_memory(len(x_BTD), 0, dtype).state_BHKV
            state = context.incoming_state if mesh.context > 1 else empty
            o_BTHK, _ = kda(Operands(q_BTHK, k_BTHK, v_BTHK, g_BTHK, beta_BTH, starts_BT), state, impl=impl)

        o_BTI = rms_norm(o_BTHK, self.o_norm[...], cfg.rms_norm_eps).reshape(f_BTI.shape)
        return project(gated(o_BTI, project(x_BTD, self.g_proj[...])), self.o_proj[...]), stats
