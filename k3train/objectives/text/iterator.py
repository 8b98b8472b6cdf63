"""One stage's stored text, of which each host reads ahead the rows that its own devices hold."""

from collections.abc import Callable
from typing import Any

from jax.sharding import NamedSharding
from rich.table import Table

from k3train.core.mesh import BATCH
from k3train.data.batch import Batch
from k3train.execution.model import Model
from k3train.objectives.batches import HostRows
from k3train.objectives.data import BatchIterator, Position
from k3train.objectives.text.dataset import TextDataset
from k3train.objectives.text.evaluation import evaluate


class TextIterator(BatchIterator):
    def __init__(self, dataset: TextDataset, done: int, position: Position, mesh: Any) -> None:
        stage = dataset.config.stage_of(done + 1)
        self._dataset, self._done, self._stream = dataset, done, dataset.stream(done, position)
        self._config, self._corpus = dataset.stages[stage], dataset.corpora[stage]
        cfg = self._config.train
        self._rows = HostRows(NamedSharding(mesh, BATCH), cfg.batch_size, cfg.seq_len)
        self._readers: list[Any] = []
        self.next_batch = self._stream.next_batch

    def take(self, step: int, model: Callable[[], Model]) -> tuple[Any, dict[str, Any]]:
        if not self._readers:
            self._readers = [self._stream.iterate(self.next_batch, rows) for rows in self._rows.slices]
        self.next_batch += 1
        return self._rows.place([self.finished(next(reader)) for reader in self._readers]), {}

    def finished(self, rows: Batch) -> Any:
        """Some of a batch's rows, as the objective takes them."""
        return rows

    def skip(self) -> None:
        self.close()
        self.next_batch += 1

    def position(self) -> dict[str, Any]:
        return self._stream.position(self.next_batch)

    def describe(self, steps_left: int) -> Table:
        self._dataset.warn_of_epochs(self._done, self._stream)
        return self._corpus.describe(self._stream, steps_left)

    def evaluate(self, model: Model) -> dict[str, Any]:
        return evaluate(self._corpus, self._config, model, self._rows)

    def close(self) -> None:
        while self._readers:
            self._readers.pop().close()
