"""The multi-token prediction layer: from a feature and the next token, a feature for the token after."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.params import ParamSpec, matrix, param, vector
from k3train.model.attn_res import DepthMix
from k3train.model.mla import MLA
from k3train.model.moe import Dense, MoE
from k3train.ops.elementwise import rms_norm
from k3train.ops.matmul import project


class MTP(nnx.Module):
    """One backbone layer with plain residuals. It shares the model's embedding and head.

    a = [norm(embed(id_{t+1})) ; norm(h_t)] eh_proj,    a += mla(norm(a)),    a += ffn(norm(a))
    """

    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg, width = cfg, cfg.hidden_size
        plain = dataclasses.replace(cfg, attention_residuals=False)
        self.enorm, self.hnorm = (vector(1.0, embed=width) for _ in range(2))
        self.eh_proj = matrix(cfg.initializer_range, inner=2 * width, embed=width)
        self.mla = MLA(plain)
        self.ffn = (MoE if cfg.layers_of("moe") else Dense)(plain)
        self.read = DepthMix(plain)
        if cfg.draft:  # It makes `h` of the model's features with `taps`.
            self.fuse = param(ParamSpec((3 * width, width), ("inner", "embed"), "last", matrix=(-2, -1)))

    @property
    def taps(self) -> tuple[int, ...]:
        """The AttnRes blocks that a draft model reads beside the last mix: K3's are the 1st and the 4th."""
        blocks = self.cfg.num_blocks
        return (1, 4 if blocks >= 4 else min(2, blocks)) if self.cfg.draft else ()

    def join(self, h_BTD: Array, next_BTD: Array) -> Array:
        """`next` is the embedding of the token that follows each feature's."""
        eps = self.cfg.rms_norm_eps
        both = rms_norm(next_BTD, self.enorm[...], eps), rms_norm(h_BTD, self.hnorm[...], eps)
        return project(jnp.concatenate(both, axis=-1), self.eh_proj[...])
