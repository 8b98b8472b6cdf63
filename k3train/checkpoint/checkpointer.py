"""Writes checkpoints in the background, and deletes the old ones."""

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from k3train import storage
from k3train.checkpoint.arrays import array_handler, atomicity, orbax_checkpointer, save_args
from k3train.checkpoint.buckets import orbax_path
from k3train.checkpoint.checksum import checksums
from k3train.checkpoint.metadata import METADATA, TOKENIZER, Metadata, digest, read_metadata
from k3train.checkpoint.steps import MILESTONE, make_room, remove_step, whole_steps
from k3train.config.files import load_config
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.errors import InputError, K3Error
from k3train.runtime import hosts
from k3train.tokenizers.base import Tokenizer


def _is_milestone(folder: epath.Path, step: int) -> bool:
    """Whether it was one under the config that it was saved with, or has been marked since."""
    path = folder / str(step)
    try:
        return storage.exists(path / MILESTONE) or load_config(read_metadata(path).config).is_milestone(step)
    except InputError:
        return True  # What cannot be told is not deleted.


class Checkpointer:
    """A step appears under its own name whole, or not at all. Every host calls every method."""

    def __init__(self, folder: epath.Path, config: Config, tokenizer: Tokenizer) -> None:
        self._folder, self._config, self._tokenizer = folder, config, tokenizer.to_json()
        self._tokenizer_sha256 = digest(self._tokenizer)
        handlers: dict[str, Any] = {"weights": array_handler(), "training": array_handler()}
        for item, _, filename in (METADATA.partition("/"), TOKENIZER.partition("/")):
            handlers[item] = ocp.JsonCheckpointHandler(filename)
        registry = ocp.handlers.create_default_handler_registry(**handlers)
        options = ocp.CompositeOptions(atomicity_options=atomicity(folder))
        handler = ocp.CompositeCheckpointHandler(handler_registry=registry, composite_options=options)
        self._orbax = orbax_checkpointer(handler, folder, config.recovery.slow_timeout)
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
            **{item: save_args(item, group) for item, group in arrays.items()},
        )
        with self._saving(step), contextlib.ExitStack() as writing:
            with hosts.sync_errors():
                if hosts.is_leader():  # Orbax refuses a name that a step set aside still has.
                    make_room(self._folder, step)
            self._orbax.save(writing.enter_context(orbax_path(self._folder / str(step))), args=items)
            self._jobs.append(self._background.submit(self._finish, step, writing.pop_all()))
        self._may_prune = True

    def _finish(self, step: int, writing: contextlib.ExitStack) -> None:
        with self._saving(step), writing:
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
            if step in self._milestones or _is_milestone(self._folder, step):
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
