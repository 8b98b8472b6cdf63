"""The one decoding engine: requests come and go by the row, and share what they start with."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from k3train.errors import InputError, NotFinite
from k3train.execution.model import Model
from k3train.inference.draft import check_draft
from k3train.inference.request import Image, Request, SamplingParams, Scored, checked_prompt
from k3train.inference.runner import InFlight, Runner
from k3train.inference.sampling import BROKEN, REJECTED
from k3train.inference.scheduler import Scheduler
from k3train.inference.sizes import EngineConfig


class Engine:
    """All processes make the same calls.

    `step` moves all running requests on together: with no limit on pages or prefill, which of them end when
    depends on neither mesh nor cache. A server calls `launch` and `collect` in turn, one pass at a time.
    """

    def __init__(self, cfg: EngineConfig) -> None:
        self.cfg = cfg
        self._runner: Any = None
        self.scheduler: Any = None
        self._in_flight: InFlight = {}
        self._numbers = itertools.count()
        # Prompt tokens that were `prefilled` and that were `reused`, and requests that were `preempted`.
        self.counts: collections.Counter[str] = collections.Counter()
        # Speculative `rounds`, their guesses `drafted` and `accepted`, and all the `tokens` that they gave.
        self.draft_stats: collections.Counter[str] = collections.Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler and self.scheduler.states)

    def load(self, model: Model, lent_bytes: int = 0) -> None:
        """Copies new weights, and forgets every prefix. The host pool gets `lent_bytes` more."""
        if self.is_busy:
            raise RuntimeError("the engine has unfinished requests: cancel them before loading weights")
        if self.cfg.draft_tokens is not None:
            check_draft(model.cfg, self.cfg.draft_tokens)
        self.unload()  # The old weights go before the new ones come.
        cfg = dataclasses.replace(self.cfg, host_bytes=self.cfg.host_bytes + lent_bytes)
        self._runner, self._vocabulary = Runner(model, cfg), model.cfg.vocab_size
        self.scheduler = Scheduler(self.cfg, self._runner.layout, self.counts)

    def unload(self) -> None:
        """Frees the weights and the pools. Unfinished requests are cancelled."""
        for request in self.scheduler.states if self.scheduler else ():
            request.done = True
        self._runner, self.scheduler, self._in_flight = None, None, {}

    def rehearsals(self) -> list[Callable[[], Any]]:
        """If all these are called straight after `load`, no request waits for the compiler."""
        return self._runner.rehearsals(self.scheduler.table)

    def submit(
        self, ids: Sequence[int], params: SamplingParams, images: Sequence[Image] = (), recurring: int = 0
    ) -> Request:
        """The requests of a class start in the order in which they come. The result grows as they run."""
        if not self._runner:
            raise RuntimeError("the engine has no weights: load a model first")
        request = Request(checked_prompt("ids", ids, self._vocabulary), params, images, recurring)
        request.number = next(self._numbers)
        room, wanted = self.cfg.capacity + 1 - len(ids), params.max_tokens
        if not 0 < wanted <= room:
            raise InputError(f"max_tokens must be from 1 to {room} after {len(ids)} ids, got {wanted}")
        self.scheduler.add(request)
        return request

    def cancel(self, *requests: Request) -> None:
        """Frees their rows and pages. They keep what they have so far."""
        for request in requests:
            request.done = True
            self._in_flight.pop(request, None)
            if self.scheduler and request in self.scheduler.states:
                self.scheduler.remove(request)
                self._runner.copy(self.scheduler.pool.copies)
                self.scheduler.pool.land()

    def _prefill(self) -> bool:
        if not (plan := self.scheduler.prefill()):
            return False
        self._runner.copy(self.scheduler.pool.copies)
        if plan.chunks:
            self._in_flight |= self._runner.prefill(plan.chunks, self.scheduler.table)
        self._runner.copy(plan.saves)
        self.scheduler.pool.land()
        return True

    def _decode(self) -> None:
        requests = self.scheduler.decode()
        self._runner.copy(self.scheduler.pool.copies)
        # One that was preempted will draw its token again.
        self._in_flight = {request: x for request, x in self._in_flight.items() if request.computed}
        if requests:
            self._in_flight |= self._runner.decode(requests, self.scheduler.table)
        self.scheduler.pool.land()

    def launch(self) -> None:
        """Starts a pass of prefill if any class may have one, and else one of decoding."""
        if not self._prefill():
            self._decode()

    def collect(self) -> list[Request]:
        """Waits for what was started. Returns those that have one more token, or several, or are `broken`."""
        self._runner.wait()
        requests = sorted(self._in_flight, key=lambda request: request.number)
        for request in requests:
            self._extend(request, self._in_flight.pop(request)())
        self.cancel(*(request for request in requests if request.done))
        if any(request.broken for request in requests):  # A NaN may have reached earlier tokens' entries.
            self.scheduler.pool.forget()
        return requests

    def step(self) -> list[Request]:
        """Gives free rows to waiting requests. Returns all that drew: none only if none is left."""
        requests: list[Request] = []
        while self.is_busy and not requests:
            while self._prefill():
                pass
            self._decode()
            requests = self.collect()
        if any(request.broken for request in requests):
            self.cancel(*self.scheduler.states)
            raise NotFinite
        # The devices work on the next tokens while the caller has these, unless others may now join them.
        if requests and not any(request.done for request in requests):
            self._decode()
        return requests

    def _extend(self, request: Request, drawn: list[Scored]) -> None:
        drawn, before = [each for each in drawn if each.token != REJECTED], len(request.ids)
        for each in drawn:
            if request.done:  # Its state has gone past its end.
                request.computed = len(request.tokens)
            elif each.token == BROKEN:
                request.done = request.broken = True
            else:
                request.append(*each)
        if self.cfg.draft_tokens and before:  # The first token comes from prefill.
            drafted = min(self.cfg.draft_tokens, request.params.max_tokens - before)
            new = len(request.ids) - before
            self.draft_stats.update(rounds=1, drafted=drafted, accepted=min(len(drawn) - 1, new), tokens=new)
