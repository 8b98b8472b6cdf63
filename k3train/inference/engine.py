"""The scheduler: requests come and go by the row, and share what they start with."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from k3train.errors import InputError, NotFinite
from k3train.execution.model import Model
from k3train.inference.draft import check_draft
from k3train.inference.prefix import PrefixTree
from k3train.inference.request import EngineConfig, Request, SamplingParams, checked_prompt
from k3train.inference.runner import InFlight, Runner
from k3train.inference.sampling import BROKEN, REJECTED


class Engine:
    """All processes make the same calls. Which requests end when depends on neither mesh nor cache."""

    def __init__(self, cfg: EngineConfig) -> None:
        self.cfg = cfg
        self._runner: Runner | None = None
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: dict[int, Request] = {}
        self._in_flight: InFlight = {}
        # Prompt tokens that were computed, and that were taken from the cache.
        self.prefilled = self.reused = 0
        # Speculative `rounds`, their guesses `drafted` and `accepted`, and all the `tokens` that they gave.
        self.draft_stats: collections.Counter[str] = collections.Counter()

    def load(self, model: Model) -> None:
        """Copies new weights, and forgets every prefix."""
        if self._waiting or self._running:
            raise RuntimeError("the engine has unfinished requests: cancel them before loading weights")
        if self.cfg.draft_tokens is not None:
            check_draft(model, self.cfg.draft_tokens)
        self.unload()  # The old weights go before the new ones come.
        self._tree, self._vocabulary = PrefixTree(self.cfg.pool_blocks, self.cfg.block), model.cfg.vocab_size
        self._runner = Runner(model, self.cfg)

    def unload(self) -> None:
        """Frees the weights, the cache and the pool. Unfinished requests are cancelled."""
        self.cancel(*self._running.values(), *self._waiting)
        self._runner = None

    def submit(self, ids: Sequence[int], params: SamplingParams, embedded_TD: Any = None) -> Request:
        """Requests start in the order in which they come. The result grows with each `step`."""
        if not self._runner:
            raise RuntimeError("the engine has no weights: load a model first")
        request = Request(checked_prompt("ids", ids, self._vocabulary), params, embedded_TD)
        room, wanted = self.cfg.capacity + 1 - len(ids), params.max_tokens
        if not 0 < wanted <= room:
            raise InputError(f"max_tokens must be from 1 to {room} after {len(ids)} ids, got {wanted}")
        if embedded_TD is not None and (self.cfg.draft_tokens or self.cfg.pool_blocks):
            raise InputError("neither speculative decoding nor the prefix cache takes images")
        self._waiting.append(request)
        return request

    def cancel(self, *requests: Request) -> None:
        """Frees their rows. They keep what they have so far."""
        for request in requests:
            if self._running.get(request.row) is request:
                del self._running[request.row]
            self._in_flight.pop(request, None)
            request.done = True
        self._waiting = collections.deque(request for request in self._waiting if not request.done)

    def step(self) -> list[Request]:
        """Gives free rows to waiting requests. Returns all that ran: each has one more token, or several."""
        if not (runner := self._runner):
            return []
        new = []
        for row in range(self.cfg.rows if self._waiting else 0):
            if self._waiting and row not in self._running:
                new.append(request := self._waiting.popleft())
                request.row, self._running[row] = row, request
        while new:
            new = self._prefill(runner, new)
        self._decode(runner)
        requests = list(self._running.values())
        for request in requests:
            self._extend(request, self._in_flight.pop(request)())
        self._remember(runner, (x for x in requests if x.done or x.computed % self.cfg.block == 0))
        self._running = {request.row: request for request in requests if not request.done}
        # The devices work on the next tokens while the caller has these, unless others may now join them.
        if len(self._running) == len(requests):
            self._decode(runner)
        return requests

    def _chunk_end(self, request: Request) -> int:
        """The pool holds no logits, so with it a prompt's last token is left for decoding."""
        end = request.computed + self.cfg.block - request.computed % self.cfg.block
        return min(end, len(request.tokens) - bool(self.cfg.pool_blocks))

    def _prefill(self, runner: Runner, new: list[Request]) -> list[Request]:
        """Reads their prompts. Returns those put off, as another is computing what they need."""
        hits, claimed = {}, set()
        for request in new:
            slots, request.computed = self._tree.match(request.tokens[:-1])
            end = self._chunk_end(request)
            if request.computed < end and request.computed // self.cfg.block < self.cfg.pool_blocks:
                if (wanted := tuple(request.tokens[:end])) in claimed:
                    continue
                claimed.add(wanted)
            hits[request] = slots
            self.reused += request.computed
            self.prefilled += len(request.tokens) - request.computed
        runner.restore(hits)
        while ends := {x: end for x in hits if (end := self._chunk_end(x)) > x.computed}:
            for request, drawn in runner.prefill(ends).items():
                request.computed = ends[request]
                if request.computed == len(request.tokens):
                    self._in_flight[request] = drawn
            self._remember(runner, ends)
        return [request for request in new if request not in hits]

    def _decode(self, runner: Runner) -> None:
        if requests := [request for request in self._running.values() if request not in self._in_flight]:
            self._in_flight |= runner.decode(requests)

    def _extend(self, request: Request, drawn: list[tuple[int, float]]) -> None:
        drawn, before = [pair for pair in drawn if pair[0] != REJECTED], len(request.ids)
        for token, log_prob in drawn:
            if token == BROKEN:
                self.cancel(*self._running.values(), *self._waiting)
                raise NotFinite
            request.append(token, log_prob)
            if request.done:
                break
        if self.cfg.draft_tokens and before:  # The first token comes from prefill.
            drafted = min(self.cfg.draft_tokens, request.params.max_tokens - before)
            new = len(request.ids) - before
            self.draft_stats.update(rounds=1, drafted=drafted, accepted=min(len(drawn) - 1, new), tokens=new)

    def _remember(self, runner: Runner, requests: Iterable[Request]) -> None:
        """Caches the last block of their rows."""
        if self.cfg.pool_blocks:
            slots = ((self._tree.add(request.tokens[: request.computed]), request) for request in requests)
            # In a small pool a slot may be given out twice, and the later block is the one that has it.
            runner.save({slot: request for slot, request in slots if slot is not None})
