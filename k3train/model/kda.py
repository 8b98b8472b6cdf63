"""The Kimi Delta Attention sub-layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.params import ParamSpec, matrix, param, vector
from k3train.core.stats import Stats, Sum
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache, Sublayer
from k3train.ops.convolution.api import convolved_qkv
from k3train.ops.convolution.trial import Convolution
from k3train.ops.gated_norm.api import gated_norm
from k3train.ops.gated_norm.trial import GatedNorm
from k3train.ops.kda.api import Operands, kda, kda_step
from k3train.ops.kda.trial import Kda, KdaStep
from k3train.ops.matmul import project, project_together
from k3train.parallel import context
from k3train.parallel.links import sent_along


def log_decay(f_BTHK: Array, a_log_H: Array, dt_bias_HK: Array, lower_bound: float) -> Array:
    """`log α = lower_bound σ(e^A (f + bias))`, for each key channel."""
    # Past e**30 the sigmoid is a step either way, and an infinite rate would make its zero slope NaN.
    rate_H = jnp.exp(jnp.minimum(a_log_H, 30))
    return lower_bound * jax.nn.sigmoid(rate_H[:, None] * (f_BTHK + dt_bias_HK))


class State(NamedTuple):
    """All that decoding keeps of any number of tokens."""

    s_BHKV: Array
    tail_BWHK: Array
    """The convolutions' last inputs: the heads of q, then of k, then of v."""


