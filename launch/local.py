"""Train in several processes on this machine, which share its GPUs or each have --cpu-devices of their own.

example:
  k3train launch local --processes 2 -- --config smoke --workdir runs/two --cpu-devices 2
"""

import argparse
import contextlib
import os
import queue
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO

from k3train.errors import InputError
from k3train.launch import common
from k3train.launch.restarts import FINAL, PREEMPTED, RestartCounter, ending, is_crash

# After one process fails, the others have this long to say why before they are killed.
GRACE_SECONDS = 3


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def relay(source: IO[bytes], target: int, label: bytes, lock: threading.Lock) -> None:
    """Copies whole lines, labelled. It reads on if the terminal has gone, or the trainer would block."""
    for line in source:
        with lock, contextlib.suppress(OSError), open(target, "wb", closefd=False) as out:
            out.write(label + line.removesuffix(b"\n") + b"\n")


class Processes:
    """The trainers, from their start to their exit codes. After `wait`, they can be started again."""

    def __init__(self) -> None:
        self.all: list[subprocess.Popen[bytes]] = []
        self.relays: list[threading.Thread] = []
        self.exits: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
        self.lock = threading.Lock()
        self.stopping = False

    def start(self, command: list[str]) -> None:
        rank, pipe = len(self.all), subprocess.PIPE
        # In a session of its own, it hears of Ctrl-C only through `on_signal`.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self.all.append(process)
        if self.stopping:
            process.terminate()
        for source, target in ((process.stdout, 1), (process.stderr, 2)):
            arguments = (source, target, f"[{rank}] ".encode(), self.lock)
            self.relays.append(threading.Thread(target=relay, args=arguments, daemon=True))
            self.relays[-1].start()
        exits = self.exits
        threading.Thread(target=lambda: exits.put((rank, process.wait())), daemon=True).start()

    def on_signal(self, number: int, _frame: object) -> None:
        if self.stopping and number == signal.SIGINT:
            self.kill()
        self.stopping = True
        for process in self.all:
            process.terminate()

    def kill(self) -> None:
        for process in self.all:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def wait(self) -> dict[int, int]:
        """The exit codes by rank, in order of exit, of those that ended without being killed here."""
        codes: dict[int, int] = {}
        deadline = None
        with contextlib.suppress(queue.Empty):
            while len(codes) < len(self.all):
                rank, code = self.exits.get(timeout=deadline and max(deadline - time.monotonic(), 0))
                codes[rank] = code
                if code not in (0, PREEMPTED):
                    deadline = deadline or time.monotonic() + GRACE_SECONDS
        # Not SIGTERM: that asks for a save, which cannot finish without the failed process.
        self.kill()
        for process in self.all:
            process.wait()
        for thread in self.relays:
            thread.join(GRACE_SECONDS)
        self.all, self.relays, self.exits = [], [], queue.SimpleQueue()
        return codes


def outcome(codes: dict[int, int]) -> int:
    """The cause among the exit codes: a process that loses a peer crashes too, sometimes sooner."""
    failed = [(rank, code) for rank, code in codes.items() if code not in (0, PREEMPTED)]
    if not failed:
        return max(codes.values())
    rank, code = min(failed, key=lambda failure: failure[1] not in FINAL)
    print(f"Process {rank} {ending(code)}. All have stopped.", file=sys.stderr)
    return max(code, 1)


def visible_gpus() -> int:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return len(common.listed_gpus())
    if shutil.which("nvidia-smi") is None:
        return 0
    lines = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout.splitlines()
    return sum(line.startswith("GPU ") for line in lines)


def commands(args: argparse.Namespace, platforms: str, share: int) -> list[list[str]]:
    flags = ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", str(args.processes)]
    return [
        [
            "env",
            f"JAX_PLATFORMS={platforms}",
            f"JAX_LOCAL_DEVICE_IDS={common.device_ids(rank * share, share)}",
            *common.train_command(args, *flags, "--process-id", str(rank)),
        ]
        for rank in range(args.processes)
    ]


def main(words: Sequence[str], prog: str | None = None) -> int:
    parser = common.make_parser(prog, __doc__, python=sys.executable)
    parser.add_argument("--processes", type=common.count, metavar="N", help="default: one for each GPU")
    args = common.parse(parser, words)
    if shutil.which(args.python) is None:
        parser.error(f"--python: {args.python} is not a program")
    platforms = "cpu" if args.cpu_devices else os.environ.get("JAX_PLATFORMS") or "cuda,cpu"
    gpus = 0 if platforms == "cpu" else visible_gpus()
    args.processes = args.processes or gpus or 1
    if gpus % args.processes:
        raise InputError(
            f"--processes: {gpus} GPUs cannot be shared evenly among {args.processes} processes. Change "
            "that, or list the GPUs to use in CUDA_VISIBLE_DEVICES."
        )
    # With no GPU in sight it is the trainer that refuses, since only JAX knows for certain.
    share = gpus // args.processes or 1
    common.check(args, args.processes * (args.cpu_devices or share))
    if args.print:
        print(*(f"{shlex.join(command)} &" for command in commands(args, platforms, share)), "wait", sep="\n")
        return 0

    processes, counter = Processes(), RestartCounter(args.workdir)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # nohup asks for SIGHUP to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, processes.on_signal)
    while True:
        try:
            for command in commands(args, platforms, share):
                processes.start(command)
            code = outcome(processes.wait())
        finally:
            processes.kill()
        if not is_crash(code) or processes.stopping or not counter.survives_crash(args.max_restarts):
            return code


if __name__ == "__main__":
    common.run_script(main)
