"""The folder of a run: who may write to it, and its files other than checkpoints."""

import contextlib
import itertools
import logging
import os
import pathlib
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from k3train import storage
from k3train.config.files import to_yaml
from k3train.config.schema import Config
from k3train.errors import InputError
from k3train.trainer import hosts, journal
from k3train.trainer.lock import locked

METRICS, EVENTS, CONFIG = "metrics.jsonl", "events.jsonl", "config.yaml"
_UPLOAD_SECONDS = 30.0

log = logging.getLogger(__name__)


class Workdir:
    """Files that grow are written to `local`. For a bucket that is a temporary folder, which is uploaded."""

    def __init__(self, path: epath.Path, local: pathlib.Path) -> None:
        self.path, self.local, self.checkpoints = path, local, path / "checkpoints"
        self._uploaded: dict[pathlib.Path, tuple[int, int]] = {}
        self._next_upload = 0.0
        if hosts.is_leader():
            for name in (METRICS, EVENTS):
                if storage.is_bucket(path) and (path / name).exists():
                    (local / name).write_bytes((path / name).read_bytes())
            journal.cut_after(local / EVENTS)

    def begin(self, config: Config, step: int) -> None:
        """Makes the files those of a run that stands at `step`."""
        if hosts.is_leader():
            storage.write_atomically(self.path / CONFIG, to_yaml(config))
            journal.cut_after(self.local / METRICS, step)

    def inherit_metrics(self, checkpoint: epath.Path) -> None:
        """Starts from the rows of the run that holds `checkpoint`, if they are still beside it."""
        if hosts.is_leader() and (theirs := checkpoint.parent.parent / METRICS).exists():
            (self.local / METRICS).write_bytes(theirs.read_bytes())

    def logged_steps(self) -> int:
        if not (self.local / METRICS).exists():
            return 0
        with open(self.local / METRICS, "rb") as file:
            return sum(1 for _ in file)

    def copy_metrics(self) -> epath.Path:
        """Keeps the rows so far under a name that is not in use."""
        names = (self.path / f"metrics.{number}.jsonl" for number in itertools.count(1))
        copy = next(path for path in names if not path.exists())
        storage.write_atomically(copy, (self.local / METRICS).read_bytes())
        return copy

    def event(self, step: int, event: str, detail: str) -> None:
        """Tells the user, and notes it in `events.jsonl`."""
        log.log(
            logging.INFO if event in ("start", "resume", "branch", "stage", "finish") else logging.WARNING,
            detail,
        )
        if hosts.is_leader():
            row = {"step": step, "event": event, "detail": detail, "time": time.time()}
            journal.append(self.local / EVENTS, row)
            self.flush()

    def write_metrics(self, row: dict[str, Any]) -> None:
        journal.append(self.local / METRICS, row)
        if storage.is_bucket(self.path) and time.monotonic() > self._next_upload:
            self.flush()

    def flush(self) -> None:
        """Makes the rows so far durable, as they must be before a checkpoint that follows them."""
        if not hosts.is_leader():
            return
        if storage.is_bucket(self.path):
            self._upload()
        elif (self.local / METRICS).exists():
            with open(self.local / METRICS, "a") as file:
                os.fsync(file.fileno())

    def _upload(self) -> None:
        start = time.monotonic()
        for file in filter(pathlib.Path.is_file, self.local.rglob("*")):
            version = file.stat().st_size, file.stat().st_mtime_ns
            if self._uploaded.get(file) != version:
                storage.write_atomically(self.path / str(file.relative_to(self.local)), file.read_bytes())
                self._uploaded[file] = version
        # An object is rewritten whole, so uploads grow rarer as they grow longer.
        self._next_upload = start + max(_UPLOAD_SECONDS, 100 * (time.monotonic() - start))


def _refuse_foreign_files(path: epath.Path) -> None:
    if (path / CONFIG).exists():
        foreign = [] if (path / CONFIG).read_bytes().startswith(b"format_version:") else [CONFIG]
    else:
        foreign = [name for name in (METRICS, EVENTS) if (path / name).exists()]
    if foreign and not (path / "checkpoints").is_dir():
        raise InputError(
            f"{path / foreign[0]} is not from a run, and would be overwritten. Use another workdir."
        )


@contextlib.contextmanager
def _writing(path: epath.Path) -> Iterator[None]:
    with hosts.together():
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The workdir {path} cannot be written: {error}. Mend that, or use another."
            ) from error


def _check_shared(path: epath.Path) -> None:
    """Every host writes a file, which the leader must be able to see."""
    name = f".probe-{uuid.uuid4().hex}"
    try:
        with _writing(path):
            if not storage.is_bucket(path) and not path.is_dir():
                raise InputError(
                    f"The workdir {path} is not there. It must be on storage that all hosts share."
                )
            storage.write_atomically(path / name, "")
        names = hosts.gather(name)
        with hosts.together():
            for index, theirs in enumerate(names if hosts.is_leader() else ()):
                if not (path / theirs).exists():
                    raise InputError(
                        f"Processes 0 and {index} see different folders at {path}. The workdir must be on "
                        "storage that all hosts share."
                    )
    finally:
        with contextlib.suppress(OSError):
            (path / name).unlink()


@contextlib.contextmanager
def open_workdir(path: epath.Path) -> Iterator[Workdir]:
    """Creates and locks the folder, and checks that every host can write to it."""
    with contextlib.ExitStack() as stack:
        with _writing(path):
            if hosts.is_leader():
                _refuse_foreign_files(path)
                if not storage.is_bucket(path):
                    path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(path))
        if jax.process_count() > 1:
            _check_shared(path)
        local = stack.enter_context(tempfile.TemporaryDirectory()) if storage.is_bucket(path) else path
        yield Workdir(path, pathlib.Path(local).absolute())
