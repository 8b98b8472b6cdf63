"""One stage's preference pairs, with the reference's log-probabilities; and their evaluation."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from k3train.core.mesh import BATCH, active
from k3train.core.stats import Stats, Sum, all_reduce, unwrap
from k3train.data.batch import Batch
from k3train.data.loader.stream import EvalBatches
from k3train.execution.model import Model, on_shards
from k3train.objectives.base import Objective
from k3train.objectives.batches import accumulate
from k3train.objectives.data import Position
from k3train.objectives.preference.pairs import Pairs, as_pairs
from k3train.objectives.preference.reference import Reference
from k3train.objectives.text.evaluation import mix, run_batches
from k3train.objectives.text.iterator import TextIterator

_FIGURES = ("loss", "pairs", "preference_accuracy")


@functools.partial(jax.jit, static_argnums=0)
def _sums(objective: Objective, model: Model, batch: Pairs) -> dict[str, Array]:
    def local(model: Model, batch: Pairs) -> dict[str, Array]:
        working = model.arranged()

        def microbatch(rows: Pairs) -> Stats:
            found: dict[str, Any] = objective.values(working, rows)[0] | {"pairs": 1}
            return {name: Sum((found[name] * rows.starts).sum()) for name in _FIGURES}

        return unwrap(all_reduce(accumulate(microbatch, model, batch), active(model.setup.mesh)))

    return on_shards(local, model, (BATCH,), jax.sharding.PartitionSpec())(model, batch)


def _means(sums: np.ndarray) -> dict[str, float]:
    return {"loss": float(sums[0] / sums[1]), "preference_accuracy": float(sums[2] / sums[1])}


class PairIterator(TextIterator):
    def __init__(
        self, objective: Objective, dataset: Any, done: int, position: Position, model: Model, in_step: bool
    ) -> None:
        """With `in_step`, the step computes the reference itself."""
        super().__init__(dataset, done, position, model.mesh)
        self._objective, self._reference, cfg = objective, None, self._config.train
        shape = {"seq_len": cfg.seq_len, "batch_size": cfg.batch_size}
        self._held_out = self._corpus.held_out(**shape, batches=self._config.eval.batches)
        if not in_step:
            sets = {
                x.source.fingerprint: EvalBatches(x.source, x.train, **shape, batches=2**40)
                for x in self._corpus.components
            }
            for x in self._corpus.eval_sets:
                sets[f"{self._held_out[x.name].rows} rows of {x.source.fingerprint}"] = self._held_out[x.name]
            saved = Reference(position.get("reference") if position else None)
            self._reference = saved.extended(sets, dataset.init_from, model)

    def finished(self, rows: Batch) -> Pairs:
        return as_pairs(rows, self._reference.of(rows) if self._reference else np.zeros_like(rows.weights))

    def position(self) -> dict[str, Any]:
        return super().position() | ({"reference": self._reference.to_json()} if self._reference else {})

    def evaluate(self, model: Model) -> dict[str, Any]:
        sums = {}
        for name, held in self._held_out.items():
            parts = (
                [self.finished(held.batch(i, own)) for own in self._rows.slices] for i in range(len(held))
            )
            found = run_batches(
                functools.partial(_sums, self._objective, model), map(self._rows.place, parts)
            )
            sums[name] = np.sum([[each[figure] for figure in _FIGURES] for each in found], 0, float)
        if not sums:
            return {}
        overall = _means(mix(sums, {item.name: float(item.share) for item in self._corpus.eval_sets}))
        by_source = {name: _means(own) for name, own in sums.items()}
        return {f"eval_{name}": x for name, x in overall.items()} | {"eval_sources": by_source}
