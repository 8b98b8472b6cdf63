"""MicroVMs through the E2B SDK, on AgentENV or on E2B's own service."""

import contextlib
import os
import shlex
import time
from collections.abc import Iterator
from typing import Any

from k3train.agents.sandbox.base import (
    Backend,
    Finished,
    Handle,
    LimitExceeded,
    Limits,
    Sandbox,
    SandboxUnavailable,
    checked_path,
)
from k3train.errors import InputError

try:
    import e2b
    import httpx
except ImportError as error:
    raise InputError("The e2b sandbox needs the agents extra: pip install 'k3train[agents]'") from error

TEMPLATE = "K3TRAIN_E2B_TEMPLATE"
# A machine that its run has lost ends by itself after this long.
_LIFE_SECONDS, _SPARE_SECONDS = 900, 30
# The output goes by a file, as a process that is left in the background would keep a pipe open.
_SCRIPT = """\
log=$(mktemp); timeout -s KILL {seconds} prlimit {hard} sh -c {command} >"$log" 2>&1 </dev/null
code=$?; head -c {most} "$log"; rm -f "$log"; exit $code"""


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (e2b.SandboxException, e2b.AuthenticationException, httpx.HTTPError, ConnectionError) as error:
        raise SandboxUnavailable(f"The E2B server failed: {type(error).__name__}: {error}") from error


class E2bSandbox(Sandbox):
    def __init__(self, backend: "E2b", machine: Any) -> None:
        self._backend, self._machine, self._limits = backend, machine, backend.limits

    def run(self, command: str) -> Finished:
        if "\0" in command:
            return Finished(126, "A command has no NUL.")
        limits, start, size = self._limits, time.monotonic(), 0

        def count(text: str) -> None:
            nonlocal size
            if (size := size + len(text.encode())) > limits.output:
                raise LimitExceeded("output")

        hard = f"--as={4 * limits.memory} --nproc={2 * limits.processes} --fsize={limits.disk} --core=0"
        script = _SCRIPT.format(
            seconds=limits.seconds, hard=hard, command=shlex.quote(command), most=limits.output + 1
        )
        with _reaching():
            try:
                seconds = limits.seconds + _SPARE_SECONDS
                found = self._machine.commands.run(script, on_stdout=count, on_stderr=count, timeout=seconds)
            except e2b.CommandExitException as error:
                found = error
            except e2b.TimeoutException:
                if time.monotonic() - start < limits.seconds:
                    raise
                raise LimitExceeded("time") from None
        if found.exit_code == 137 and time.monotonic() - start >= limits.seconds:
            raise LimitExceeded("time")
        return Finished(found.exit_code, found.stdout)

    def read(self, path: str) -> bytes:
        content = bytearray()
        with _reaching():
            try:
                parts = self._machine.files.read(checked_path(path), format="stream")
            except (e2b.FileNotFoundException, e2b.InvalidArgumentException):
                raise FileNotFoundError(f"there is no plain file {path[:80]!r}") from None
            with contextlib.closing(parts):
                for part in parts:
                    content += part
                    if len(content) > self._limits.disk:
                        raise LimitExceeded("disk")
        return bytes(content)

    def write(self, path: str, content: bytes) -> None:
        with _reaching():
            try:
                self._machine.files.write(checked_path(path), content)
            except e2b.InvalidArgumentException as error:
                raise ValueError(str(error)) from None
            except e2b.NotEnoughSpaceException:
                raise LimitExceeded("disk") from None

    def checkpoint(self) -> Handle:
        with _reaching():
            return self._backend.handle(snapshot=self._machine.create_snapshot().snapshot_id)

    def pause(self) -> Handle:
        with _reaching():
            self._machine.pause()
        return self._backend.handle(paused=self._machine.sandbox_id)

    def fork(self) -> Sandbox:
        with _reaching():
            [copy] = self._machine.fork(timeout=_LIFE_SECONDS, count=1)
            if isinstance(copy, Exception):
                raise e2b.SandboxException(str(copy))
        return E2bSandbox(self._backend, copy)

    def close(self) -> None:
        with _reaching():
            self._machine.kill()


class E2b(Backend):
    """The SDK reads E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY. A template sets memory and disk."""

    name = "e2b"

    def __init__(self, limits: Limits | None = None, template: str | None = None) -> None:
        super().__init__(limits)
        self._template = template or os.environ.get(TEMPLATE)
        if not self._template:
            raise InputError(f"The e2b sandbox needs a template of yours, named in {TEMPLATE}.")

    def _create(self, template: str | None) -> Sandbox:
        closed: Any = {"allow_internet_access": False, "network": {"allow_public_traffic": False}}
        with _reaching():
            machine = e2b.Sandbox.create(template, _LIFE_SECONDS, lifecycle={"on_timeout": "kill"}, **closed)
        return E2bSandbox(self, machine)

    def start(self) -> Sandbox:
        return self._create(self._template)

    def _resume(self, handle: Handle) -> Sandbox:
        if "snapshot" in handle:
            return self._create(handle["snapshot"])
        with _reaching():
            return E2bSandbox(self, e2b.Sandbox.connect(handle["paused"], _LIFE_SECONDS))
