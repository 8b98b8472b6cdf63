"""Sliding-window attention in place of some layers' KDA or MLA.

k3train train --config tiny --workdir runs/window --config.model.sublayers='[
    {code: "examples/mixer.py:SlidingWindow", layers: [2, 3], options: {window: 32}}]'
k3train generate runs/window --trust-code --prompt 'def main('
"""

import jax
import jax.numpy as jnp

from k3train.layers import Cache, Sublayer, einsum, matrix, project


class SlidingWindow(Sublayer):
    """o_t = Σ_{t - window < s ≤ t} softmax_s(q_t · k_s / sqrt(K)) v_s"""

    def __init__(self, cfg, window=64, heads=4):
        super().__init__(cfg)
        self.window, self.heads, self.size = window, heads, cfg.hidden_size // heads
        std, width = cfg.initializer_range, cfg.hidden_size
        self.q_proj = matrix(std, embed=width, heads=heads, channel=self.size)
        self.kv_proj = matrix(std, embed=width, heads=2 * heads, channel=self.size)
        self.o_proj = matrix(std, inner=heads * self.size, embed=width)

    def attend(self, x_BTD, kv_BSHK, tokens, allowed_BTS):
        q_BTHK, (k_BSHK, v_BSHK) = project(x_BTD, self.q_proj[...]), jnp.split(kv_BSHK, 2, axis=2)
        distance_BTS = tokens.positions_BT[..., None] - jnp.arange(kv_BSHK.shape[1])
        visible_BTS = allowed_BTS & (distance_BTS >= 0) & (distance_BTS < self.window)
        logits_BHTS = einsum("bthk,bshk->bhts", q_BTHK, k_BSHK, x_BTD.dtype) * self.size**-0.5
        p_BHTS = jax.nn.softmax(jnp.where(visible_BTS[:, None], logits_BHTS, -1e30))
        o_BTHK = einsum("bhts,bshk->bthk", p_BHTS, v_BSHK, x_BTD.dtype).astype(x_BTD.dtype)
        return project(o_BTHK.reshape(*x_BTD.shape[:2], -1), self.o_proj[...])

    def __call__(self, x_BTD, tokens):
        same_document_BTS = tokens.segment_ids_BT[:, :, None] == tokens.segment_ids_BT[:, None]
        return self.attend(x_BTD, project(x_BTD, self.kv_proj[...]), tokens, same_document_BTS), {}

    def empty_cache(self, rows, capacity, dtype):
        return Cache(entries=jnp.zeros((rows, capacity, 2 * self.heads, self.size), dtype))

    def decode(self, x_BTD, tokens, cache):
        kv_BSHK = tokens.write(cache.entries, project(x_BTD, self.kv_proj[...]))
        return self.attend(x_BTD, kv_BSHK, tokens, True), Cache(entries=kv_BSHK)

    def flops(self, seq_len):
        keys = min(self.window, seq_len)
        return 4 * self.heads * self.size * keys * (1 - keys / (2 * seq_len))

    def saved_bytes(self, setup, seq_len):
        """q, k, v and o; and in float32 the logits of a whole row, as the window is only a mask here."""
        return self.heads * (4 * self.size * setup.dtype.itemsize + 8 * seq_len)
