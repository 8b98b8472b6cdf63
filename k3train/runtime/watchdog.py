"""Ends a run that has hung, so that its scheduler can start it again."""

import contextlib
import faulthandler
import math
import os
import threading
from collections.abc import Iterator

from k3train.config.run import RecoveryConfig

_TICK = 0.1
_STDERR = 2
_beats = 0


def note_progress() -> None:
    """For a task of many short parts, whose whole may take any time: restarts the clock."""
    global _beats
    _beats += 1


class Watchdog:
    """Prints every thread's stack and exits with code 1, unless it hears of progress in time."""

    def __init__(self, cfg: RecoveryConfig | None = None) -> None:
        self._cfg, self._closed = cfg, threading.Event()
        self.expect(math.inf, "")
        self.expect_slow("Starting")

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def expect(self, seconds: float, complaint: str) -> None:
        """Restarts the clock."""
        self._limit = seconds, complaint

    def _expect_within(self, key: str, task: str) -> None:
        if self._cfg and self._cfg.step_timeout is not None:
            seconds = getattr(self._cfg, key)
            self.expect(seconds, f"{task} took more than recovery.{key} ({seconds:g} s)")

    def expect_step(self, task: str = "A step") -> None:
        self._expect_within("step_timeout", task)

    def expect_slow(self, task: str) -> None:
        self._expect_within("slow_timeout", task)

    @contextlib.contextmanager
    def allowing(self, task: str) -> Iterator[None]:
        self.expect_slow(task)
        yield
        self.expect_step()

    def _watch(self) -> None:
        watched, beats, waited = None, _beats, 0.0
        # Ticks are counted and no clock is read, so that time spent suspended does not count.
        while not self._closed.wait(_TICK):
            waited = waited + _TICK if watched is self._limit and beats == _beats else 0.0
            beats = _beats
            seconds, complaint = watched = self._limit
            if waited > seconds:
                message = f"k3train train: {complaint}. Stacks:\n"
                with contextlib.suppress(OSError):
                    os.write(_STDERR, message.encode())  # The hung thread may hold the console's lock.
                    faulthandler.dump_traceback(_STDERR)
                os._exit(1)
