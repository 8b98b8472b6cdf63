"""Copies each row of metrics to TensorBoard and to Weights & Biases. Neither can stop or hold up a run."""

import contextlib
import importlib
import math
import os
import pathlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from k3train import storage
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.console import log
from k3train.trainer.callbacks.guard import Callback

Dashboard = contextlib.AbstractContextManager[Callback]

REOPEN_SECONDS = 300.0
# The longest that the end of a run waits for W&B.
FINISH_SECONDS = 30.0


def scalars(row: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """A row's finite numbers, under names such as `layers/max_logit/3`. Lists stay in `metrics.jsonl`."""
    found: dict[str, float] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            found |= scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            found[prefix + name] = value
    return found


@contextlib.contextmanager
def _optional(name: str, start: Callable[[int], Dashboard]) -> Iterator[Callback]:
    """The callback that `start(step)` opens at the first row. After a failure it is opened again, later."""
    opened, next_try = contextlib.ExitStack(), 0.0
    callback: Callback | None = None

    def write(step: int, row: dict[str, Any]) -> None:
        nonlocal callback, next_try
        if time.monotonic() < next_try:
            return
        try:
            callback = callback or opened.enter_context(start(step))
            callback(step, row)
        except Exception as error:  # Whatever it is, metrics.jsonl has the row.
            callback, next_try = None, time.monotonic() + REOPEN_SECONDS
            log.warning(
                f"{name} failed at step {step}: {error}\nTraining goes on, and metrics.jsonl holds "
                f"every row. {name} is tried again in {REOPEN_SECONDS:g} s."
            )
            with contextlib.suppress(Exception):
                opened.close()

    try:
        yield write
    finally:
        try:
            opened.close()
        except Exception as error:
            log.warning(f"{name} could not be closed: {error}")


@contextlib.contextmanager
def _in_background(dashboard: Dashboard) -> Iterator[Callback]:
    rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()

    def drain() -> None:
        with dashboard as write:
            while (row := rows.get()) is not None:
                write(row["step"], row)

    thread = threading.Thread(target=drain, name="dashboard", daemon=True)
    thread.start()
    try:
        yield lambda step, row: rows.put(dict(row))
    finally:
        rows.put(None)
        thread.join(FINISH_SECONDS)
        if thread.is_alive():
            log.warning("W&B does not answer, and may lack the last rows. metrics.jsonl holds them all.")


@contextlib.contextmanager
def _events(folder: pathlib.Path, first_step: int) -> Iterator[Callback]:
    # The plain writer, because SummaryWriter's thread dies on a full disk and then blocks the run.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

    folder.mkdir(exist_ok=True)
    writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
    # Tells TensorBoard to forget what an earlier start logged from this step on.
    writer.write_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status="START")))

    def write(step: int, row: dict[str, Any]) -> None:
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars(row).items() if tag != "step"]
        writer.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        writer.flush()

    with contextlib.closing(writer):
        yield write


@contextlib.contextmanager
def _wandb_run(config: Config, workdir: epath.PathLike, name: str, run_id: str) -> Iterator[Callback]:
    import wandb

    # All the time W&B adds to its files, and a bucket could only take each anew, whole.
    in_bucket = storage.is_bucket(workdir)
    folder = storage.cache_folder("wandb") if in_bucket else os.path.abspath(workdir)
    os.makedirs(folder, exist_ok=True)
    settings = wandb.Settings(finish_timeout=FINISH_SECONDS / 2, login_timeout=FINISH_SECONDS)
    known: dict[str, Any] = {"project": config.monitor.wandb_project, "name": name, "id": run_id}
    run = wandb.init(**known, resume="allow", dir=folder, config=to_dict(config), settings=settings)
    record, is_offline = pathlib.Path(run.settings.sync_file), run.offline
    try:
        with run:
            # W&B's own step may never go back, and ours does after a resume.
            run.define_metric("*", step_metric="step")
            yield lambda step, row: run.log(scalars(row))
    finally:
        if in_bucket and is_offline:  # What `wandb sync` needs.
            storage.write_atomically(
                epath.Path(workdir) / str(record.relative_to(folder)), record.read_bytes()
            )


def tensorboard(folder: pathlib.Path, first_step: int) -> Dashboard:
    return _optional("TensorBoard", lambda step: _events(folder, max(step, first_step)))


def weights_and_biases(config: Config, workdir: epath.PathLike, name: str, run_id: str) -> Dashboard:
    # Importing it parses source code, which Python 3.11 cannot do in two threads at once.
    with contextlib.suppress(Exception):  # The thread meets the same error, and reports it.
        importlib.import_module("wandb")
    return _in_background(_optional("W&B", lambda _: _wandb_run(config, workdir, name, run_id)))
