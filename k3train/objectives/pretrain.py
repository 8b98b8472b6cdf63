"""Next-token prediction, and the MTP layer's prediction of the token after that. SFT differs only in data."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.stats import Stats
from k3train.data.batch import Batch
from k3train.execution.model import Model
from k3train.execution.mtp import run_mtp
from k3train.model.setup import Tokens
from k3train.objectives.base import Objective, Term
from k3train.parallel.context import ahead


@dataclasses.dataclass(frozen=True)
class NextToken(Objective):
    mtp_weight: float = 0.0

    def terms(self, batch: Batch, mesh: MeshConfig) -> dict[str, Term]:
        terms = {"loss": Term(batch.weights, 1.0)}
        if self.mtp_weight:
            together_BT = ahead(batch.segment_ids, mesh) == batch.segment_ids
            terms["mtp_loss"] = Term(ahead(batch.weights, mesh) * together_BT, self.mtp_weight)
        return terms

    def values(self, model: Model, batch: Any) -> tuple[dict[str, Array], Stats]:
        x_BTD, seen = model.embed_images(batch)
        features_BTD, stats = model.features(batch.inputs, batch.segment_ids, embedded_BTD=x_BTD)
        losses = {"loss": -model.log_probs(features_BTD, batch.targets)}
        if self.mtp_weight:
            # The target at a document's end is another document's token, which must not steer the routers.
            goes_on_BT = ahead(batch.segment_ids, model.setup.mesh) == batch.segment_ids
            next_BTD = model.embed(batch.targets * goes_on_BT)
            if x_BTD is not None:
                is_image_BT1 = ahead(batch.grids[..., :1], model.setup.mesh) > 0
                next_BTD = jnp.where(is_image_BT1, ahead(x_BTD, model.setup.mesh), next_BTD)
            a_BTD, own, _ = run_mtp(model.mtp, features_BTD, next_BTD, Tokens(batch.segment_ids, model.setup))
            later_BT = ahead(batch.targets, model.setup.mesh)
            losses["mtp_loss"], stats = -model.log_probs(a_BTD, later_BT, model.mtp.read), stats | own
        return losses, stats | seen

    def trains(self, path: str) -> bool:
        return bool(self.mtp_weight) or not path.startswith("mtp.")
