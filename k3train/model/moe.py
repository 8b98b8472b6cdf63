"""The feed-forward sub-layers: Stable Latent MoE, and the dense one of the first layers."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from k3train.config.model import ModelConfig
from k3train.core.params import ParamSpec, RouterBias, matrix, param, vector
from k3train.core.stats import Stats, Sum
from k3train.execution.remat import ROUTES
from k3train.model.attn_res import DepthMix
from k3train.model.layers import FeedForward, rms_norm, situ_glu
from k3train.model.setup import Tokens
from k3train.ops import mx, routing
from k3train.ops.matmul import einsum, project
from k3train.parallel.expert import run_experts


class Dense(nnx.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        self.read = DepthMix(cfg)
        self.mlp = FeedForward(cfg, cfg.intermediate_size)

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        return self.mlp(x_BTD), {}


class MoE(nnx.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg, std = cfg, cfg.initializer_range
        width, experts = cfg.hidden_size, cfg.num_experts
        latent, inner = cfg.routed_expert_hidden_size, cfg.moe_intermediate_size
        self.read = DepthMix(cfg)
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
        experts_SK = checkpoint_name(experts_SK, ROUTES)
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
