"""Block Attention Residuals: each sub-layer reads a softmax mix over depth in place of a residual stream."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.params import vector
from k3train.ops.blocks import block_at, with_block
from k3train.ops.buffers import choose
from k3train.ops.depth_mix.api import depth_mix
from k3train.ops.elementwise import rms_norm


class Depth(NamedTuple):
    """The sums of the closed blocks, of which the first is the embedding, and that of the open one."""

    bank_NBTD: Array
    partial_BTD: Array

    def with_slots(self, slots: int) -> "Depth":
        padding = [(0, slots - len(self.bank_NBTD)), (0, 0), (0, 0), (0, 0)]
        return Depth(jnp.pad(self.bank_NBTD, padding), self.partial_BTD)

    def closed(self, slot: Array, wanted: Array) -> "Depth":
        """If `wanted`, the open block takes this slot, which must exist, and a new one starts from 0."""
        bank, partial = self
        bank = with_block(bank, slot, choose(wanted, partial, block_at(bank, slot)))
        return Depth(bank, choose(~wanted, partial, 0))


class DepthMix(nnx.Module):
    """One mixing site, with a learned query `w`, and the norm that follows it.

    mix(b_0, ..., b_n) = Σ_i α_i b_i,    α = softmax_i(w · rms_norm(b_i))
    """

    def __init__(self, cfg: ModelConfig) -> None:
        self.eps, self.plain = cfg.rms_norm_eps, not cfg.attention_residuals
        if not self.plain:
            self.res_proj = vector(0.0, embed=cfg.hidden_size)
            self.res_norm = vector(1.0, embed=cfg.hidden_size)
        self.norm = vector(1.0, embed=cfg.hidden_size)

    def mix(
        self, bank_NBTD: Array, partial_BTD: Array, filled_M: Array, impl: str = "xla"
    ) -> tuple[Array, Array]:
        """Mixes the `filled` slots and the open block's sum. Also returns the weights `[N + 1, B, T]`."""
        if not self.plain:
            query_D = self.res_proj[...] * self.res_norm[...]
            return depth_mix(bank_NBTD, partial_BTD, query_D, filled_M, self.eps, impl=impl)
        # The sum of all is the residual stream.
        shares_M11 = (filled_M / filled_M.sum(dtype=jnp.float32))[:, None, None]
        stream = (
            choose(filled_M[:-1, None, None, None], bank_NBTD.astype(jnp.float32), 0).sum(0) + partial_BTD
        )
        return stream.astype(partial_BTD.dtype), shares_M11 * jnp.ones(partial_BTD.shape[:2])

    def normalize(self, x_BTD: Array) -> Array:
        return rms_norm(x_BTD, self.norm[...], self.eps)
