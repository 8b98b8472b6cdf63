"""An objective's data: opened once with no device, then read a batch at a time."""

import abc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rich.table import Table

if TYPE_CHECKING:
    from k3train.config.schema import Config
    from k3train.execution.model import Model

Position = dict[str, Any] | None
"""What `BatchIterator.position` gave for the checkpoint that the run goes on from. None in a new run."""


class Dataset(abc.ABC):
    """Opening one raises `InputError` for bad data. It needs no JAX, so that the refusal comes at once."""

    @property
    @abc.abstractmethod
    def content(self) -> dict[str, str]:
        """A fingerprint of each part, on which all hosts must agree."""

    @abc.abstractmethod
    def preview(self, stage: int, done: int, position: Position) -> Table:
        """What `train --check` shows of a stage, in a run that has taken `done` steps."""

    def epoch_tokens(self) -> int | None:
        """The positions, padding included, of one pass over it. With none, `train.epochs` is refused."""
        return None

    def lasting(self, config: "Config") -> None:
        """Called with the run's config, once `train.epochs` has become steps."""
        return None

    def can_evaluate(self) -> bool:
        return True

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        """Config keys that have no effect on these data, each with the reason."""
        yield from ()


class BatchIterator(abc.ABC):
    """One stage's batches. Every host has one, and makes the same calls."""

    next_batch: int
    """Counted from 0 over the whole run, skipped ones included."""
    optimizer_folder: str | None = None
    """Where the optimiser's state waits during `take`, if not in memory."""
    lent_bytes = 0
    """For each device, the host memory that this leaves to `take`."""

    @abc.abstractmethod
    def take(self, step: int, model: Callable[[], "Model"]) -> tuple[Any, dict[str, Any]]:
        """The next batch, on the mesh or whole in NumPy, and its figures. `model()` is the present model."""

    @abc.abstractmethod
    def skip(self) -> None:
        """Leaves out the next batch, as a rollback decided."""

    @abc.abstractmethod
    def position(self) -> dict[str, Any]:
        """All that a checkpoint must hold for the same batches to follow, as JSON."""

    @abc.abstractmethod
    def describe(self, steps_left: int) -> Table:
        """The table that a run opens with."""

    @abc.abstractmethod
    def evaluate(self, model: "Model") -> dict[str, Any]:
        """The figures of the held-out data."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends its threads and processes."""
