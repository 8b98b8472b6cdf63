"""Takes a job from its admission to its last byte. All but `tell` runs in the server's event loop."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from k3train.serve.errors import ApiError
from k3train.serve.jobs import Served
from k3train.serve.metrics import EngineCollector, Metrics, class_name
from k3train.serve.responses import Job, encoded, event
from k3train.serve.worker import Order, Update, Worker

LEFT = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def error_response(error: ApiError) -> Response:
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(error.status)
    return Response(encoded(error.to_json()), error.status, headers, "application/json")


class Service:
    """`queues` is how many choices of each class may wait, beside those that have a row."""

    def __init__(self, served: Served, worker: Worker, queues: Sequence[int], metrics: Metrics) -> None:
        self.served, self._worker, self._metrics, self._cfg = served, worker, metrics, worker.engine.cfg
        self.places = [budget.rows + queue for budget, queue in zip(self._cfg.budgets, queues, strict=True)]
        self._taken, self._numbers = collections.Counter[int](), itertools.count()
        self._jobs: dict[int, Job] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        metrics.registry.register(EngineCollector(worker.engine))

    def tell(self, updates: list[Update]) -> None:
        """For the engine's thread."""
        with contextlib.suppress(RuntimeError):  # The server has just ended.
            if self._loop:
                self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[Update]) -> None:
        self._metrics.tokens.inc(sum(len(update.tokens) for update in updates))
        for update in updates:
            if job := self._jobs.get(update.job):
                job.updates.put_nowait(update)

    @contextlib.contextmanager
    def _admitted(self, job: Job) -> Iterator[int]:
        """However the block ends, the job's rows and places are freed."""
        wanted = collections.Counter(self._cfg.class_of(len(choice.ask.ids)) for choice in job.choices)
        for kind, count in wanted.items():
            prompts = f"prompts of its length, up to {class_name(self._worker.engine, kind)} tokens"
            if count > self.places[kind]:
                raise ApiError(
                    f"The request has {count} choices, and {self.places[kind]} may wait for {prompts}.", "n"
                )
            if count > self.places[kind] - self._taken[kind]:
                raise ApiError(
                    f"The server is full for {prompts}. Try again.", code="rate_limit_exceeded", status=429
                )
        number, self._loop = next(self._numbers), asyncio.get_running_loop()
        self._jobs[number] = job
        self._taken += wanted
        self._worker.orders.put(Order(number, {at: choice.ask for at, choice in enumerate(job.choices)}))
        try:
            yield number
        finally:
            del self._jobs[number]
            self._taken -= wanted
            if running := [at for at, choice in enumerate(job.choices) if not choice.finish_reason]:
                self._worker.orders.put(Order(number, dict.fromkeys(running)))

    async def _follow(self, job: Job, number: int, came: float, send: Send) -> None:
        """Until its choices have ended. A stream is sent as they go."""
        longest = max(len(choice.ask.ids) for choice in job.choices)
        label, is_first = class_name(self._worker.engine, self._cfg.class_of(longest)), True
        async for changed in job.changes(
            lambda choice: self._worker.orders.put(Order(number, {choice: None}))
        ):
            if is_first:
                self._metrics.first_token.labels(label).observe(time.monotonic() - came)
            if job.body.stream and (content := job.events(changed)):
                await send({"type": "http.response.body", "body": content, "more_body": True})
            is_first = False
        self._metrics.duration.labels(label).observe(time.monotonic() - came)

    async def respond(self, job: Job, came: float, scope: Scope, receive: Receive, send: Send) -> int:
        """Returns its status. It raises `ApiError` only while nothing has been sent."""
        outcome: ApiError | int = LEFT

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        with self._admitted(job) as number:
            if job.body.stream:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(watch)
                try:
                    await self._follow(job, number, came, send)
                    outcome = 200
                except ApiError as error:
                    outcome = error
                tasks.cancel_scope.cancel()
        if isinstance(outcome, ApiError):
            if not job.body.stream:
                raise outcome
            await send({"type": "http.response.body", "body": event(outcome.to_json())})
            return outcome.status
        if outcome != LEFT and job.body.stream:
            await send({"type": "http.response.body", "body": job.last_events()})
        elif outcome != LEFT:
            await Response(encoded(job.whole()), media_type="application/json")(scope, receive, send)
        return outcome
