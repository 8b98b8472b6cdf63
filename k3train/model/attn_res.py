"""Block Attention Residuals: each sub-layer reads a softmax mix over depth in place of a residual stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.params import vector
from k3train.model.layers import rms_norm
from k3train.ops.buffers import choose
from k3train.ops.matmul import einsum


class Depth(NamedTuple):
    """The sums of the closed blocks, of which the first is the embedding, and that of the open one."""

    bank_NBTD: Array
    partial_BTD: Array

    def with_slots(self, slots: int) -> "Depth":
        padding = [(0, slots - len(self.bank_NBTD)), (0, 0), (0, 0), (0, 0)]
        return Depth(jnp.pad(self.bank_NBTD, padding), self.partial_BTD)

    def closed(self, slot: Array, wanted: Array) -> "Depth":
        """If `wanted`, the open block takes this slot of the bank, and a new one starts from 0."""
        slot_N = wanted & (jnp.arange(len(self.bank_NBTD)) == slot)
        bank = choose(slot_N[:, None, None, None], self.partial_BTD, self.bank_NBTD)
        return Depth(bank, choose(~wanted, self.partial_BTD, 0))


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

    def mix(self, bank_NBTD: Array, partial_BTD: Array, filled_M: Array) -> tuple[Array, Array]:
        """Mixes the `filled` slots and the open block's sum. Also returns the weights `[N + 1, B, T]`."""
        bank, partial = bank_NBTD.astype(jnp.float32), partial_BTD.astype(jnp.float32)
        if self.plain:  # The sum of all is the residual stream.
            shares_M11 = (filled_M / filled_M.sum(dtype=jnp.float32))[:, None, None]
            stream = choose(filled_M[:-1, None, None, None], bank, 0).sum(0) + partial
            return stream.astype(partial_BTD.dtype), shares_M11 * jnp.ones(partial.shape[:2])
        query_D = self.res_proj[...] * self.res_norm[...]

        def logit(x: Array) -> Array:
            return (x * query_D).sum(-1) * jax.lax.rsqrt((x * x).mean(-1) + self.eps)

        logits_MBT = jnp.concatenate([logit(bank), logit(partial)[None]])
        # An empty slot would have logit 0, and so some weight.
        weights_MBT = jax.nn.softmax(jnp.where(filled_M[:, None, None], logits_MBT, -jnp.inf), axis=0)
        mixed = einsum("nbt,nbtd->btd", weights_MBT[:-1], bank) + weights_MBT[-1, ..., None] * partial
        return mixed.astype(partial_BTD.dtype), weights_MBT

    def normalize(self, x_BTD: Array) -> Array:
        return rms_norm(x_BTD, self.norm[...], self.eps)
