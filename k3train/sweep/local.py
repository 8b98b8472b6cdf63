"""Takes a sweep's runs through `k3train train` on this machine, several at a time if asked."""

import contextlib
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from k3train import storage
from k3train.console import log
from k3train.errors import Diverged, InputError, K3Error, Preempted
from k3train.launch.common import listed_gpus
from k3train.launch.restarts import MAX_RESTARTS, RestartCounter, ending, is_crash
from k3train.runtime.signals import stop_requested
from k3train.sweep.workdir import Point, Sweep

TRAIN = (sys.executable, "-m", "k3train", "train")


class Slot(NamedTuple):
    """One job's share of the machine."""

    cores: list[int]
    env: dict[str, str]


class _Job(NamedTuple):
    point: Point
    process: subprocess.Popen
    output: pathlib.Path


def make_slots(jobs: int) -> list[Slot]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus = listed_gpus()
    for noun, items in (("cores", cores), ("GPUs in CUDA_VISIBLE_DEVICES", gpus)):
        if 0 < len(items) < jobs:
            raise InputError(f"--jobs: {jobs} is more than the {len(items)} {noun}. Ask for fewer.")
    return [
        Slot(own.tolist(), os.environ | ({"CUDA_VISIBLE_DEVICES": ",".join(devices)} if gpus else {}))
        for own, devices in zip(np.array_split(cores, jobs), np.array_split(gpus, jobs), strict=True)
    ]


@contextlib.contextmanager
def _pinned_to(cores: list[int]) -> Iterator[None]:
    """A child inherits them from its first instruction, so XLA sizes its thread pools to fit."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _start(sweep: Sweep, point: Point, slot: Slot, flags: Sequence[str]) -> _Job:
    command = [*TRAIN, *sweep.prepare(point), *flags]
    folder = storage.cache_folder("sweep") if storage.is_bucket(sweep.path) else sweep.runs
    output = pathlib.Path(folder, point.name, "train.log")
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(output, "ab") as file, _pinned_to(slot.cores) if slot.cores else contextlib.nullcontext():
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=slot.env)
    return _Job(point, process, output)


def _log_ending(sweep: Sweep, job: _Job) -> bool:
    """Says how a job ended. Returns whether it failed."""
    code, name = job.process.returncode, job.point.name
    if code in (0, Diverged.exit_code) and (outcome := sweep.outcome(job.point)):
        result = "diverged" if outcome.value is None else f"{sweep.grid.metric} {outcome.value:.4f}"
        log.info(f"Finished {name}: {result}.")
    elif code == Preempted.exit_code or stop_requested():
        log.info(f"Stopped {name}.")
    else:
        tail = "\n  ".join(job.output.read_text(errors="replace").splitlines()[-8:])
        log.error(f"{name} failed with exit code {code}. {job.output} ends:\n  {tail}")
        return True
    return False


def _should_restart(job: _Job, counter: RestartCounter) -> bool:
    if not is_crash(code := job.process.returncode) or stop_requested():
        return False
    log.warning(f"{job.point.name} {ending(code)}.")
    return counter.survives_crash(MAX_RESTARTS)


def _stop(jobs: Collection[_Job]) -> None:
    for job in jobs:
        job.process.terminate()
    for job in jobs:
        job.process.wait()


def run_here(sweep: Sweep, slots: Sequence[Slot], flags: Sequence[str]) -> K3Error | None:
    """Call it while catching signals. Returns why the sweep is unfinished, if it is."""
    jobs: dict[int, _Job] = {}
    tried: dict[str, RestartCounter] = {}
    failures, changed = 0, True
    try:
        while changed or jobs:
            if changed and not stop_requested():
                running = frozenset(job.point.name for job in jobs.values())
                queue = [point for point in sweep.waiting(running) if point.name not in tried]
                for index in [index for index in range(len(slots)) if index not in jobs][: len(queue)]:
                    # Two runs of one arm would compile the same step at once, and neither use the cache.
                    busy = {job.point.group for job in jobs.values()}
                    queue.remove(point := min(queue, key=lambda point: point.group in busy))
                    tried[point.name] = RestartCounter(str(sweep.runs / point.name))
                    jobs[index] = _start(sweep, point, slots[index], flags)
                    log.info(f"Started {point.name}; {len(queue)} waiting.")
            time.sleep(0.05)
            if stop_requested():
                _stop(jobs.values())
            ended = []
            for index, job in list(jobs.items()):
                if job.process.poll() is None:
                    continue
                if _should_restart(job, tried[job.point.name]):
                    jobs[index] = _start(sweep, job.point, slots[index], flags)
                else:
                    ended.append(jobs.pop(index))
            failures, changed = failures + sum(_log_ending(sweep, job) for job in ended), bool(ended)
    finally:
        _stop(jobs.values())
    if failures and not stop_requested():
        return K3Error(f"{failures} of the runs failed. Once that is mended, the same command retries them.")
    return Preempted("The sweep is saved. Run the same command again to go on.") if sweep.waiting() else None
