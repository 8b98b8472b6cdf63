"""What the training step asks of an objective."""

import abc
from typing import Any, NamedTuple

from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.stats import Stats
from k3train.data.batch import Batch
from k3train.execution.model import Model


class Term(NamedTuple):
    """A mean over the whole batch's tokens. It goes into `metrics.jsonl` under its name."""

    weights_BT: Array
    scale: float = 0.0
    """Its factor in what is minimised; 0 for a figure that is only reported."""


class Objective(abc.ABC):
    """Its methods see one device's share of the rows. One term must be `loss`, the next-token loss."""

    batch_type: Any = Batch
    """Fields after those of a `Batch` are float32 `[rows, seq_len]`."""

    @abc.abstractmethod
    def terms(self, batch: Any, mesh: MeshConfig) -> dict[str, Term]: ...

    @abc.abstractmethod
    def values(self, model: Model, batch: Any) -> tuple[dict[str, Array], Stats]:
        """Each term's `[B, T]` values, and the layers' statistics."""

    @abc.abstractmethod
    def trains(self, path: str) -> bool:
        """Whether the Variable at `path` may change."""

    def teaches(self, stats: dict[str, Array]) -> Array | bool:
        """Whether the batch has anything to learn from. If not, its step changes nothing."""
        return True

    def stand_in(self, text: Batch) -> Any:
        """A batch of its own kind from a batch of text, for timing and checking the step alone."""
        return text

    def trained(self, by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: x for path, x in by_path.items() if self.trains(path)}
