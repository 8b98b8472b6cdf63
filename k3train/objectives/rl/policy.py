"""The policy objective of RL, and of on-policy distillation."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.config.posttrain import RlConfig
from k3train.core.stats import Stats
from k3train.data.batch import Batch
from k3train.execution.model import Model
from k3train.objectives.base import Objective, Term

# Equal rewards less their mean leave less than this.
NO_ADVANTAGE = 1e-9


class Responses(NamedTuple):
    """A `Batch` of one response a row, whose weights mark the targets that the policy sampled."""

    inputs: Any
    targets: Any
    segment_ids: Any
    weights: Any
    old_log_probs: Any
    """Of each target, under the weights that sampled it."""
    signal: Any
    """For RL, the response's advantage. For distillation, the teacher's log-probability of the target."""


def policy_losses(cfg: RlConfig, log_ratio: Array, advantage: Array) -> Array:
    """Unlike PPO's, the gradient is cut on both sides of the interval whatever the advantage's sign."""
    ratio = jnp.exp(jnp.clip(log_ratio, math.log(cfg.ratio_low), math.log(cfg.ratio_high)))
    return cfg.ratio_penalty * log_ratio**2 - ratio * advantage


@dataclasses.dataclass(frozen=True)
class Policy(Objective):
    cfg: RlConfig
    vocab_size: int
    reward_limit: float | None = None
    """Set for distillation."""

    batch_type = Responses

    def terms(self, batch: Responses, mesh: MeshConfig) -> dict[str, Term]:
        reported = ["loss", "log_ratio", "masked", "with_advantage"] + ["teacher_kl"] * (
            self.reward_limit is not None
        )
        return {"policy_loss": Term(batch.weights, 1.0)} | dict.fromkeys(reported, Term(batch.weights))

    def values(self, model: Model, batch: Responses) -> tuple[dict[str, Array], Stats]:
        features_BTD, stats = model.features(batch.inputs, batch.segment_ids)
        log_probs_BT = model.log_probs(features_BTD, batch.targets)
        log_ratio_BT, advantage_BT = log_probs_BT - batch.old_log_probs, batch.signal
        outside_BT = (log_ratio_BT < math.log(self.cfg.ratio_low)) | (
            log_ratio_BT > math.log(self.cfg.ratio_high)
        )
        found = {"loss": -log_probs_BT, "log_ratio": jnp.abs(log_ratio_BT), "masked": outside_BT}
        if self.reward_limit is not None:
            found["teacher_kl"] = jax.lax.stop_gradient(log_probs_BT - batch.signal)
            advantage_BT = jnp.clip(-found["teacher_kl"], -self.reward_limit, self.reward_limit)
        found["with_advantage"] = jnp.abs(advantage_BT) > NO_ADVANTAGE
        return found | {"policy_loss": policy_losses(self.cfg, log_ratio_BT, advantage_BT)}, stats

    def teaches(self, stats: dict[str, Array]) -> Array:
        # Muon and Adam would scale what is left, which is rounding, up to a whole step.
        return stats["terms.with_advantage"] != 0

    def stand_in(self, text: Batch) -> Responses:
        """As if a fresh model had sampled the text, to mixed effect."""
        old_log_probs = np.full(text.weights.shape, -math.log(self.vocab_size), np.float32)
        signal = np.cos(text.targets, dtype=np.float32) + old_log_probs * (self.reward_limit is not None)
        return Responses(*text[:4], old_log_probs, signal)

    def trains(self, path: str) -> bool:
        return path.startswith(("stack.", "read.", "embed_tokens", "lm_head"))
