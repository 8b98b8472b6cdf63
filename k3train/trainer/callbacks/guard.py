"""Calls users' callbacks so that one that raises costs no training."""

from collections.abc import Callable, Iterable
from typing import Any

from k3train.console import log
from k3train.errors import K3Error, Preempted
from k3train.runtime import hosts
from k3train.trainer import journal

Callback = Callable[[int, dict[str, Any]], object]
"""Takes a step's number and its row of `metrics.jsonl`."""


class UserCallbacks:
    """One that raises is dropped. Its `failure` makes the loop save and stop, and is raised on leaving."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._working = list(callbacks)
        self.failure: BaseException | None = None
        if not all(map(callable, self._working)):
            raise TypeError("callbacks must be functions of (step, metrics)")

    def __call__(self, step: int, row: dict[str, Any]) -> None:
        for callback in list(self._working):
            try:
                callback(step, journal.strict(row))
            except (Exception, SystemExit) as error:
                log.warning(f"A callback raised {error!r} at step {step}. The run will save and stop.")
                self._working.remove(callback)
                self.failure = self.failure or error

    def __enter__(self) -> "UserCallbacks":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind in (None, Preempted) and hosts.gather(self.failure is not None)[0]:
            raise self.failure or K3Error("A callback failed in process 0. The run is saved.")
