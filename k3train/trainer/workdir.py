"""The folder of a run: who may write to it, and its files other than checkpoints."""

import contextlib
import dataclasses
import itertools
import logging
import os
import pathlib
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from etils import epath

from k3train import storage
from k3train.checkpoint.metadata import read_metadata
from k3train.config.files import to_yaml
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.console import log
from k3train.errors import InputError
from k3train.runtime import hosts
from k3train.runtime.lock import locked
from k3train.trainer import journal
from k3train.trainer.start import CONFIG, EVENTS, METRICS, UNDONE_METRICS, Start, refuse_foreign

_UPLOAD_SECONDS = 30.0
# Longer than NFS remembers, by default, that a name was missing.
SHARING_SECONDS = 65.0


class Workdir:
    """Files that grow are written to `local`. For a bucket that is a temporary folder, which is uploaded."""

    def __init__(self, path: epath.Path, local: pathlib.Path) -> None:
        self.path, self.local, self.checkpoints = path, local, path / "checkpoints"
        self._uploaded: dict[pathlib.Path, tuple[int, int]] = {}
        self._next_upload = 0.0
        if hosts.is_leader():
            for name in (METRICS, EVENTS, UNDONE_METRICS):
                if storage.is_bucket(path) and storage.exists(path / name):
                    (local / name).write_bytes(storage.read_bytes(path / name))
            journal.cut_after(local / EVENTS)

    def begin(self, config: Config, init_from: str | None, branch_from: str | None) -> None:
        """Marks the folder and writes the config, keeping a copy of one that differs."""
        if not hosts.is_leader():
            return
        path = self.path / CONFIG
        # The leave to change things was for one command.
        config = dataclasses.replace(config, train=dataclasses.replace(config.train, allow_change=False))
        Start(to_dict(config), init_from, branch_from, os.getcwd()).write(self.path)
        text = to_yaml(config).encode()
        if storage.exists(path) and (old := storage.read_bytes(path)) != text:
            self._keep_copy(CONFIG, old)
        storage.write_atomically(path, text)

    def cut_metrics(self, step: int) -> None:
        """Moves the rows after `step`, which will be taken again, to a file of their own."""
        if hosts.is_leader():
            journal.cut_after(self.local / METRICS, step, self.local / UNDONE_METRICS)

    def inherit_metrics(self, checkpoint: epath.Path) -> None:
        """Starts from the rows of the run that holds `checkpoint`, if they are still beside it."""
        if hosts.is_leader() and storage.exists(theirs := checkpoint.parent.parent / METRICS):
            (self.local / METRICS).write_bytes(storage.read_bytes(theirs))
            journal.cut_after(self.local / METRICS, read_metadata(checkpoint).progress["step"])

    def logged_steps(self) -> int:
        if not (self.local / METRICS).exists():
            return 0
        with open(self.local / METRICS, "rb") as file:
            return sum(1 for _ in file)

    def retire_metrics(self) -> epath.Path:
        """Moves the rows so far to a name that is not in use."""
        copy = self._keep_copy(METRICS, (self.local / METRICS).read_bytes())
        os.truncate(self.local / METRICS, 0)
        return copy

    def _keep_copy(self, name: str, content: bytes) -> epath.Path:
        taken = {path.name for path in storage.listing(self.path)}
        names = (name.replace(".", f".{number}.") for number in itertools.count(1))
        copy = self.path / next(name for name in names if name not in taken)
        storage.write_atomically(copy, content)
        return copy

    def event(self, step: int, event: str, detail: str, **fields: Any) -> None:
        """Tells the user, and notes it in `events.jsonl`."""
        log.log(
            logging.INFO if event in ("start", "resume", "branch", "stage", "finish") else logging.WARNING,
            detail,
        )
        if hosts.is_leader():
            row = {"step": step, "event": event, "detail": detail, "time": time.time(), **fields}
            journal.append(self.local / EVENTS, row)
            if event in ("finish", "preempt", "diverged"):
                self.flush()
            else:
                self._flush_if_possible()

    def write_metrics(self, step: int, row: dict[str, Any]) -> None:
        """The first of the callbacks."""
        journal.append(self.local / METRICS, row)
        if storage.is_bucket(self.path) and time.monotonic() > self._next_upload:
            self._flush_if_possible()

    def _flush_if_possible(self) -> None:
        """The next flush, which a checkpoint waits for, has all the rows."""
        try:
            self.flush()
        except storage.Unavailable as error:
            log.warning(f"The metrics will be uploaded later. {error}")
            self._next_upload = time.monotonic() + 10 * _UPLOAD_SECONDS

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


@contextlib.contextmanager
def _writing(path: epath.Path) -> Iterator[None]:
    with hosts.sync_errors():
        try:
            yield
        except OSError as error:
            raise storage.fault(path, error) or InputError(
                f"The workdir {path} cannot be written: {error}. Mend that, or use another."
            ) from error


def _unseen(folder: epath.Path, names: Sequence[str]) -> list[str]:
    """Those that other hosts have made and this one cannot see. NFS may show them only after a while."""
    deadline = time.monotonic() + SHARING_SECONDS
    while True:
        # Opening a folder makes NFS ask the server again, which a look-up of a name does not.
        present = {path.name for path in storage.listing(folder)}
        missing = [name for name in names if name not in present]
        if not missing or time.monotonic() > deadline:
            return missing
        time.sleep(0.5)


def _await_folder(path: pathlib.Path) -> None:
    """From the top down, as the leader may have made its parents too."""
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir() and _unseen(epath.Path(folder.parent), [folder.name]):
            raise InputError(f"The workdir {path} is not there. It must be on storage that all hosts share.")


def _check_shared(path: epath.Path) -> None:
    """Every host writes a file, which the leader must be able to see."""
    name = f".probe-{uuid.uuid4().hex}"
    try:
        with _writing(path):
            if not storage.is_bucket(path):
                _await_folder(pathlib.Path(os.path.abspath(path)))
            storage.write_atomically(path / name, "")
        names = hosts.gather(name)
        with hosts.sync_errors():
            if hosts.is_leader() and (missing := _unseen(path, names)):
                raise InputError(
                    f"Processes 0 and {names.index(missing[0])} see different folders at {path}. The workdir "
                    "must be on storage that all hosts share."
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
                refuse_foreign(path)
                if not storage.is_bucket(path):
                    path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(path))
        if jax.process_count() > 1:
            _check_shared(path)
        local = stack.enter_context(tempfile.TemporaryDirectory()) if storage.is_bucket(path) else path
        yield Workdir(path, pathlib.Path(local).absolute())
