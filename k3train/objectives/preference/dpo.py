"""DPO. A pair shares a row: its chosen side is an odd segment, and its rejected one the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epy

from k3train.config.execution import MeshConfig
from k3train.data.batch import Batch
from k3train.errors import InputError
from k3train.objectives.base import Objective, Term
from k3train.objectives.data import BatchIterator, Position
from k3train.objectives.text.dataset import TextDataset
from k3train.tokenizers.base import Tokenizer

with epy.lazy_imports():
    import jax
    import jax.numpy as jnp

    from k3train.model import tuning
    from k3train.objectives.preference import iterator, pairs

if TYPE_CHECKING:
    from jax import Array

    from k3train.core.stats import Stats
    from k3train.execution.model import Model

# In nats. Two passes of the same model differ by less.
_TIE = 1e-3


def dpo_values(beta: float, chosen: Array, rejected: Array) -> dict[str, Array]:
    """From each side's log-probability less the reference's. A tie is half right."""
    margin, gap = beta * (chosen - rejected), jax.lax.stop_gradient(chosen - rejected)
    return {
        "loss": -jax.nn.log_sigmoid(margin),
        "preference_accuracy": jnp.where(jnp.abs(gap) < _TIE, 0.5, gap > 0),
        "chosen_reward": beta * chosen,
        "rejected_reward": beta * rejected,
    }


class PairDataset(TextDataset):
    init_from: str


class Dpo(Objective):
    """The mean over pairs of  -log σ(β (log π(y⁺) / π_ref(y⁺) - log π(y⁻) / π_ref(y⁻)))."""

    @property
    def has_reference(self) -> bool:
        """Whether the model is the reference once its adapters are off."""
        return bool(self.config.lora.rank) and not self.config.lora.whole

    def terms(self, batch: pairs.Pairs, mesh: MeshConfig) -> dict[str, Term]:
        reported = ("preference_accuracy", "chosen_reward", "rejected_reward")
        return {"loss": Term(batch.starts, 1.0)} | dict.fromkeys(reported, Term(batch.starts))

    def values(self, model: Model, batch: pairs.Pairs) -> tuple[dict[str, Array], Stats]:
        def log_probs(model: Model) -> tuple[Array, Stats]:
            features_BTD, stats = model.features(batch.inputs, batch.segment_ids)
            return model.log_probs(features_BTD, batch.targets), stats

        own_BT, stats = log_probs(model)
        reference_BT = log_probs(tuning.without_adapters(model))[0] if self.has_reference else batch.reference
        ratios_BT = jnp.where(batch.weights > 0, own_BT - reference_BT, 0)
        sides = pairs.sums_by_side(ratios_BT, batch.segment_ids, model.setup.mesh)
        return dpo_values(self.config.dpo.beta, *sides), stats

    def trains(self, path: str) -> bool:
        return not path.startswith(("mtp.", "vision."))

    def dataset(self, tokenizer: Tokenizer, position: Position, init_from: str | None) -> PairDataset:
        if init_from is None:
            raise InputError("objective: dpo needs --init-from, whose model is also the reference.")
        dataset = PairDataset(self.config, tokenizer, position)
        dataset.init_from = init_from
        return dataset

    def batches(self, dataset: Any, done: int, position: Position, model: Model) -> BatchIterator:
        return iterator.PairIterator(self, dataset, done, position, model, self.has_reference)

    def example_batch(self, text: Batch) -> pairs.Pairs:
        return pairs.as_pairs(text, np.zeros_like(text.weights))
