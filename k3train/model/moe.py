"""The feed-forward sub-layers: Stable Latent MoE, and the dense one of the first layers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.params import ParamSpec, RouterBias, matrix, param, vector
from k3train.core.stats import Stats, Sum
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import TokenwiseSublayer
from k3train.ops import mx, routing
from k3train.ops.buffers import ALWAYS_SAVED, COSTLY, saved_as
from k3train.ops.elementwise import rms_norm
from k3train.ops.grouped_matmul.tiles import tile_size
from k3train.ops.grouped_matmul.trial import Experts, ExpertsNetwork, ExpertsSums
from k3train.ops.matmul import precise_project, project
from k3train.ops.situ import SituGlu
from k3train.parallel.expert import dispatch_of, held_experts, run_experts
from k3train.parallel.gathered import loans_of
from k3train.parallel.links import hops, sent_along
from k3train.parallel.moonep import most_loans
from k3train.parallel.weights import wire_type


def _network(cfg: ModelConfig, narrow: Callable[[Array], Array] | None = None) -> SituGlu:
    return SituGlu(cfg.activation_situ_beta, cfg.activation_situ_linear_beta, narrow)


class FeedForward(nnx.Module):
    takes_folded = "gate_proj", "up_proj", "down_proj"

    def __init__(self, cfg: ModelConfig, inner: int) -> None:
        self.cfg, std = cfg, cfg.initializer_range
        self.gate_proj = matrix(std, embed=cfg.hidden_size, inner=inner)
        self.up_proj = matrix(std, embed=cfg.hidden_size, inner=inner)
        self.down_proj = matrix(std, inner=inner, embed=cfg.hidden_size)

    def __call__(self, x_BTD: Array) -> Array:
        return _network(self.cfg)(x_BTD, (self.gate_proj[...], self.up_proj[...], self.down_proj[...]))


class Dense(TokenwiseSublayer):
    """One `SituGlu` at the model's width."""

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

    Each expert is a `SituGlu`. Quantile Balancing sets the bias, and no token is dropped.
    """

    takes_folded = "w1", "w2", "w3", "routed_expert_down_proj", "routed_expert_up_proj"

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
        logits_SE = precise_project(x_SD, self.gate[...])
        scores_SE = jax.nn.sigmoid(logits_SE)
        experts_SK, cutoff_S = routing.choose_experts(scores_SE, bias_E, cfg.num_experts_per_token)
        # A recomputed score may round differently, and the gradient must follow the route taken.
        experts_SK = saved_as(ALWAYS_SAVED, experts_SK)
        chosen_SK = jax.nn.sigmoid(
            saved_as(ALWAYS_SAVED, jnp.take_along_axis(logits_SE, experts_SK, axis=-1))
        )
        stats: Stats = {"load": Sum(routing.count_by_expert(experts_SK, cfg.num_experts, real_S[:, None]))}
        if bins := tokens.setup.balance_bins:
            stats["histogram"] = Sum(routing.bias_histogram(scores_SE, cutoff_S, bias_E, real_S, bins))
        return experts_SK, routing.routing_weights(chosen_SK, cfg.routed_scaling_factor), stats

    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        cfg, x_SD = self.cfg, x_BTD.reshape(-1, x_BTD.shape[-1])
        experts_SK, weights_SK, stats = self.route(x_SD, tokens)
        latent_SL, narrow = project(x_SD, self.routed_expert_down_proj[...]), None
        if qat := tokens.setup.qat:
            narrow = functools.partial(mx.fake_quantize, element=mx.FP8, rule=qat.activation_rule)
        routed_SL = run_experts(
            narrow(latent_SL) if narrow else latent_SL,
            weights_SK,
            experts_SK,
            tokens.real_BT.ravel(),
            (self.w1[...], self.w3[...], self.w2[...]),
            _network(cfg, narrow),
            tokens.setup.mesh,
            tokens.setup.platform,
            tokens.setup.compute.experts,
        )
        routed_SL = rms_norm(saved_as(COSTLY, routed_SL), self.routed_expert_norm[...], cfg.rms_norm_eps)
        y_SD = project(routed_SL, self.routed_expert_up_proj[...])
        if cfg.num_shared_experts:
            y_SD += self.shared_experts(x_SD)
        return y_SD.reshape(x_BTD.shape), stats

    def saved_bytes(self, setup: Setup, seq_len: int) -> float:
        cfg, mesh, pairs = self.cfg, setup.mesh, self.cfg.num_experts_per_token
        if dispatch_of(mesh) == "plain":
            pairs = mesh.expert * min(pairs, cfg.num_experts // mesh.expert)
        latent, inner = cfg.routed_expert_hidden_size, cfg.moe_intermediate_size
        gathered = 2 * mesh.expert * latent * (dispatch_of(mesh) == "gather")
        values = 1.1 * pairs * (3 * latent + 4 * inner) + 4 * cfg.num_shared_experts * inner + gathered
        return values * setup.dtype.itemsize

    def kept_bytes(self, setup: Setup) -> float:
        return self.cfg.routed_expert_hidden_size * setup.dtype.itemsize

    def workspace_bytes(self, setup: Setup, rows: int, seq_len: int) -> float:
        """The experts that it borrows and lends, with their gradients."""
        cfg, own = self.cfg, self.cfg.num_experts // setup.mesh.expert
        held = held_experts(own, setup.mesh)
        lent = most_loans(own, setup.mesh.expert) / 3 if dispatch_of(setup.mesh) == "moonep" else 0
        expert = 3 * cfg.routed_expert_hidden_size * cfg.moe_intermediate_size
        return (held - own + lent) * expert * (4 + setup.dtype.itemsize)

    def sent_bytes(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        cfg, mesh, width, tokens = self.cfg, setup.mesh, setup.dtype.itemsize, rows * seq_len
        own, k, passes = cfg.num_experts // mesh.expert, cfg.num_experts_per_token, setup.passes
        # Rows go out and come back in each pass, but a recomputation needs no result unless remat is full.
        row = (passes + 2 + (setup.compute.remat == "full")) * cfg.routed_expert_hidden_size * width
        expert = 3 * cfg.routed_expert_hidden_size * cfg.moe_intermediate_size
        if dispatch_of(mesh) == "gather":
            both, wire = hops(mesh, ("expert",)), wire_type(None, mesh, setup.dtype).itemsize
            lent = loans_of(own, mesh) * expert * ((passes - 1) * width + wire) * (both.near.size - 1)
            return both.sent(tokens / mesh.context * (row + (2 * passes - 1) * 4 * k)) + {"near": lent}
        # Under MoonEP, two borrowed experts are usual.
        lent = min(held_experts(own, mesh) - own, 2) * expert * ((passes - 1) * width + 4)
        return sent_along(mesh, ("expert",), all_to_all=tokens / mesh.context * k * (row + 4 * passes) + lent)

    def overhead(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        """Borrowing copies experts and their gradients. The number of passes is fitted."""
        return {"memory": 12 * self.workspace_bytes(setup, rows, seq_len)}

    def trials(self, setup: Setup, rows: int, seq_len: int) -> dict[str, Any]:
        cfg, mesh = self.cfg, setup.mesh
        tokens, k, own = (
            rows * seq_len // mesh.context,
            cfg.num_experts_per_token,
            cfg.num_experts // mesh.expert,
        )
        held, tile, latent = (
            held_experts(own, mesh),
            tile_size(tokens * k, own),
            cfg.routed_expert_hidden_size,
        )
        sizes = tokens * k, held, tile, latent, cfg.moe_intermediate_size
        found: list[Any] = [Experts(*sizes), ExpertsNetwork(*sizes)]
        if dispatch_of(mesh) == "gather":
            found.append(ExpertsSums(tokens * mesh.expert, k, mesh.expert, held, tile, latent))
        return {trial.op: trial for trial in found}

    def figures(self, stats: Mapping[str, np.ndarray], tokens: int, config: Config) -> dict[str, Any]:
        load_E = stats["load"]
        return {"expert_load": load_E, "idle_experts": (load_E == 0).sum(), "bias_range": stats["bias_range"]}
