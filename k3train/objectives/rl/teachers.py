"""Teachers and the reference model, which visit the devices one at a time; and their scores for responses."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array

from k3train.checkpoint.load import read_weights
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.model import ModelConfig
from k3train.config.qat import QatConfig
from k3train.config.tuning import Tuning
from k3train.core.mesh import ROW_AXES, device_count
from k3train.core.params import fill
from k3train.data.batch import Batch
from k3train.errors import InputError
from k3train.execution.model import Model, on_rows
from k3train.runtime.hosts import on_host


def for_sampling(like: Model, cfg: ModelConfig, qat: QatConfig | None) -> Model:
    """An empty model on the mesh of `like`. Those of equal sizes and rules share their compiled programs."""
    qat = qat and dataclasses.replace(qat, start_step=0)
    return Model(cfg, dataclasses.replace(like.setup, microbatches=1, balance_bins=None, qat=qat), like.mesh)


def _moved(model: Model, memory: str) -> Model:
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(memory)), model)


class FrozenModels:
    def __init__(self, like: Model, keep_on_host: bool) -> None:
        self._like, self._keep_on_host = like, keep_on_host
        self._kept: dict[str, Model] = {}

    def _read(self, source: ModelSource) -> Model:
        like = self._like.with_setup(tuning=Tuning(packed=source.qat() is not None))
        model = for_sampling(like, source.model_config(), source.qat())
        if problems := list(model.setup.mesh.problems_with(model.cfg)):
            raise InputError(f"{source.path} does not fit this run's mesh: {'; '.join(problems)}")
        return fill(model, read_weights(source, model))

    def fetch(self, src: str) -> Model:
        """It stays on the devices only as long as the caller holds it."""
        if src in self._kept:
            return _moved(self._kept[src], "device")
        model = open_source(src).from_newest(self._read)
        if self._keep_on_host:
            self._kept[src] = _moved(model, "pinned_host")
        return model


def _log_probs(model: Model, ids_BT: Array, segment_ids_BT: Array, _: None, targets_BT: Array) -> tuple:
    model = model.arranged()
    return model.log_probs(model.features(ids_BT, segment_ids_BT)[0], targets_BT), None


def log_probs(model: Model, batch: Batch, at_once: int) -> np.ndarray:
    """Of the targets of a batch that every host holds whole, about `at_once` rows at a time."""
    devices, rows = device_count(model.setup.mesh, (*ROW_AXES, "stage")), len(batch.inputs)
    at_once, found = math.ceil(at_once / devices) * devices, []
    fields_3BT = np.pad(
        [batch.inputs, batch.segment_ids, batch.targets], [(0, 0), (0, -rows % at_once), (0, 0)]
    )
    for start in range(0, rows, at_once):
        ids_BT, segment_ids_BT, targets_BT = fields_3BT[:, start : start + at_once]
        found.append(on_rows(_log_probs, model, ids_BT, segment_ids_BT, (), targets_BT)[0])
    return np.concatenate([on_host(x) for x in found])[:rows]
