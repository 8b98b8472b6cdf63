"""Next-token prediction, and the MTP layer's prediction of the token after that. SFT differs only in data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from etils import epy

from k3train.config.execution import MeshConfig
from k3train.data.batch import Batch
from k3train.objectives.base import Objective, Term

with epy.lazy_imports():
    import jax.numpy as jnp

    from k3train.execution import mtp
    from k3train.model import setup
    from k3train.parallel import context

if TYPE_CHECKING:
    from jax import Array

    from k3train.core.stats import Stats
    from k3train.execution.model import Model


class NextToken(Objective):
    """The cross-entropy of the next token. For another loss on the logits, override `terms` and `score`."""

    @property
    def mtp_weight(self) -> float:
        return self.config.train.mtp_weight * self.config.model.mtp_layers

    def terms(self, batch: Batch, mesh: MeshConfig) -> dict[str, Term]:
        terms = {"loss": Term(batch.weights, 1.0)}
        if self.mtp_weight:
            together_BT = context.ahead(batch.segment_ids, mesh) == batch.segment_ids
            terms["mtp_loss"] = Term(context.ahead(batch.weights, mesh) * together_BT, self.mtp_weight)
        return terms

    def score(self, model: Model, features_BTD: Array, batch: Any) -> dict[str, Array]:
        """The values of the terms that come from the stack's output."""
        return {"loss": -model.log_probs(features_BTD, batch.targets)}

    def values(self, model: Model, batch: Any) -> tuple[dict[str, Array], Stats]:
        x_BTD, seen = model.embed_images(batch)
        features_BTD, stats = model.features(batch.inputs, batch.segment_ids, embedded_BTD=x_BTD)
        losses, mesh = self.score(model, features_BTD, batch), model.setup.mesh
        if self.mtp_weight:
            # The target at a document's end is another document's token, which must not steer the routers.
            goes_on_BT = context.ahead(batch.segment_ids, mesh) == batch.segment_ids
            next_BTD = model.embed(batch.targets * goes_on_BT)
            if x_BTD is not None:
                is_image_BT1 = context.ahead(batch.grids[..., :1], mesh) > 0
                next_BTD = jnp.where(is_image_BT1, context.ahead(x_BTD, mesh), next_BTD)
            tokens = setup.Tokens(batch.segment_ids, model.setup)
            a_BTD, own, _ = mtp.run_mtp(model.mtp, features_BTD, next_BTD, tokens)
            later_BT = context.ahead(batch.targets, mesh)
            losses["mtp_loss"], stats = -model.log_probs(a_BTD, later_BT, model.mtp.read), stats | own
        return losses, stats | seen

    def trains(self, path: str) -> bool:
        return bool(self.mtp_weight) or super().trains(path)
