"""One command under bubblewrap: an archive of the working folder goes in, and another comes out."""

import contextlib
import fcntl
import functools
import glob
import json
import os
import pathlib
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

import k3train
from k3train.agents.sandbox import seccomp
from k3train.agents.sandbox.base import Finished, LimitExceeded, Limits, SandboxUnavailable

_SYSTEM = [f"{top}/{name}" for top in ("/usr", "") for name in ("bin", "sbin", "lib", "lib64", "libexec")]
_SYSTEM += ["/usr/include", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache"]
_OF_PYTHON = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_WRITABLE = ("/sandbox", "/tmp", "/dev/shm")
_GPU_DEVICES = "/dev/nvidia*"
_NOBODY, _OPEN_FILES, _WATCH_SECONDS = 65534, 128, 0.02
# An archive has this much for each file beside its content, at most.
_HEADER_BYTES = 8192
# As the first process it cannot be killed from inside, and all the others end with it.
_SCRIPT = """\
printf R
tar -x 2>/dev/null || exit
exec </dev/null
sh -c "$1" >&2
code=$?
kill -KILL -1 2>/dev/null
chmod -R u+rwX /sandbox 2>/dev/null
stat -f -c %a /sandbox | grep -qx 0 || tar -c --hard-dereference -C /sandbox . 2>/dev/null
exit $code
"""


def _shown() -> list[str]:
    """Programs and libraries: the system's, and this Python's. Not all of /usr, where projects are kept."""
    pythons = (f"{prefix}/{name}" for prefix in (sys.base_prefix, sys.prefix) for name in _OF_PYTHON)
    return [path for path in dict.fromkeys((*_SYSTEM, *pythons)) if os.path.exists(path)]


def _gpu_devices() -> list[str]:
    if not (found := sorted(glob.glob(_GPU_DEVICES))):
        raise SandboxUnavailable(f"This environment needs an NVIDIA GPU, and there is no {_GPU_DEVICES}.")
    return found


def _driver_folders() -> list[str]:
    """Some clusters keep the driver's libraries apart from the system's."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return [x for x in folders if os.path.isabs(x) and os.path.exists(f"{x}/libcuda.so.1")]


def _is_real_root() -> bool:
    return not os.getuid() and pathlib.Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


@functools.cache
def _words(limits: Limits, hidden: tuple[str, ...], gpu: str) -> list[list[str]]:
    """The command line of each bubblewrap, the outer one first."""
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxUnavailable(
            "The sandbox needs Linux and bubblewrap 0.8 or newer, as from `apt-get install bubblewrap`."
        )
    outer, mounts, shown = [], [], _shown() + _driver_folders() * bool(gpu)
    if _is_real_root():
        # The kernel sets root no limit on processes, so it runs as nobody, who is first handed the folders.
        # Root's death could not signal nobody, so the outer one has its own processes, which end with it.
        # Without --as-pid-1, bubblewrap leaves its own first process for the machine's init to reap.
        outer = [bwrap, "--die-with-parent", "--unshare-pid", "--as-pid-1"]
        outer += ["--dev-bind", "/", "/", "--proc", "/proc", "--tmpfs", "/mnt"]
        outer += [x for at, path in enumerate(shown) for x in ("--ro-bind", path, f"/mnt/{at}")]
        outer += ["--bind", "/proc", "/mnt/proc"]  # The inner one may mount a /proc only beside a whole one.
        outer += ["--ro-bind", bwrap, bwrap := "/mnt/bwrap"]
        # The first process stays root's, or the signal that its parent has died would be refused.
        outer += ["sh", "-c", '"$@"; exit $?', "sh"]
        outer += ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    for path in _WRITABLE:
        mounts += ["--size", str(limits.disk), "--tmpfs", path]
    for at, path in enumerate(shown):
        mounts += ["--ro-bind", f"/mnt/{at}" if outer else path, path]
    # k3train's own files hold verifiers and solvers, and may be among those of the Python that is shown.
    for secret in map(os.path.realpath, (os.path.dirname(k3train.__file__), *hidden)):
        for path in shown:
            if secret.startswith((real := os.path.realpath(path)) + "/"):
                mounts += ["--tmpfs", path + secret[len(real) :], "--remount-ro", path + secret[len(real) :]]
    variables = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    # The watch ends a command at its limits. These stop one that is quicker than the watch.
    hard = {"as": 4 * limits.memory, "nproc": 2 * limits.processes, "nofile": _OPEN_FILES, "core": 0}
    if gpu:
        mounts += [x for path in _gpu_devices() for x in ("--dev-bind", path, path)]
        mounts += ["--ro-bind", "/sys", "/sys"]
        variables |= {"CUDA_VISIBLE_DEVICES": gpu, "LD_LIBRARY_PATH": ":".join(_driver_folders())}
        hard["nofile"] = 1024
        del hard["as"]  # CUDA reserves far more addresses than it uses.
    inner = ["--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--die-with-parent"]
    inner += ["--new-session", "--uid", "1000", "--gid", "1000", "--hostname", "sandbox"]
    inner += ["--proc", "/proc", "--dev", "/dev", "--clearenv", *mounts]
    inner += [x for pair in variables.items() for x in ("--setenv", *pair)]
    inner += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/sandbox"]
    shell = ["prlimit", *(f"--{name}={x}" for name, x in hard.items()), "sh", "-c", _SCRIPT, "sh"]
    return [outer] * bool(outer) + [[bwrap, *inner, *shell]]


def _first(report: IO[bytes]) -> int:
    return json.loads(os.pread(report.fileno(), 4096, 0))["child-pid"]


def _root(reports: list[IO[bytes]]) -> pathlib.Path:
    """The sandbox's files as seen from outside, through the first process that each bubblewrap reports."""
    return pathlib.Path("/", *(f"proc/{_first(file)}/root" for file in reports))


def _passed(limits: Limits, root: pathlib.Path) -> str | None:
    """A limit that the sandbox is past."""
    memory = threads = 0
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # It has just ended.
        for number in filter(str.isdecimal, os.listdir(root / "proc")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                lines = (root / "proc" / number / "status").read_bytes().split(b"\n")
                status = {name: rest.split() for name, _, rest in (line.partition(b":") for line in lines)}
                memory += 1024 * sum(int(status.get(x, [0])[0]) for x in (b"RssAnon", b"RssShmem", b"VmSwap"))
                threads += int(status[b"Threads"][0])
        if memory > limits.memory or threads > limits.processes:
            return "memory" if memory > limits.memory else "processes"
        folders = [os.statvfs(root / path[1:]) for path in _WRITABLE]
        if any(not x.f_bavail or x.f_files - x.f_ffree > limits.files for x in folders):
            return "disk"
    return None


@contextlib.contextmanager
def _holding(content: bytes) -> Iterator[IO[bytes]]:
    with open(os.memfd_create("k3train"), "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file


def _watch(process: Any, reports: list[IO[bytes]], limits: Limits) -> tuple[bytes, bytes]:
    """Its archive and its output, once it has ended within the limits."""
    archive, output = bytearray(), bytearray()
    end, due = time.monotonic() + limits.seconds, 0.0
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ, archive)
        pipes.register(process.stderr, selectors.EVENT_READ, output)
        while pipes.get_map():
            for key, _ in pipes.select(_WATCH_SECONDS):
                if part := os.read(key.fd, 2**16):
                    key.data.extend(part)
                else:
                    pipes.unregister(key.fileobj)
            if len(output) > limits.output:
                raise LimitExceeded("output")
            if len(archive) > limits.disk + _HEADER_BYTES * limits.files:
                raise LimitExceeded("disk")
            if (now := time.monotonic()) > end:
                raise LimitExceeded("time")
            if archive and now > due:  # Before its first byte, the sandbox is not yet set up.
                due = now + _WATCH_SECONDS
                if limit := _passed(limits, _root(reports)):
                    raise LimitExceeded(limit)
    return bytes(archive), bytes(output)


def _end(process: subprocess.Popen, report: IO[bytes]) -> None:
    """By its first process, which bubblewrap then reaps. A container may have no init that would."""
    if process.poll() is None:
        with contextlib.suppress(ValueError, ProcessLookupError, subprocess.TimeoutExpired):
            os.kill(_first(report), signal.SIGKILL)
            process.wait(1)
    process.kill()


def run_jailed(
    command: str, archive: bytes, limits: Limits, hidden: tuple[str, ...], gpu: str
) -> tuple[Finished, bytes]:
    """The archive that comes out is the code's to forge, so it must never be unpacked on the host."""
    lines, pipe = _words(limits, hidden, gpu), subprocess.PIPE
    with contextlib.ExitStack() as stack:
        if gpu:  # One command at a time on this host, or each would be timed with the others' work.
            fcntl.flock(stack.enter_context(open(_gpu_devices()[-1], "rb", buffering=0)), fcntl.LOCK_EX)
        contents = archive, seccomp.program(bool(gpu)), *(b"" for _ in lines)
        given, rules, *reports = (stack.enter_context(_holding(content)) for content in contents)
        options = [["--info-fd", str(file.fileno())] for file in reports]
        options[-1] += ["--seccomp", str(rules.fileno())]
        words = [x for line, own in zip(lines, options, strict=True) for x in (line[0], *own, *line[1:])]
        how: dict[str, Any] = {
            "pass_fds": [file.fileno() for file in (rules, *reports)],
            "env": {"PATH": os.defpath},
        }
        process = subprocess.Popen(
            [*words, command], stdin=given, stdout=pipe, stderr=pipe, start_new_session=True, **how
        )
        stack.enter_context(process)
        stack.callback(_end, process, reports[0])
        archive, output = _watch(process, reports, limits)
        process.wait()
    text = output.decode(errors="replace")
    if not archive:
        raise SandboxUnavailable(
            f"bubblewrap cannot start a sandbox: {text.strip()[:300]}. It needs version 0.8 or newer, and "
            "leave to make user namespaces, which containers often lack. Nothing is run without it."
        )
    return Finished(process.returncode, text), archive[1:]
