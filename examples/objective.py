"""Adds PaLM's z-loss, `weight * log(Z)^2`, which keeps the softmax's normaliser Z near 1.

k3train train --config smoke --workdir runs/z_loss --config.objective=examples/objective.py:ZLoss \
    --config.objective_options.weight=1e-3
"""

import jax
import jax.numpy as jnp

import k3train


class ZLoss(k3train.NextToken):
    """The data, the evaluation and the MTP layer's loss are those of `NextToken`."""

    def __init__(self, config, weight=1e-4):
        super().__init__(config)
        self.weight = weight

    def terms(self, batch, mesh):
        """Each term is a weighted mean over the whole batch's tokens, and a field of `metrics.jsonl`."""
        return super().terms(batch, mesh) | {"z_loss": k3train.Term(batch.weights, scale=self.weight)}

    def score(self, model, features_BTD, batch):
        """Each term's value for each token. The logits exist only for one chunk of S tokens at a time."""

        def from_logits(logits_SV, targets_S):
            log_z_S = jax.nn.logsumexp(logits_SV, axis=-1)
            chosen_S = jnp.take_along_axis(logits_SV, targets_S[:, None], axis=-1)[:, 0]
            return {"loss": log_z_S - chosen_S, "z_loss": log_z_S**2}

        return model.reduce_logits(from_logits, features_BTD, batch.targets)
