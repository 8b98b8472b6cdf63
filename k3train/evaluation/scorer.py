"""Training's evaluation step, bound to a loaded model and its mesh."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import NamedSharding

from k3train.core.mesh import BATCH, ROW_AXES, build_mesh, device_count
from k3train.core.params import fill, shardings, values
from k3train.data.batch import Batch
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.objectives.batches import HostRows
from k3train.objectives.text.evaluation import byte_counts, run_batches
from k3train.objectives.text.scores import eval_step
from k3train.tokenizers.base import Tokenizer

_DEFAULT_ROWS = 8
_DEFAULT_TOKENS = 2**16


def default_batch_size(length: int) -> int:
    return max(1, min(_DEFAULT_ROWS, _DEFAULT_TOKENS // length))


class Scorer:
    """Takes batches of any shape, and pads them until the mesh divides them."""

    def __init__(self, model: Model, tokenizer: Tokenizer, *, greedy: bool = False) -> None:
        if tokenizer.vocab_size > model.cfg.vocab_size:
            raise InputError(
                f"The tokenizer has {tokenizer.vocab_size} ids, but the model only {model.cfg.vocab_size}."
            )
        self._model, self._layout = model, model.setup.mesh
        self._mesh = model.mesh or build_mesh(self._layout, jax.local_devices()[:1])
        self._weights = values(model)
        if model.mesh is None:
            self._weights = jax.device_put(self._weights, shardings(model, self._mesh))
        self._token_bytes = byte_counts(tokenizer, model.cfg.vocab_size)
        self._greedy_among = tokenizer.vocab_size if greedy else None

    def fit(self, batch_size: int) -> int:
        """The next batch size that gives every device and every stage the same number of rows."""
        return batch_size + -batch_size % device_count(self._layout, (*ROW_AXES, "stage"))

    def _model_for(self, batch_size: int) -> Model:
        # A pipeline idles least when its rows go in one at a time.
        microbatches = batch_size // device_count(self._layout, ROW_AXES) if self._layout.stage > 1 else 1
        setup = dataclasses.replace(self._model.setup, microbatches=microbatches)
        return fill(Model(self._model.cfg, setup, self._mesh), self._weights)

    def run(
        self, read: Callable[[int, slice], Batch], batches: int, batch_size: int, length: int
    ) -> Iterator[dict[str, np.ndarray]]:
        """Each batch's sums. `read(i, rows)` gives some rows of batch `i`; `batch_size` comes from `fit`."""
        if batch_size * length >= 2**31:
            raise InputError(f"--batch-size x --seq-len: {batch_size} x {length} must be below 2**31.")
        pieces = self._layout.context
        padded = pieces * max(-(-length // pieces), self._model.cfg.short_conv_kernel_size)
        feed, model = (
            HostRows(NamedSharding(self._mesh, BATCH), batch_size, padded),
            self._model_for(batch_size),
        )

        def own(index: int, rows: slice) -> Batch:
            padding = [(0, 0), (0, padded - length), (0, 0)]
            return jax.tree.map(lambda x: np.pad(x, padding[: x.ndim]), read(index, rows))

        placed = (feed.place([own(index, rows) for rows in feed.slices]) for index in range(batches))
        return run_batches(
            lambda batch: eval_step(model, batch, self._token_bytes, self._greedy_among), placed
        )
