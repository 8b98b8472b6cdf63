"""Calls of the environments' code: the same results on every host, and a stop when that code is broken."""

import collections
import json
from collections.abc import Callable, Sequence

import jax

from k3train.console import log
from k3train.errors import K3Error
from k3train.objectives.rl.workers import Call, Result, Workers
from k3train.runtime import hosts

Pending = Callable[[], list[Result]]
"""Waits for calls that have been started."""
_FAILURES_SHOWN = 10
# Failures in a row after which a function that has worked, or a tool, is taken to be broken.
_BROKEN_AFTER = 32
# They may rightly raise on all that an untrained model asks of them at first.
_TOOL = "the tool "
_TOOLS = ("run_tool", "episode.advance", _TOOL)


def on_leader(workers: Workers, calls: Sequence[Call]) -> Pending:
    """Only process 0 runs the environments' code, so that the hosts cannot disagree."""
    pending = workers.start(calls if hosts.is_leader() else [])
    if jax.process_count() == 1:
        return pending
    return lambda: [Result(*x) for x in json.loads(hosts.broadcast(json.dumps(pending()).encode()))]


class Calls:
    """`start` must give all hosts the same results."""

    def __init__(self, start: Callable[[Sequence[Call]], Pending]) -> None:
        self._start = start
        self.failures, self.last_failure = 0, ""
        self.is_resumed = False
        """Then a verifier or a judge has had its first trial."""
        self._streaks: collections.Counter[tuple[str, str]] = collections.Counter()
        self._working: set[tuple[str, str]] = set()

    def start(self, calls: Sequence[Call]) -> Pending:
        pending = self._start(calls) if calls else list
        return lambda: self._checked(calls, pending())

    def run(self, calls: Sequence[Call]) -> list[Result]:
        return self.start(calls)()

    def count_failure(self, error: str) -> None:
        self.failures, self.last_failure = self.failures + 1, error
        if self.failures <= _FAILURES_SHOWN:
            log.warning(error + " Further failures are only counted." * (self.failures == _FAILURES_SHOWN))

    def _checked(self, calls: Sequence[Call], results: list[Result]) -> list[Result]:
        if fatal := [result.error for result in results if result.is_fatal]:
            raise hosts.shared(K3Error(fatal[0]))
        errors: dict[tuple[str, str], list[str | None]] = collections.defaultdict(list)
        for call, result in zip(calls, results, strict=True):
            # Each tool has its own count, or the others would hide one that is broken.
            for function in (call.function, *(_TOOL + tool for tool in result.tools)):
                errors[call.path, function].append(result.error)
            if result.error:
                self.count_failure(result.error)
        for name, own in errors.items():
            self._refuse_broken(name, own)
        return results

    def _refuse_broken(self, name: tuple[str, str], errors: list[str | None]) -> None:
        """Else the responses that were never scored would be all that is learnt from."""
        if not all(errors):
            self._streaks[name] = 0
            self._working.add(name)
            return
        self._streaks[name] += len(errors)
        is_untried = not (self.is_resumed or name in self._working or name[1].startswith(_TOOLS))
        if is_untried or self._streaks[name] >= _BROKEN_AFTER:
            raise K3Error(
                f"Every one of {self._streaks[name]} calls of {name[1]} failed. The last: {errors[-1]}"
            )
