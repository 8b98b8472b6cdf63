"""The frozen model under an adapter: how the adapter's checkpoints name it, find it and check it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from k3train import storage
from k3train.checkpoint.metadata import Metadata, digest, read_metadata
from k3train.checkpoint.source import ModelSource, open_source
from k3train.checkpoint.steps import MILESTONE
from k3train.console import log
from k3train.errors import Damaged, InputError, K3Error

VARIABLE = "K3TRAIN_BASE"


def fingerprint(source: ModelSource) -> str:
    """Of the weights of one step, or of a Hugging Face directory."""
    if not source.steps:
        return source.released.fingerprint()
    metadata = read_metadata(source.steps[0])
    return digest([metadata.checksums["weights"], (metadata.base or {}).get("fingerprint")])


@dataclasses.dataclass(frozen=True)
class Base:
    source: ModelSource
    """One step, never a whole workdir, whose newest step may change."""
    fingerprint: str

    @classmethod
    def of(cls, source: ModelSource) -> "Base":
        return source.from_newest(lambda step: cls(step, fingerprint(step)))

    def to_json(self, workdir: epath.Path) -> dict[str, Any]:
        path = self.source.path
        apart = storage.is_bucket(path) or storage.is_bucket(workdir)
        return {
            "path": str(path) if storage.is_bucket(path) else os.path.abspath(path),
            "from_workdir": None if apart else os.path.relpath(*map(os.path.realpath, (path, workdir))),
            "fingerprint": self.fingerprint,
        }

    def keep(self) -> None:
        """Else the base's own run, if it goes on, would delete the step that the adapter needs."""
        path = self.source.path
        if self.source.has_run() and not storage.exists(path / MILESTONE):
            try:
                storage.write_atomically(path / MILESTONE, "")
            except (K3Error, OSError):
                log.warning(f"{path} cannot be marked as a milestone. Keep it: the adapter needs it.")


@contextlib.contextmanager
def in_base() -> Iterator[None]:
    """Damage found here is the base's: the adapter's own checkpoint is good, and must not be passed over."""
    try:
        yield
    except Damaged as error:
        from k3train.runtime import hosts  # It imports JAX, which checking a run's inputs must not.

        raise hosts.shared(InputError(f"The adapter's base is damaged: {error}")) from error


def _places(step: epath.Path, saved: dict[str, Any]) -> Iterator[str]:
    yield from filter(None, os.environ.get(VARIABLE, "").split(","))
    yield saved["path"]
    if saved["from_workdir"] and not storage.is_bucket(step):  # The two may have been moved together.
        yield os.path.normpath(os.path.join(os.path.realpath(step), "../..", saved["from_workdir"]))


def find_base(step: epath.Path, metadata: Metadata) -> Base:
    """That of the adapter in `step`."""
    saved, others = metadata.base or {}, []
    for place in dict.fromkeys(_places(step, saved)):
        if not storage.is_dir(storage.as_path(place)):
            continue
        try:
            source = open_source(place)
            for each in [ModelSource(x, [x]) for x in source.steps] or [source]:
                if fingerprint(each) == saved["fingerprint"]:
                    return Base(each, saved["fingerprint"])
            others.append(f"{place} holds other weights")
        except (InputError, Damaged) as error:
            others.append(str(error))
    raise InputError(
        f"{step} holds an adapter for the model that was in {saved['path']}, and "
        f"{'; '.join(others) or 'that is gone'}. Put it back, or name its new place with {VARIABLE}=PATH."
    )
