"""How a batch gets onto the mesh, and how each device goes through its share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from k3train.core.stats import empty_like, merge
from k3train.execution.model import Model


class HostRows:
    """The rows of a batch that this host's devices hold, so that it need read no others."""

    def __init__(self, sharding: NamedSharding, batch_size: int, seq_len: int) -> None:
        self._sharding, self._shape = sharding, (batch_size, seq_len)
        regions = sharding.addressable_devices_indices_map(self._shape).values()
        self._rows = np.unique([range(batch_size)[region[0]] for region in regions if region])
        runs = np.split(self._rows, np.flatnonzero(np.diff(self._rows) > 1) + 1)
        self.slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]

    def _shard(self, own: np.ndarray, region: tuple[slice, ...]) -> np.ndarray:
        rows = range(self._shape[0])[region[0]]
        first = np.searchsorted(self._rows, rows.start)
        return own[first : first + len(rows), region[1]]

    def place(self, parts: Sequence[Any]) -> Any:
        """The global batch, from this host's `slices` of it."""

        def whole(*pieces: np.ndarray) -> jax.Array:
            own = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            shard = functools.partial(self._shard, own)
            return jax.make_array_from_callback(self._shape + own.shape[2:], self._sharding, shard)

        return jax.tree.map(whole, *parts)


def accumulate(function: Callable[[Any], Any], model: Model, batch: Any) -> Any:
    """Merges the statistics that `function` gives for each round of this device's microbatches."""
    schedule = model.setup.schedule
    rounds = jax.tree.map(schedule.own_rows, batch)
    first = jax.tree.map(lambda x: x[0], rounds)
    if schedule.rounds == 1:
        return function(first)
    function = jax.jit(function)  # Traced once, for its shapes and for the scan.
    start = empty_like(jax.eval_shape(function, first))
    return jax.lax.scan(lambda total, rows: (merge(total, function(rows)), None), start, rounds)[0]
