"""The draft model in NumPy float64, for one document and one guess at a time."""

import dataclasses

import numpy as np

from k3train.checkpoint.hf.layout import hf_tensors
from k3train.core.params import fill
from k3train.execution.model import Model
from tests import plain_model as plain


class Plain:
    """The model's last layer must have MLA and experts: it lends the MTP layer its released names."""

    def __init__(self, cfg, weights, taps):
        listed = tuple(layer + 1 for layer in cfg.layers_of("mla"))
        self.cfg = dataclasses.replace(cfg, mtp_layers=0, draft=False, full_attn_layers=listed)
        self.weights, self.taps, moved = weights, taps, dict(weights)
        for path, x in weights.items():
            if path.startswith(("mtp.mla.", "mtp.ffn.")):
                stacked = path.replace("mtp.mla", "stack.mla").replace("mtp.ffn", "stack.moe")
                moved[stacked] = np.broadcast_to(x, weights[stacked].shape)
        self.tensors, self.own = (hf_tensors(fill(Model(self.cfg), each)) for each in (weights, moved))

    def _norm(self, x, gain):
        return plain.rms(np.float64(x), self.weights[gain], self.cfg.rms_norm_eps)

    def _block(self, ids, number):
        """A block's sum. With no query, the final mix is the mean of the embedding and the blocks' sums."""
        tensors = {name: x * ("output_attn_res_proj" not in name) for name, x in self.tensors.items()}

        def total(blocks):
            depth = min(blocks * self.cfg.attn_res_block_size, len(self.cfg.layers))
            cut = dataclasses.replace(self.cfg, num_hidden_layers=depth)
            return (blocks + 1) * plain.document_features(cut, tensors, ids)

        return total(number) - total(number - 1)

    def target(self, ids):
        """What the draft reads at each position, and the model's next-token distribution."""
        features = plain.document_features(self.cfg, self.tensors, ids)
        p = plain.softmax(self._norm(features, "read.norm") @ self.weights["lm_head"], -1)
        if self.taps:
            features = (
                np.hstack([*(self._block(ids, tap) for tap in self.taps), features])
                @ self.weights["mtp.fuse"]
            )
        return features, p

    def _layer(self, features, following):
        both = (
            self._norm(self.weights["embed_tokens"][following], "mtp.enorm"),
            self._norm(features, "mtp.hnorm"),
        )
        a, prefix = np.hstack(both) @ self.weights["mtp.eh_proj"], f"model.layers.{len(self.cfg.layers) - 1}."
        for layer, name, kind in ((plain.mla, "mla", "self_attn."), (plain.moe, "ffn", "block_sparse_moe.")):
            a = a + layer(
                self.cfg, plain.under(self.own, prefix + kind), self._norm(a, f"mtp.{name}.read.norm")
            )
        return a

    def draft(self, features, ids):
        """Its distribution for the token after `ids`. Where `features` end, its own outputs go on."""
        while len(features) < len(ids):
            a = self._layer(features, ids[1 : len(features) + 1])
            features = np.vstack([features, a[-1]])
        return plain.softmax(self._norm(features[-1], "mtp.read.norm") @ self.weights["lm_head"], -1)
