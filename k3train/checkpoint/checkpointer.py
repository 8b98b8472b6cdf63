"""Writes checkpoints in the background, and deletes the old ones."""

import concurrent.futures
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from k3train import storage
from k3train.checkpoint.arrays import array_handler
from k3train.checkpoint.buckets import orbax_path
from k3train.checkpoint.checksum import checksums
from k3train.checkpoint.hf.layout import stacked_axes
from k3train.checkpoint.metadata import METADATA, TOKENIZER, Metadata, digest
from k3train.checkpoint.milestones import MILESTONE, is_milestone
from k3train.checkpoint.steps import make_room, remove_step, whole_steps
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.errors import K3Error
from k3train.runtime import hosts
from k3train.tokenizers.base import Tokenizer

# The most that a host reads to get any one element, however few devices saved the array.
CHUNK_BYTES = 2**26
_LEAST_CHUNK_BYTES = 2**16


def _chunking(folder: str, path: str, x: jax.Array) -> ocp.SaveArgs:
    """A chunk of weights keeps to one layer and one expert, so that an export reads no more than it needs."""
    axes = range(stacked_axes(path) if folder == "weights" else 0)
    shard = x.sharding.shard_shape(x.shape)
    apart = tuple(axis for axis in axes if x.itemsize * math.prod(shard[axis + 1 :]) >= _LEAST_CHUNK_BYTES)
    return ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=apart)


class Checkpointer:
    """A step appears under its own name whole, or not at all. Every host calls every method."""

    def __init__(self, folder: epath.Path, config: Config, tokenizer: Tokenizer) -> None:
        self._folder, self._config, self._tokenizer = folder, config, tokenizer.to_json()
        self._tokenizer_sha256 = digest(self._tokenizer)
        handlers: dict[str, Any] = {"weights": array_handler(), "training": array_handler()}
        for item, _, filename in (METADATA.partition("/"), TOKENIZER.partition("/")):
            handlers[item] = ocp.JsonCheckpointHandler(filename)
        registry = ocp.handlers.create_default_handler_registry(**handlers)
        mode = ocp.options.AtomicityMode
        atomicity = ocp.options.AtomicityOptions(mode.COMMIT_FILE if storage.is_bucket(folder) else mode.AUTO)
        options = ocp.CompositeOptions(atomicity_options=atomicity)
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=registry, composite_options=options),
            timeout_secs=max(600, round(config.recovery.slow_timeout)),
            atomicity_options=atomicity,
        )
        self._background = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
        self._jobs: list[concurrent.futures.Future] = []
        self._may_prune = True
        self._milestones: set[int] = set()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *_: object) -> None:
        # After a failure, a save still under way is finished, unless that would wait for other hosts.
        self._background.shutdown(wait=jax.process_count() == 1)

    def save(
        self, step: int, arrays: Mapping[str, Mapping[str, jax.Array]], progress: dict[str, Any]
    ) -> None:
        """Returns once the arrays, given by folder, have left the devices."""
        self.wait()
        sums = {item: checksums(group) for item, group in arrays.items()}
        metadata = Metadata(to_dict(self._config), progress, sums, self._tokenizer_sha256)
        items = ocp.args.Composite(
            run=ocp.args.JsonSave(metadata.to_json()),
            tokenizer=ocp.args.JsonSave(self._tokenizer),
            **{
                item: ocp.args.PyTreeSave(
                    group, {path: _chunking(item, path, x) for path, x in group.items()}
                )
                for item, group in arrays.items()
            },
        )
        with self._saving(step):
            with hosts.sync_errors():
                if hosts.is_leader():  # Orbax refuses a name that a step set aside still has.
                    make_room(self._folder, step)
            self._orbax.save(orbax_path(self._folder / str(step)), args=items)
        self._jobs.append(self._background.submit(self._finish, step))
        self._may_prune = True

    def _finish(self, step: int) -> None:
        with self._saving(step):
            self._orbax.wait_until_finished()

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            raise storage.fault(self._folder, error) or K3Error(
                f"Step {step} could not be saved in {self._folder}: {storage.reason(error)}. Earlier "
                "checkpoints are intact; once that is mended, the same command goes on from the newest."
            ) from error

    def prune(self) -> None:
        """Deletes what `checkpoint.keep` leaves out. Call it once the newest save is known to be healthy."""
        if self._may_prune and hosts.is_leader():
            self._jobs.append(self._background.submit(self._prune))
        self._may_prune = False

    def _prune(self) -> None:
        for step in whole_steps(self._folder)[: -self._config.checkpoint.keep]:
            if step in self._milestones or is_milestone(self._folder, step):
                self._milestones.add(step)
            elif self._config.is_milestone(step):
                storage.write_atomically(self._folder / str(step) / MILESTONE, "")
            else:
                remove_step(self._folder, step)

    def raise_failures(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.pop(0).result()

    def wait(self) -> None:
        while self._jobs:
            self._jobs.pop(0).result()
