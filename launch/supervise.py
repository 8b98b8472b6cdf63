"""The part of a launcher that runs on the cluster, beside the trainer, and decides on a restart."""

import argparse
import contextlib
import dataclasses
import json
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from k3train.errors import K3Error
from k3train.launch.restarts import PREEMPTED, RestartCounter, ending, is_crash, say
from k3train.runtime.signals import catching_signals, stop_requested

GAVE_UP = 70
# A job whose time limit leaves no room for a step would otherwise be requeued for ever.
MAX_IDLE_STOPS = 50
# Doubled at each crash. The other workers need time to notice one, and to leave.
PAUSE_SECONDS = 5.0


def command(python: str, role: str, limit: int) -> list[str]:
    """How a launcher calls this file. With -P, no folder named k3train in the job's own can hide it."""
    return [python, "-P", "-m", "k3train.launch.supervise", role, f"--limit={limit}"]


def _run(trainer: Sequence[str], on_signal: Callable[[], None] = lambda: None) -> int:
    # It inherits the launch script's lock, if there is one.
    with subprocess.Popen(trainer, close_fds=False) as process:
        while process.poll() is None and not stop_requested():
            time.sleep(0.05)
        if stop_requested():
            process.terminate()
            on_signal()
    if process.returncode:
        say(f"The trainer {ending(process.returncode)}.")
    return process.returncode


def _stopped_on_request(workdir: str, since: float) -> bool:
    """Exit 75 also follows a fault of the storage. Only a signal, to any worker, leaves this event."""
    from k3train import storage

    with contextlib.suppress(K3Error, OSError, ValueError, IndexError):
        last = json.loads(storage.read_bytes(storage.as_path(workdir) / "events.jsonl").splitlines()[-1])
        return last["event"] == "preempt" and last["time"] >= since
    return False


def worker(args: argparse.Namespace) -> int:
    """Runs the trainer again and again, on a host that has no scheduler to do so."""
    counter = RestartCounter(args.workdir)
    while not stop_requested():
        start = time.time()
        code = _run(args.trainer)
        failed = is_crash(code) or (code == PREEMPTED and not _stopped_on_request(args.workdir, start))
        if stop_requested() or not failed or not counter.survives_crash(args.limit):
            return code if code >= 0 else 1
        resume = time.monotonic() + PAUSE_SECONDS * 2 ** min(counter.crashes - 1, 5)
        while time.monotonic() < resume and not stop_requested():
            time.sleep(0.05)
    return PREEMPTED


def pod(args: argparse.Namespace) -> int:
    """Runs the trainer once. A crash that has been counted here exits 75, which a JobSet does not count.

    It is counted beforehand, because nothing outlives a container that is killed or a node that is lost.
    """
    try:
        counter = RestartCounter.load(args.workdir, args.name)
        counter.refresh()
        if counter.is_over(args.limit):
            return GAVE_UP
        counter.crashes += 1
        counter.save(args.name)
    except (K3Error, OSError) as error:
        say(f"Crashes cannot be counted in the workdir: {error}")
        # So the JobSet must count it, which it does not do for 75.
        code = _run(args.trainer)
        return 1 if code < 0 or (code == PREEMPTED and not stop_requested()) else code

    def take_back() -> None:
        with contextlib.suppress(K3Error, OSError):
            dataclasses.replace(counter, crashes=counter.crashes - 1).save(args.name)

    # SIGTERM means an eviction, or another pod's crash, which that pod counts.
    code = _run(args.trainer, on_signal=take_back)
    if code == PREEMPTED and not stop_requested():
        counter.stops += 1
        take_back()
        if counter.stops > MAX_IDLE_STOPS:
            say(f"Giving up after {counter.stops} stops with {counter.since}.")
            return GAVE_UP
    if not is_crash(code):
        return code
    if not stop_requested():
        counter.refresh()
        if counter.is_over(args.limit):  # Now, while this pod's log still holds the trainer's error.
            return GAVE_UP
    return PREEMPTED


def requeue(args: argparse.Namespace) -> int:
    """After a Slurm job's tasks have crashed or exited 75. Exits 0 if the job is to be requeued."""
    from k3train import storage

    # In the job's folder, beside its log: a line for each attempt in a row that could not reach the workdir.
    outages = pathlib.Path(f"{args.name}.outages")
    try:
        counter = RestartCounter.load(args.workdir, args.name)
        if args.code == PREEMPTED:
            counter.refresh()
            counter.stops += 1
            if not (again := counter.stops <= MAX_IDLE_STOPS):
                say(f"Giving up after {counter.stops} stops with {counter.since}. Is --time too short?")
        else:
            again = counter.survives_crash(args.limit)
        counter.save(args.name)
    except (K3Error, OSError) as error:
        say(f"Restarts cannot be counted in the workdir: {error}")
        with outages.open("a") as file:
            print(time.ctime(), file=file)
        if (count := len(outages.read_text().splitlines())) > MAX_IDLE_STOPS:
            say(f"Giving up after {count} attempts that could not reach it.")
            return GAVE_UP
        again = args.code == PREEMPTED or storage.is_transient(error)
    else:
        outages.unlink(missing_ok=True)
    return 0 if again else GAVE_UP


def main(words: Sequence[str]) -> int:
    roles = {role.__name__: role for role in (worker, pod, requeue)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("role", choices=roles)
    add("--workdir", required=True)
    add("--limit", type=int, required=True, help="restarts in a row with no new checkpoint")
    add("--name", help="under which the count is kept")
    add("--code", type=int, help="how the tasks ended")
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split], argparse.Namespace(trainer=words[split + 1 :]))
    with catching_signals():
        return roles[args.role](args)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
