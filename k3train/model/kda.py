"""The Kimi Delta Attention sub-layer."""

from collections.abc import Mapping, Sequence
from typing import Any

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
from k3train.ops.backends import kind_of
from k3train.ops.convolution.api import convolved_qkv
from k3train.ops.convolution.trial import Convolution
from k3train.ops.gated_norm.api import gated_norm
from k3train.ops.gated_norm.trial import GatedNorm
from k3train.ops.kda.api import Operands, kda
from k3train.ops.kda.gate import NO_DECAY, Gate, decay_gate
from k3train.ops.kda.trial import Kda
from k3train.ops.kda_step.api import State, Token, kda_step
from k3train.ops.kda_step.trial import KdaStep
from k3train.ops.matmul import project, project_together
from k3train.parallel import context
from k3train.parallel.links import sent_along


class KDA(Sublayer):
    """Kimi Delta Attention: a delta rule whose state decays by key channel.

        S_t = (I - β_t k_t k_tᵀ) Diag(α_t) S_{t-1} + β_t k_t v_tᵀ,    o_t = S_tᵀ q_t / sqrt(K)
        y_t = (norm(o_t) ⊙ σ(x_t W_g)) W_o

    q, k and v are projections of x through a short convolution and SiLU, and q and k have unit length.
    β = σ(x W_b), and log α is a `Gate` of a low-rank projection. S restarts with each document.
    """

    context_parallel = True
    takes_folded = "q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "f_b_proj", "g_proj", "o_proj"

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

    def _taps(self) -> Array:
        return jnp.concatenate([self.q_conv1d[...], self.k_conv1d[...], self.v_conv1d[...]], axis=1)

    def _by_head(self, x_BTI: Array) -> Array:
        return x_BTI.reshape(*x_BTI.shape[:2], self.cfg.kda_num_heads, -1)

    def _controls(self, x_BTD: Array) -> tuple[Array, Array]:
        """The decay's `f`, and β."""
        f_BTHK = self._by_head(project(project(x_BTD, self.f_a_proj[...]), self.f_b_proj[...]))
        return f_BTHK, jax.nn.sigmoid(project(x_BTD, self.b_proj[...]).astype(jnp.float32))

    def _decay(self, f_BTHK: Array) -> Gate:
        return decay_gate(f_BTHK, self.A_log[...], self.dt_bias[...], self.cfg.gate_lower_bound)

    def _output(self, o_BTHK: Array, x_BTD: Array, tokens: Tokens) -> Array:
        gate_BTHK, impl = self._by_head(project(x_BTD, self.g_proj[...])), tokens.setup.compute.kda
        o_BTHK = gated_norm(o_BTHK, gate_BTHK, self.o_norm[...], self.cfg.rms_norm_eps, impl=impl)
        return project(jax.lax.collapse(o_BTHK, 2), self.o_proj[...])

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        cfg, mesh, ids_BT, impl = self.cfg, tokens.setup.mesh, tokens.segment_ids_BT, tokens.setup.compute.kda
        qkv_BTHK, reach = self._qkv(x_BTD), cfg.short_conv_kernel_size - 1
        halo_BWHK, ids_BS = context.halo(qkv_BTHK, reach, mesh), context.with_halo(ids_BT, reach, mesh)
        q, k, v = convolved_qkv(qkv_BTHK, halo_BWHK, self._taps(), ids_BS, impl=impl)
        f_BTHK, beta_BTH = self._controls(x_BTD)
        decay, starts_BT = self._decay(f_BTHK), ids_BT != context.with_halo(ids_BT, 1, mesh)[:, :-1]
        empty = self.empty_cache(len(x_BTD), 0, x_BTD.dtype).state.s_BHKV
        state = context.incoming_state if mesh.context > 1 else empty
        o_BTHK, _ = kda(Operands(q, k, v, decay, beta_BTH, starts_BT), state, impl=impl)
        saturated_BT = jnp.mean(decay.log_decay() < 0.99 * decay.floor, axis=(2, 3), dtype=jnp.float32)
        return self._output(o_BTHK, x_BTD, tokens), {"saturated": Sum(jnp.sum(saturated_BT * tokens.real_BT))}

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
        heads, size = self.cfg.kda_num_heads, self.cfg.kda_head_dim
        tail = jnp.zeros((rows, self.cfg.short_conv_kernel_size - 1, 3 * heads, size), dtype)
        return Cache(state=State(jnp.zeros((rows, heads, size, size), jnp.float32), tail))

    def _after(self, x_BTD: Array, tokens: Tokens, state: State) -> tuple[Array, ...]:
        """What `_recur` takes, for the tokens that follow `state`."""
        qkv_BTHK, impl = self._qkv(x_BTD), tokens.setup.compute.kda
        qkv_BSHK = jnp.concatenate([state.tail_BWHK, qkv_BTHK], axis=1)
        ids_BS = jnp.ones(qkv_BSHK.shape[:2], jnp.int32)
        convolved = convolved_qkv(qkv_BTHK, state.tail_BWHK, self._taps(), ids_BS, impl=impl)
        return qkv_BSHK, *convolved, *self._controls(x_BTD)

    def _recur(self, inputs: tuple[Array, ...], tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        """When decoding: the recurrence over the real `tokens`, and the cache after them."""
        (qkv_BSHK, q, k, v, f_BTHK, beta_BTH), impl = inputs, tokens.setup.compute.kda
        if tokens.setup.speculative and kind_of(impl) != "triton":  # A few tokens are quicker one by one.
            impl = "reference"
        real_BT1 = tokens.real_BT[..., None]  # Padding must leave the state alone.
        gates = self._decay(jnp.where(real_BT1[..., None], f_BTHK, NO_DECAY)), beta_BTH * real_BT1
        operands = Operands(q, k, v, *gates, jnp.zeros_like(tokens.real_BT))
        o_BTHK, s_BHKV = kda(operands, cache.state.s_BHKV, impl=impl)
        last_BW11 = (real_BT1.sum(1) + jnp.arange(qkv_BSHK.shape[1] - q.shape[1]))[..., None, None]
        return o_BTHK, Cache(state=State(s_BHKV, jnp.take_along_axis(qkv_BSHK, last_BW11, axis=1)))

    def decode(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        if x_BTD.shape[1] > 1:
            o_BTHK, cache = self._recur(self._after(x_BTD, tokens, cache.state), tokens, cache)
            return self._output(o_BTHK, x_BTD, tokens), cache
        (f_B1HK, beta_B1H), gate_B1HK = self._controls(x_BTD), self._by_head(project(x_BTD, self.g_proj[...]))
        token = Token(self._qkv(x_BTD), self._decay(f_B1HK), beta_B1H, gate_B1HK, tokens.real_BT)
        weights = self._taps(), self.o_norm[...], self.cfg.rms_norm_eps
        o_B1HK, state = kda_step(token, cache.state, *weights, impl=tokens.setup.compute.kda)
        return project(jax.lax.collapse(o_B1HK, 2), self.o_proj[...]), Cache(state=state)

    def speculate(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, tuple[Any, Cache]]:
        """It notes the recurrence's inputs, so that rewinding runs that alone."""
        inputs = self._after(x_BTD, tokens, cache.state)
        return self._output(self._recur(inputs, tokens, cache)[0], x_BTD, tokens), (inputs, cache)

    def rewind(self, speculated: Sequence[Any], kept: Tokens) -> Cache:
        return self._recur(speculated[0], kept, speculated[1])[1]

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
            "kda_step": KdaStep(max(rows, 3), heads, size, self.cfg.short_conv_kernel_size),
        }

    def figures(self, stats: Mapping[str, np.ndarray], tokens: int, config: Config) -> dict[str, Any]:
        return {"decay_saturation": stats["saturated"] / tokens}
