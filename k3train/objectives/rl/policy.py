"""The objectives that train on the model's own responses: RL, and on-policy distillation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epy

from k3train.config.execution import MeshConfig
from k3train.config.posttrain import RlConfig
from k3train.config.schema import Config
from k3train.data.batch import Batch
from k3train.objectives.base import Objective, Term
from k3train.objectives.data import BatchIterator, Position
from k3train.objectives.rl.tasks import PromptSet
from k3train.tokenizers.base import Tokenizer

with epy.lazy_imports():
    import jax
    import jax.numpy as jnp

    from k3train.objectives.rl import iterator, responses

if TYPE_CHECKING:
    from jax import Array

    from k3train.core.stats import Stats
    from k3train.execution.model import Model


def policy_losses(cfg: RlConfig, log_ratio: Array, advantage: Array) -> Array:
    """Unlike PPO's, the gradient is cut on both sides of the interval whatever the advantage's sign."""
    ratio = jnp.exp(jnp.clip(log_ratio, math.log(cfg.ratio_low), math.log(cfg.ratio_high)))
    return cfg.ratio_penalty * log_ratio**2 - ratio * advantage


class Policy(Objective):
    """A clipped policy gradient, where a token's advantage is its response's reward less its group's mean."""

    samples = True
    reported: tuple[str, ...] = ("loss", "log_ratio", "masked", "with_advantage")

    def advantages(self, log_probs_BT: Array, batch: responses.Responses) -> tuple[Array, dict[str, Array]]:
        """With the values of any terms that they came from."""
        return batch.signal, {}

    def terms(self, batch: responses.Responses, mesh: MeshConfig) -> dict[str, Term]:
        return {"policy_loss": Term(batch.weights, 1.0)} | dict.fromkeys(self.reported, Term(batch.weights))

    def values(self, model: Model, batch: responses.Responses) -> tuple[dict[str, Array], Stats]:
        x_BTD, seen = model.embed_images(batch)
        features_BTD, stats = model.features(batch.inputs, batch.segment_ids, embedded_BTD=x_BTD)
        cfg, log_probs_BT = self.config.rl, model.log_probs(features_BTD, batch.targets)
        log_ratio_BT = log_probs_BT - batch.old_log_probs
        advantage_BT, found = self.advantages(log_probs_BT, batch)
        return found | {
            "policy_loss": policy_losses(cfg, log_ratio_BT, advantage_BT),
            "loss": -log_probs_BT,
            "log_ratio": jnp.abs(log_ratio_BT),
            "masked": (log_ratio_BT < math.log(cfg.ratio_low)) | (log_ratio_BT > math.log(cfg.ratio_high)),
            "with_advantage": jnp.abs(advantage_BT) > responses.NO_ADVANTAGE,
        }, stats | seen

    def trains(self, path: str) -> bool:
        tower = ("vision.",) * self.config.rl.images
        return path.startswith(("stack.", "read.", "embed_tokens", "lm_head", *tower))

    def has_signal(self, stats: dict[str, Array]) -> Array:
        # Muon and Adam would scale what is left, which is rounding, up to a whole step.
        return stats["terms.with_advantage"] != 0

    def dataset(self, tokenizer: Tokenizer, position: Position, init_from: str | None) -> PromptSet:
        return PromptSet(self.config, tokenizer, init_from)

    def batches(self, dataset: Any, done: int, position: Position, model: Model) -> BatchIterator:
        return iterator.RolloutIterator(dataset, position, model)

    def example_batch(self, text: Batch) -> responses.Responses:
        """As if a fresh model had sampled the text, to mixed effect."""
        old_log_probs = np.full(text.weights.shape, -math.log(self.config.model.vocab_size), np.float32)
        signal = np.cos(text.targets, dtype=np.float32)
        return responses.responses_of(text if self.config.rl.images else text[:4], old_log_probs, signal)


class Distillation(Policy):
    """A token's advantage is its log-probability under the teacher less that under the student, clipped."""

    reported = (*Policy.reported, "teacher_kl")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.models_on_host = len({x.path for x in config.distill.teachers}) * config.distill.keep_on_host

    def advantages(self, log_probs_BT: Array, batch: responses.Responses) -> tuple[Array, dict[str, Array]]:
        kl_BT, limit = jax.lax.stop_gradient(log_probs_BT - batch.signal), self.config.distill.reward_limit
        return jnp.clip(-kl_BT, -limit, limit), {"teacher_kl": kl_BT}

    def example_batch(self, text: Batch) -> responses.Responses:
        batch = super().example_batch(text)
        return batch._replace(signal=batch.signal + batch.old_log_probs)
