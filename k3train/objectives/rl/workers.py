"""Runs environments' functions in processes of their own, so that one that fails or hangs costs one call."""

import concurrent.futures
import contextlib
import faulthandler
import functools
import importlib
import json
import os
import pathlib
import queue
import select
import signal
import subprocess
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from k3train.config import code
from k3train.objectives.rl.environment import among_neighbours

# For a worker to start and import an environment, which does not count against a call's time.
_START_SECONDS = 600.0


class Call(NamedTuple):
    path: str
    function: str
    arguments: list[Any]
    more_seconds: float = 0.0
    """That it may take beyond the workers' own limit."""


class Result(NamedTuple):
    value: Any = None
    error: str | None = None
    is_fatal: bool = False
    """No other call would fare better, as when no sandbox can start."""
    tools: Sequence[str] = ()
    """Those that gave a result; or after an error, the one that raised."""


class _Worker:
    def __init__(self) -> None:
        self._process: Any = None

    def _answer(self, seconds: float) -> Any:
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            raise TimeoutError(f"took more than {seconds:g} s")
        if not (line := self._process.stdout.readline()):
            raise BrokenPipeError
        return json.loads(line)

    def _ask(self, request: list, seconds: float) -> Result:
        self._process.stdin.write(json.dumps([*request, seconds]) + "\n")
        self._process.stdin.flush()
        *fields, tools = self._answer(seconds)
        return Result._make((*fields, tuple(tools)))

    def call(self, call: Call, seconds: float) -> Result:
        if self._process is None:
            # In a session of its own, so that Ctrl-C spares it and its children can be ended with it.
            command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
            )
            self._loaded: set[str] = set()
        try:
            if call.path not in self._loaded:
                self._ask([call.path, None, []], _START_SECONDS)
                self._loaded.add(call.path)
            return self._ask(list(call[:3]), seconds + call.more_seconds)
        except (TimeoutError, BrokenPipeError) as error:
            self.stop()
            what = error if isinstance(error, TimeoutError) else "ended its process"
            return Result(error=f"{call.path}: {call.function} {what}")

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, BrokenPipeError), process:
                os.killpg(process.pid, signal.SIGKILL)


class Workers:
    """They start when first needed. Close them when done."""

    def __init__(self, count: int, seconds: float) -> None:
        self._all, self._seconds = [_Worker() for _ in range(count)], seconds
        self._threads = concurrent.futures.ThreadPoolExecutor(count, "calls")
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            self._idle.put(worker)

    def call(self, call: Call) -> Result:
        worker = self._idle.get()
        try:
            return worker.call(call, self._seconds)
        finally:
            self._idle.put(worker)

    def start(self, calls: Sequence[Call]) -> Callable[[], list[Result]]:
        """Returns a function that waits for their results."""
        futures = [self._threads.submit(self.call, call) for call in calls]
        return lambda: [future.result() for future in futures]

    def run(self, calls: Sequence[Call]) -> list[Result]:
        return self.start(calls)()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._all:
            worker.stop()


def _checked(function: str, value: Any) -> Any:
    if function == "run_tool":
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text.encode().decode()  # Half of a surrogate pair is refused here, and not by the tokenizer.
    if isinstance(value, str) or not 0 <= float(value) <= 1:
        raise ValueError(f"{function} must return a number from 0 to 1, not {value!r}")
    return float(value)


def _run(module: types.ModuleType, function: str, arguments: list[Any]) -> Any:
    """`episode.NAME` is a step of `k3train.agents`, which only a worker imports."""
    if not function.startswith("episode."):
        return _checked(function, getattr(module, function)(*arguments))
    step = getattr(importlib.import_module("k3train.agents.steps"), function.removeprefix("episode."))
    found = step(module, *arguments)
    if function == "episode.judge":
        found[0] = _checked("judge", found[0])
    return _checked("score", found) if function == "episode.finish" else json.loads(json.dumps(found))


def _serve() -> None:
    # What the user's code prints or reads must not touch the pipes.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    import_file = functools.cache(code.import_file)
    for line in requests:
        path, function, arguments, seconds = json.loads(line)
        faulthandler.dump_traceback_later(2 * seconds + 10, exit=True)  # In case the trainer has been killed.
        tools = arguments[2:3] if function == "run_tool" else []
        try:
            with among_neighbours(pathlib.Path(path)):
                module = import_file(path)
                value = function and _run(module, function, arguments)
            result = Result(value, tools=value.get("used", []) if function == "episode.advance" else tools)
        except Exception as error:
            is_fatal, tools = getattr(error, "stops_the_run", False), getattr(error, "in_tools", tools)
            result = Result(None, str(error if is_fatal else code.failure(path, error)), is_fatal, tools)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
