"""Checks and times a kernel. It is copied into a fresh sandbox and run there, and never imported.

The kernel has one thread in a process of its own, which is stopped whenever the clock is. It gets new inputs
for every call, so it can neither work ahead, finish late, nor answer from memory.
"""

import ctypes
import json
import os
import pathlib
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

import numpy as np

ARRAYS, TRIALS, SECONDS = "arrays", 16, 5
SET_DUMPABLE, BASELINES = 4, ("roofline", "expert")
CALLER = """
import ctypes, os, runpy, sys
import numpy as np
path, arrays, go, done, rows, columns = *sys.argv[1:3], *map(int, sys.argv[3:])
x, y, out = np.memmap(arrays, np.float32, "r+", shape=(3, rows, columns)).view(np.ndarray)
if path.endswith(".py"):
    kernel, given = runpy.run_path(path)["kernel"], (x, y, out)
else:
    pointers = (ctypes.c_void_p(a.ctypes.data) for a in (x, y, out))
    kernel, given = ctypes.CDLL(path).kernel, (*pointers, rows, columns)
while os.write(done, b".") and os.read(go, 1):
    kernel(*given)
"""


class Rejected(Exception):
    """Its message is for the model."""


def built(name: str, source: str) -> str:
    (path := pathlib.Path("kernel", name).absolute()).parent.mkdir()
    path.write_text(source)
    if name.endswith(".c"):
        words = ["cc", "-O3", "-march=native", "-fopenmp-simd", "-shared", "-fPIC"]
        words += [name, "-o", "kernel.so", "-lm"]
        if (done := subprocess.run(words, cwd=path.parent, capture_output=True)).returncode:
            raise Rejected(f"It does not compile:\n{done.stderr.decode(errors='replace')[:1500]}")
    return str(path.with_suffix(".so") if name.endswith(".c") else path)


class Caller:
    def __init__(self, path: str, shape: tuple[int, int]) -> None:
        (go, self._go), (self._done, done) = os.pipe(), os.pipe()
        with open("kernel/log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", CALLER, path, ARRAYS, *map(str, (go, done, *shape))],
                stdout=log,
                stderr=log,
                pass_fds=(go, done),
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NPROC, (1, 1)),
            )
        os.close(done)
        self._wait_and_stop()

    def _wait_and_stop(self) -> None:
        if not select.select([self._done], [], [], SECONDS)[0] or not os.read(self._done, 1):
            raise Rejected(
                f"It failed or hung:\n{pathlib.Path('kernel/log').read_text(errors='replace')[-1500:]}"
            )
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED)

    def check_stopped(self) -> None:
        if os.waitid(os.P_PID, self._process.pid, os.WCONTINUED | os.WSTOPPED | os.WEXITED | os.WNOHANG):
            raise Rejected("It ran while the clock was stopped.")

    def call(self) -> float:
        start = time.perf_counter()  # First, as the kernel could have itself woken by the write.
        self.check_stopped()
        os.write(self._go, b".")
        os.kill(self._process.pid, signal.SIGCONT)
        self._wait_and_stop()
        return time.perf_counter() - start

    def close(self) -> None:
        self._process.kill()


def seconds(job: dict[str, Any], name: str, source: str, is_checked: bool = False) -> float:
    """Of its quickest call on wholly new inputs. Between those, only a few of the numbers change."""
    rng, shape, times = np.random.default_rng(), tuple(job["shape"]), []
    shared = np.memmap(ARRAYS, np.float32, "w+", shape=(3, *shape))
    caller = Caller(built(name, source), shape)
    try:
        for trial in range(TRIALS):
            if is_new := trial % 3 != 2:
                inputs = 4 * rng.random((2, *shape), np.float32) - 2
            else:
                inputs.reshape(-1)[rng.integers(inputs.size, size=8)] += 1
            shared[:2], shared[2] = inputs, np.nan
            times += [caller.call()] * is_new
            if is_checked:
                found, (x, y) = np.array(shared[2]), inputs.astype(np.float64)
                caller.check_stopped()
                want = eval(job["expression"], {"np": np, "x": x, "y": y})
                if not (error := np.max(abs(found - want) / (1 + abs(want)))) <= job["tolerance"]:
                    raise Rejected(
                        f"In call {trial + 1}, its error is {error:.2g}, and at most {job['tolerance']} is "
                        "allowed."
                    )
    finally:
        caller.close()
        shutil.rmtree("kernel")
    return min(times)


def main() -> None:
    # The kernel must not read the mark that signs the verdict, from this process or from the files.
    ctypes.CDLL(None).prctl(SET_DUMPABLE, 0, 0, 0, 0)
    job = json.loads(pathlib.Path("job.json").read_text())
    for name in ("job.json", __file__):
        os.remove(name)
    if not shutil.which("cc"):
        sys.exit("There is no cc.")
    print(job["mark"], flush=True)
    found: dict[str, Any] = {name: seconds(job, *job[name]) for name in BASELINES}
    print(job["mark"], flush=True)
    try:
        found["kernel"] = seconds(job, job["kernel"][0], job["kernel"][1], is_checked=True)
        # Again, as the machine's load changes. Whatever the kernel has left behind, it gains nothing by it.
        found |= {name: min(found[name], seconds(job, *job[name])) for name in BASELINES}
    except (Rejected, OSError) as error:
        found["problem"] = str(error)
    print(job["mark"], json.dumps(found))


if __name__ == "__main__":
    main()
