"""The multi-token prediction layer: from a feature and the next token, a feature for the token after."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.params import ParamSpec, matrix, param, vector
from k3train.core.stats import Stats
from k3train.execution.remat import rematerialized
from k3train.model.attn_res import DepthMix
from k3train.model.layers import rms_norm
from k3train.model.mla import MLA
from k3train.model.moe import Dense, MoE
from k3train.model.setup import Setup, Tokens
from k3train.ops.matmul import project
from k3train.parallel.weights import gather_weights


def residual(a_BTD: Array, module: Any, tokens: Tokens) -> tuple[Array, Stats]:
    module = gather_weights(module, tokens.setup.mesh, tokens.setup.dtype)
    y_BTD, stats = module(module.read.normalize(a_BTD), tokens)
    return a_BTD + y_BTD, jax.lax.stop_gradient(stats)


class MTP(nnx.Module):
    """One backbone layer with plain residuals. It shares the model's embedding and head."""

    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg, width = cfg, cfg.hidden_size
        plain = dataclasses.replace(cfg, attention_residuals=False)
        self.enorm, self.hnorm = (vector(1.0, embed=width) for _ in range(2))
        self.eh_proj = matrix(cfg.initializer_range, inner=2 * width, embed=width)
        self.mla = MLA(plain)
        self.ffn = (MoE if cfg.layers_of("moe") else Dense)(plain)
        self.read = DepthMix(plain)
        if cfg.draft:
            self.fuse = param(ParamSpec((3 * width, width), ("inner", "embed"), "last", matrix=(-2, -1)))

    @property
    def taps(self) -> tuple[int, ...]:
        """The AttnRes blocks that a draft model reads beside the last mix: K3's are the 1st and the 4th."""
        blocks = self.cfg.num_blocks
        return (1, 4 if blocks >= 4 else min(2, blocks)) if self.cfg.draft else ()

    def fused(self, features_BTD: Array, setup: Setup) -> Array:
        """The layer's input, from the model's features with `taps`."""
        if not self.cfg.draft:
            return features_BTD
        return project(features_BTD, gather_weights(self.fuse, setup.mesh, setup.dtype)[...])

    def join(self, features_BTD: Array, next_BTD: Array, tokens: Tokens) -> Array:
        """`next` is the embedding of the token that follows each feature's."""
        own = self.enorm, self.hnorm, self.eh_proj
        enorm, hnorm, eh_proj = gather_weights(own, tokens.setup.mesh, tokens.setup.dtype)
        eps = self.cfg.rms_norm_eps
        both = rms_norm(next_BTD, enorm[...], eps), rms_norm(features_BTD, hnorm[...], eps)
        return project(jnp.concatenate(both, axis=-1), eh_proj[...])

    def __call__(self, features_BTD: Array, next_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        """Its feature before `read`'s norm, and statistics under their modules' paths."""
        a_BTD, stats = self.join(features_BTD, next_BTD, tokens), Stats()
        for name in ("mla", "ffn"):
            a_BTD, own = rematerialized(residual, tokens.setup.compute)(a_BTD, getattr(self, name), tokens)
            stats |= {f"mtp.{name}.{figure}": x for figure, x in own.items()}
        return a_BTD, stats
