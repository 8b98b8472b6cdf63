"""The engine's loop. It runs in the main thread of every process, on the orders of process 0's server."""

import dataclasses
import pickle
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from k3train.inference.engine import Engine
from k3train.inference.request import Request, Scored
from k3train.runtime import hosts

# An idle loop looks for a signal this often, and tells the other processes that it is alive.
_IDLE_SECONDS = 0.1


class Order(NamedTuple):
    """Starts some choices of a job, by their number; or with None for one, cancels it."""

    job: int
    asks: dict[int, Any]


class Update(NamedTuple):
    """What is new of one choice."""

    job: int
    choice: int
    tokens: Sequence[Scored]
    prompt_scores: Sequence[Scored]
    cached: int
    done: bool
    stopped: bool
    broken: bool


@dataclasses.dataclass
class _Asked:
    job: int
    choice: int
    told: int = 0


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.orders = engine, queue.SimpleQueue[Order]()
        self._requests: dict[tuple[int, int], Request] = {}
        self._asked: dict[Request, _Asked] = {}

    def _take_orders(self) -> list[Order]:
        found = []
        try:
            found.append(self.orders.get(not self.engine.is_busy, _IDLE_SECONDS))
            while True:
                found.append(self.orders.get_nowait())
        except queue.Empty:
            return found

    def _obey(self, order: Order) -> None:
        for choice, ask in order.asks.items():
            if ask:
                request = self._requests[order.job, choice] = self.engine.submit(*ask)
                self._asked[request] = _Asked(order.job, choice)
            elif (order.job, choice) in self._requests:
                self.engine.cancel(request := self._requests.pop((order.job, choice)))
                del self._asked[request]

    def _update(self, request: Request) -> Update:
        asked = self._asked[request]
        job, choice, told = asked.job, asked.choice, asked.told
        new = list(map(Scored, request.ids[told:], request.log_probs[told:], request.alternatives[told:]))
        asked.told = len(request.ids)
        if request.done:
            del self._asked[request], self._requests[job, choice]
        ends = request.done, request.stopped, request.broken
        return Update(job, choice, new, request.prompt_scores, request.cached, *ends)

    def run(self, tell: Callable[[list[Update]], None], is_over: Callable[[], bool]) -> None:
        """Every process calls `is_over` before each pass, and process 0's answer counts."""
        while True:
            has_ended = is_over()
            orders = None if has_ended or not hosts.is_leader() else self._take_orders()
            if jax.process_count() > 1:
                content = hosts.broadcast(b"" if orders == [] else pickle.dumps(orders))
                orders = pickle.loads(content) if content else []
            if orders is None:
                return
            for order in orders:
                self._obey(order)
            if self.engine.is_busy:
                self.engine.launch()
                if updates := list(map(self._update, self.engine.collect())):
                    tell(updates)
