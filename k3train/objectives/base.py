"""What the trainer asks of an objective."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, NamedTuple

from k3train.config.execution import MeshConfig
from k3train.config.schema import Config
from k3train.data.batch import Batch
from k3train.objectives.data import BatchIterator, Dataset, Position
from k3train.objectives.text.dataset import TextDataset
from k3train.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from jax import Array

    from k3train.core.stats import Stats
    from k3train.execution.model import Model


class Term(NamedTuple):
    """`sum(weights * values) / sum(weights)` over the whole batch. `metrics.jsonl` has it under its name."""

    weights_BT: Array
    scale: float = 0.0
    """Its factor in what is minimised; 0 for a figure that is only reported."""


class Objective(abc.ABC):
    """A loss, with its data, its evaluation and the weights that it trains. By default the data are text.

    `terms` and `values` are traced, and see one device's share of a microbatch. A batch is a named tuple of
    arrays `[rows, seq_len, ...]`, among them `inputs`, `targets` and `segment_ids`.
    """

    samples = False
    """Whether the model generates the batches. That may take long, and needs room for a cache."""
    models_on_host = 0
    """Other models, each as large as this one, that it keeps in the hosts' memory."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abc.abstractmethod
    def terms(self, batch: Any, mesh: MeshConfig) -> dict[str, Term]:
        """The means to take. One must be named `loss`: it is the one that is watched for spikes."""

    @abc.abstractmethod
    def values(self, model: Model, batch: Any) -> tuple[dict[str, Array], Stats]:
        """Each term's `[B, T]` values, and the layers' statistics."""

    def trains(self, path: str) -> bool:
        """Whether the Variable at `path` may change. One that may not has no optimiser state."""
        return not path.startswith("mtp.")

    def trained(self, model: Model, by_path: dict[str, Any]) -> dict[str, Any]:
        """Those that neither the objective nor the config keeps as they are."""
        frozen = model.frozen_paths()
        return {path: x for path, x in by_path.items() if self.trains(path) and path not in frozen}

    def has_signal(self, stats: dict[str, Array]) -> Array | bool:
        """Whether the batch has anything to learn from. If not, its step changes nothing."""
        return True

    def dataset(self, tokenizer: Tokenizer, position: Position, init_from: str | None) -> Dataset:
        """Opens and checks all that the run will read."""
        return TextDataset(self.config, tokenizer, position)

    def batches(self, dataset: Any, done: int, position: Position, model: Model) -> BatchIterator:
        """The batches that follow `done` steps. `model` has the mesh and the shapes, but no weights."""
        from k3train.objectives.text.iterator import TextIterator

        return TextIterator(dataset, done, position, model.mesh)

    def evaluate(self, model: Model, batches: BatchIterator) -> dict[str, Any]:
        """Held-out figures, named `eval_...`, for a row of `metrics.jsonl`."""
        return batches.evaluate(model)

    def example_batch(self, text: Batch) -> Any:
        """A NumPy batch of its own kind, made from one of text, to trace, time or check the step with."""
        return text
