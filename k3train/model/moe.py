"""The feed-forward sub-layers: Stable Latent MoE, and the dense one of the first layers."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.params import ParamSpec, RouterBias, matrix, param, vector
from k3train.core.stats import Stats, Sum
from k3train.model.layers import FeedForward, rms_norm, situ_glu
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import ALWAYS_SAVED, TokenwiseSublayer
from k3train.ops import mx, routing
from k3train.ops.grouped_matmul.trial import Experts
from k3train.ops.matmul import einsum, project
from k3train.parallel.expert import held_experts, run_experts, tile_size
from k3train.parallel.moonep import most_loans


class Dense(TokenwiseSublayer):
    """One `situ_glu` at the model's width."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__(cfg)
        self.mlp = FeedForward(cfg, cfg.intermediate_size)

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        return self.mlp(x_BTD), {}

    def saved_bytes(self, setup: Setup, seq_len: int) -> float:
        return 4 * self.cfg.intermediate_size * setup.dtype.itemsize


class MoE(TokenwiseSublayer):
    """Stable Latent MoE: routed experts that work in a narrower latent, beside shared ones at full width.

        s = σ(x W_gate),    chosen = the top k of s + bias,    w_e = s_e / Σ_chosen s
        y = norm(Σ_chosen w_e expert_e(x W_down)) W_up + shared(x)

    Each expert is a `situ_glu`. Quantile Balancing sets the bias, and no token is dropped.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__(cfg)
        std = cfg.initializer_range
        width, experts = cfg.hidden_size, cfg.num_experts
        latent, inner = cfg.routed_expert_hidden_size, cfg.moe_intermediate_size
        self.gate = param(
            ParamSpec((width, experts), ("embed", "inner"), "uniform", width**-0.5, (-2, -1), precise=True)
        )
        self.bias = RouterBias(jax.ShapeDtypeStruct((experts,), jnp.float32))
        self.routed_expert_down_proj = matrix(std, embed=width, latent=latent)
        self.w1, self.w3 = (matrix(std, experts=experts, latent=latent, inner=inner) for _ in range(2))
        self.w2 = matrix(std, experts=experts, inner=inner, latent=latent)
        self.routed_expert_norm = vector(1.0, latent=latent)
        self.routed_expert_up_proj = matrix(std, latent=latent, embed=width)
        if cfg.num_shared_experts:
            self.shared_experts = FeedForward(cfg, cfg.num_shared_experts * inner)

    def route(self, x_SD: Array, tokens: Tokens) -> tuple[Array, Array, Stats]:
        """Each token's experts and their weights."""
        cfg, bias_E, real_S = self.cfg, self.bias[...], tokens.real_BT.ravel()
        scores_SE = jax.nn.sigmoid(einsum("sd,de->se", x_SD, self.gate[...]))
        experts_SK, cutoff_S = routing.choose_experts(scores_SE, bias_E, cfg.num_experts_per_token)
        # A recomputed score may round differently, and the gradient must follow the route taken.
        experts_SK = checkpoint_name(experts_SK, ALWAYS_SAVED)
        stats: Stats = {"load": Sum(routing.count_by_expert(experts_SK, cfg.num_experts, real_S[:, None]))}
        if bins := tokens.setup.balance_bins:
            stats["histogram"] = Sum(routing.bias_histogram(scores_SE, cutoff_S, bias_E, real_S, bins))
        return experts_SK, routing.routing_weights(scores_SE, experts_SK, cfg.routed_scaling_factor), stats

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        cfg, x_SD = self.cfg, x_BTD.reshape(-1, x_BTD.shape[-1])
        experts_SK, weights_SK, stats = self.route(x_SD, tokens)

        def narrow(x: Array) -> Array:
            qat = tokens.setup.qat
            return mx.fake_quantize(x, mx.FP8, qat.activation_rule) if qat else x

        outputs_SKL = run_experts(
            narrow(project(x_SD, self.routed_expert_down_proj[...])),
            experts_SK,
            (self.w1[...], self.w3[...], self.w2[...]),
            functools.partial(situ_glu, cfg, narrow=narrow),
            tokens.setup.mesh,
            tokens.setup.platform,
            tokens.setup.compute.experts,
        )
        routed_SL = (weights_SK[..., None] * outputs_SKL).sum(1)
        routed_SL = rms_norm(routed_SL, self.routed_expert_norm[...], cfg.rms_norm_eps).astype(x_SD.dtype)
        y_SD = project(routed_SL, self.routed_expert_up_proj[...])
        if cfg.num_shared_experts:
            y_SD += self.shared_experts(x_SD)
        return y_SD.reshape(x_BTD.shape), stats

    def saved_bytes(self, setup: Setup, seq_len: int) -> float:
        cfg, mesh, pairs = self.cfg, setup.mesh, self.cfg.num_experts_per_token
        if mesh.dispatch == "plain":
            pairs = mesh.expert * min(pairs, cfg.num_experts // mesh.expert)
        pair = 3 * cfg.routed_expert_hidden_size + 4 * cfg.moe_intermediate_size
        return (
            1.1 * pairs * pair + 4 * cfg.num_shared_experts * cfg.moe_intermediate_size
        ) * setup.dtype.itemsize

    def workspace_bytes(self, setup: Setup, rows: int, seq_len: int) -> float:
        """The experts that it holds, borrows and lends, with their gradients."""
        cfg, own = self.cfg, self.cfg.num_experts // setup.mesh.expert
        held = held_experts(own, setup.mesh)
        lent = most_loans(own, setup.mesh.expert) / 3 if held > own else 0
        return (
            (held + lent)
            * 3
            * cfg.routed_expert_hidden_size
            * cfg.moe_intermediate_size
            * (4 + setup.dtype.itemsize)
        )

    def sent_bytes(self, setup: Setup, seq_len: int) -> float:
        """There and back in bfloat16, in each of three passes."""
        return (
            (setup.mesh.expert > 1) * 12 * self.cfg.num_experts_per_token * self.cfg.routed_expert_hidden_size
        )

    def trials(self, setup: Setup, rows: int, seq_len: int) -> dict[str, Any]:
        cfg, mesh = self.cfg, setup.mesh
        pairs, own = (
            rows * seq_len // mesh.context * cfg.num_experts_per_token,
            cfg.num_experts // mesh.expert,
        )
        widths = cfg.routed_expert_hidden_size, cfg.moe_intermediate_size
        return {"experts": Experts(pairs, held_experts(own, mesh), tile_size(pairs, own), *widths)}

    def figures(self, stats: Mapping[str, np.ndarray], tokens: int, config: Config) -> dict[str, Any]:
        load_E = stats["load"]
        return {"expert_load": load_E, "idle_experts": (load_E == 0).sum(), "bias_range": stats["bias_range"]}