class KDA(Sublayer):
    """Kimi Delta Attention: a delta rule whose state decays by key channel.

        S_t = (I - β_t k_t k_tᵀ) Diag(α_t) S_{t-1} + β_t k_t v_tᵀ,    o_t = S_tᵀ q_t / sqrt(K)
        y_t = (norm(o_t) ⊙ σ(x_t W_g)) W_o

    q, k and v are projections of x through a short convolution and SiLU, and q and k have unit length.
    β = σ(x W_b), and log α is `log_decay` of a low-rank projection. S restarts with each document.
    """

    context_parallel = True

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__(cfg)
        std = cfg.initializer_range
        width, heads, size = cfg.hidden_size, cfg.kda_num_heads, cfg.kda_head_dim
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

    def _qkv(self, x_BTD: Array) -> Array:
        return project_together(x_BTD, (self.q_proj[...], self.k_proj[...], self.v_proj[...]))

    def _inputs(
        self, x_BTD: Array, qkv: tuple[Array, Array], ids_BS: Array, tokens: Tokens
    ) -> tuple[Array, ...]:
        """q, k, v, log α and β. `qkv` is of these tokens, and of the earlier ones that the taps reach."""
        taps = jnp.concatenate([self.q_conv1d[...], self.k_conv1d[...], self.v_conv1d[...]], axis=1)
        q_BTHK, k_BTHK, v_BTHK = convolved_qkv(*qkv, taps, ids_BS, impl=tokens.setup.compute.kda)
        beta_BTH = jax.nn.sigmoid(project(x_BTD, self.b_proj[...]).astype(jnp.float32))
        f_BTHK = project(project(x_BTD, self.f_a_proj[...]), self.f_b_proj[...]).reshape(q_BTHK.shape)
        g_BTHK = log_decay(f_BTHK, self.A_log[...], self.dt_bias[...], self.cfg.gate_lower_bound)
        return q_BTHK, k_BTHK, v_BTHK, g_BTHK, beta_BTH

    def _output(self, o_BTHK: Array, x_BTD: Array, tokens: Tokens) -> Array:
        gate_BTHK, impl = project(x_BTD, self.g_proj[...]).reshape(o_BTHK.shape), tokens.setup.compute.kda
        o_BTHK = gated_norm(o_BTHK, gate_BTHK, self.o_norm[...], self.cfg.rms_norm_eps, impl=impl)
        return project(jax.lax.collapse(o_BTHK, 2), self.o_proj[...])

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        cfg, mesh, ids_BT = self.cfg, tokens.setup.mesh, tokens.segment_ids_BT
        qkv_BTHK, reach = self._qkv(x_BTD), cfg.short_conv_kernel_size - 1
        qkv, ids_BS = (qkv_BTHK, context.halo(qkv_BTHK, reach, mesh)), context.with_halo(ids_BT, reach, mesh)
        q, k, v, g_BTHK, beta_BTH = self._inputs(x_BTD, qkv, ids_BS, tokens)
        starts_BT = ids_BT != context.with_halo(ids_BT, 1, mesh)[:, :-1]
        empty = self.empty_cache(len(x_BTD), 0, x_BTD.dtype).state.s_BHKV
        state = context.incoming_state if mesh.context > 1 else empty
        o_BTHK, _ = kda(Operands(q, k, v, g_BTHK, beta_BTH, starts_BT), state, impl=tokens.setup.compute.kda)
        saturated_BT = jnp.mean(g_BTHK < 0.99 * cfg.gate_lower_bound, axis=(2, 3), dtype=jnp.float32)
        return self._output(o_BTHK, x_BTD, tokens), {"saturated": Sum(jnp.sum(saturated_BT * tokens.real_BT))}

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
        heads, size = self.cfg.kda_num_heads, self.cfg.kda_head_dim
        tail = jnp.zeros((rows, self.cfg.short_conv_kernel_size - 1, 3 * heads, size), dtype)
        return Cache(state=State(jnp.zeros((rows, heads, size, size), jnp.float32), tail))

    def _after(self, x_BTD: Array, tokens: Tokens, state: State) -> tuple[Any, ...]:
        """What `_recur` takes, for the tokens that follow `state`."""
        qkv = self._qkv(x_BTD), state.tail_BWHK
        qkv_BSHK = jnp.concatenate(qkv[::-1], axis=1)
        return (
            state.s_BHKV,
            qkv_BSHK,
            self._inputs(x_BTD, qkv, jnp.ones(qkv_BSHK.shape[:2], jnp.int32), tokens),
        )

    def decode(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        o_BTHK, cache = _recur(self._after(x_BTD, tokens, cache.state), tokens)
        return self._output(o_BTHK, x_BTD, tokens), cache

    def speculate(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, Any]:
        """It keeps the recurrence's inputs, so that rewinding runs that alone."""
        speculated = self._after(x_BTD, tokens, cache.state)
        return self._output(_recur(speculated, tokens)[0], x_BTD, tokens), speculated

    def rewind(self, speculated: Any, kept: Tokens) -> Cache:
        return _recur(speculated, kept)[1]

    def flops(self, seq_len: int) -> float:
        """The three products with the state that the recurrence needs."""
        return 2 * 3 * self.cfg.kda_num_heads * self.cfg.kda_head_dim**2

    def saved_bytes(self, setup: Setup, seq_len: int) -> float:
        return self.cfg.kda_num_heads * self.cfg.kda_head_dim * (64 + 8 * setup.dtype.itemsize)

    def _summaries(self, setup: Setup) -> int:
        """The bytes of every context shard's summary of one row."""
        shards = setup.mesh.context
        return (shards > 1) * shards * self.cfg.kda_num_heads * 2 * self.cfg.kda_head_dim**2 * 4

    def workspace_bytes(self, setup: Setup, rows: int, seq_len: int) -> float:
        return 4 * rows * self._summaries(setup)  # With their scan and gradient.

    def sent_bytes(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        cfg, mesh = self.cfg, setup.mesh
        halo = (cfg.short_conv_kernel_size - 1) * 3 * cfg.kda_num_heads * cfg.kda_head_dim
        sizes = {"all_gather": self._summaries(setup) / mesh.context, "ppermute": halo * setup.dtype.itemsize}
        return sent_along(mesh, ("context",), **{kind: setup.passes * rows * x for kind, x in sizes.items()})

    def trials(self, setup: Setup, rows: int, seq_len: int) -> dict[str, Any]:
        shards, heads, size = setup.mesh.context, self.cfg.kda_num_heads, self.cfg.kda_head_dim
        return {
            "kda": Kda(rows, seq_len // shards, heads, size, size, shards > 1),
            "kda_conv": Convolution(rows, seq_len // shards, heads, size, self.cfg.short_conv_kernel_size),
            "kda_norm": GatedNorm(rows, seq_len // shards, heads, size),
            "kda_step": KdaStep(rows, 1, heads, size, size),
        }

    def figures(self, stats: Mapping[str, np.ndarray], tokens: int, config: Config) -> dict[str, Any]:
        return {"decay_saturation": stats["saturated"] / tokens}


def _recur(inputs: tuple[Any, ...], tokens: Tokens) -> tuple[Array, Cache]:
    """When decoding: the recurrence over the real `tokens`, and the cache after them."""
    s_BHKV, qkv_BSHK, (q, k, v, g_BTHK, beta_BTH) = inputs
    impl, length = tokens.setup.compute.kda, g_BTHK.shape[1]
    stepwise = length == 1 or (tokens.setup.speculative and impl != "triton")
    real_BT1 = tokens.real_BT[..., None]  # Padding must leave the state alone.
    gates = g_BTHK * real_BT1[..., None], beta_BTH * real_BT1
    operands = Operands(q, k, v, *gates, jnp.zeros_like(tokens.real_BT))
    o_BTHK, s_BHKV = (kda_step if stepwise else kda)(operands, s_BHKV, impl=impl)
    last_BW = real_BT1.sum(1) + jnp.arange(qkv_BSHK.shape[1] - length)
    return o_BTHK, Cache(state=State(s_BHKV, jnp.take_along_axis(qkv_BSHK, last_BW[..., None, None], axis=1)))
