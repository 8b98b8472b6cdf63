"""bubblewrap's times, and what 1,000 episodes leave behind: python scripts/bench_sandbox.py"""

import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import psutil

from k3train.agents import Bubblewrap

WORLD = """
from k3train.agents import Workspace

class WORLD(Workspace):
    def score(self, answer):
        return self.file("a") == b"1\\n"

    def solve(self):
        yield "shell", {"command": "echo 1 | tee a /tmp/b /dev/shm/c; setsid sleep 60 &"}
        return ""

def problems(split):
    return [{"prompt": f"{split} {n}"} for n in range(1000)]
"""


def milliseconds(action: Callable[[], Any]) -> str:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return f"{1e3 * statistics.median(once() for _ in range(21)):.3g} ms"


def main() -> None:
    backend = Bubblewrap()
    print("Start, and a first command:", milliseconds(lambda: backend.start().run("true")))
    (box := backend.start()).run("for n in $(seq 100); do head -c 10240 /dev/urandom > $n; done")
    saved = box.checkpoint()
    actions = {"a command": lambda: box.run("true"), "checkpoint": box.checkpoint, "fork": box.fork}
    for name, action in (actions | {"resume": lambda: backend.resume(saved)}).items():
        print(f"With 100 files of 10 KiB, {name}:", milliseconds(action))
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "world.py").write_text(WORLD)
        before = set(psutil.pids()), set(psutil.disk_partitions(all=True)), set(os.listdir("/dev/shm"))
        words = ["rollout", "--environment", "world.py", "--solver", "--json"]
        own = {"TMPDIR": folder, "HOME": folder, "PYTHONDONTWRITEBYTECODE": "1"}
        subprocess.run(
            [sys.executable, "-m", "k3train", *words], cwd=folder, env=os.environ | own, check=True
        )
        names = [x.info["name"] for x in psutil.process_iter(["name"]) if x.pid not in before[0]]
        print("Processes left:", sum(name in ("bwrap", "sh", "sleep") for name in names))
        print("Mounts left:", len(set(psutil.disk_partitions(all=True)) - before[1]))
        print("Files left:", len(os.listdir(folder)) - 1 + len(set(os.listdir("/dev/shm")) - before[2]))


if __name__ == "__main__":
    main()
