"""Requests to OpenAI-compatible endpoints: each is paid for once, within a budget, a few at a time."""

import collections
import concurrent.futures
import contextlib
import hashlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from k3train.console import log
from k3train.errors import InputError, K3Error
from k3train.storage import Unavailable
from k3train.synthesis.jobs import Endpoint, Job
from k3train.synthesis.journal import Journal, Reply
from k3train.synthesis.sending import NoReply, Sender

Item = TypeVar("Item")
# What a chat template may add to a prompt.
_TEMPLATE_TOKENS = 64
# Failed requests in a row, each with its retries, after which a model is taken to be down.
_DOWN_AFTER = 16
_FAILURES_SHOWN = 10


class OverBudget(Exception):
    """Nothing more can be sent."""


def _key(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


class Client:
    """`budget` covers all that the journal holds. A model is known by its name alone."""

    def __init__(self, job: Job, journal: Journal, budget: int | None) -> None:
        self._job, self._journal, self._budget = job, journal, budget
        self._changed, self._stop = threading.Condition(), threading.Event()
        how = job.timeout, job.retries, self._stop
        self._senders = {url: Sender(url, name, *how) for url, name in job.key_variables().items()}
        self._in_flight: dict[bytes, int] = {}
        """The most tokens that each may take."""
        self._streaks = collections.Counter[str]()
        self._refusals: dict[str, str] = {}
        self._answered, self.tokens = set(paid := journal.tokens()), sum(paid.values())
        self.left = 0
        """Items that got no reply."""

    def _admit(self, keys: tuple[bytes, bytes], most: int) -> Reply | None:
        """Waits until it may be sent, unless its reply is known by then."""
        with self._changed:
            while not (known := self._journal.reply(keys[0]) or self._journal.reply(keys[1])):
                if self._stop.is_set():
                    raise NoReply
                fits = not self._budget or self.tokens + sum(self._in_flight.values()) + most <= self._budget
                if fits and keys[0] not in self._in_flight and len(self._in_flight) < self._job.concurrency:
                    self._in_flight[keys[0]] = most
                    return None
                if not self._in_flight:
                    raise OverBudget
                self._changed.wait()
            return known

    def _failed(self, model: str, cause: str, kind: type[K3Error]) -> None:
        with self._changed:
            self._streaks[model] += 1
            if self._streaks[model] >= _DOWN_AFTER:
                raise kind(f"{self._streaks[model]} requests in a row have failed. The last, to {cause}")

    def _send(self, endpoint: Endpoint, body: dict[str, Any], keys: tuple[bytes, bytes]) -> Reply:
        model = endpoint.model
        try:
            reply = self._senders[endpoint.url](body)._replace(model=model)
        except NoReply as error:
            # Those that failed in an earlier run come back to back, and must not hold up the rest.
            if self._journal.fails_anew(keys[0]):
                self._failed(model, str(error), Unavailable)
            raise
        if reply.ending != "error":
            self._journal.keep_reply(keys[reply.ending == "length"], reply)
            self._streaks[model] = 0
            self._answered.add(model)
        elif model not in self._answered:  # Once it has, a 400 is taken to be about that one text.
            self._refusals[model] = reply.text
            self._failed(model, reply.text, InputError)
        return reply

    def ask(
        self,
        endpoint: Endpoint,
        prompt: str,
        *draw: object,
        is_verdict: bool = False,
        name: str | None = None,
    ) -> Reply:
        """Requests that differ only in `draw` are sampled anew. Those of one `name` have one reply.

        A reply that was cut off is asked for again if `max_tokens` changes.
        """
        job = self._job
        # Some models take no temperature but 1.
        temperature = 0.0 if is_verdict and job.temperature != 1 else float(job.temperature)
        body = {
            "model": endpoint.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_completion_tokens": job.max_tokens,
            "temperature": temperature,
            "seed": zlib.crc32(_key(job.seed, prompt, *draw)) >> 1,
        }
        key = _key(name) if name else _key(endpoint.model, prompt, *draw)
        keys, reply = (key, _key(key, job.max_tokens)), Reply("", "")
        if known := self._admit(keys, len(prompt.encode()) + _TEMPLATE_TOKENS + job.max_tokens):
            return known
        try:
            return (reply := self._send(endpoint, body, keys))
        finally:
            with self._changed:
                self.tokens += reply.tokens
                del self._in_flight[key]
                self._changed.notify_all()

    def each(self, work: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with its result, as they finish. One that gets no reply is only counted, in `left`.

        Whatever stops it, the replies that are on their way are first kept.
        """
        items, width = iter(items), self._job.concurrency + 2
        running: dict[concurrent.futures.Future, Item] = {}
        with concurrent.futures.ThreadPoolExecutor(width) as threads, self._stopping():
            while True:
                running |= {
                    threads.submit(work, x): x for x in itertools.islice(items, 2 * width - len(running))
                }
                if not running:
                    break
                for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                    item = running.pop(future)
                    if not isinstance(error := future.exception(), NoReply):
                        yield item, future.result()
                        continue
                    self.left += 1
                    if self.left <= _FAILURES_SHOWN:
                        log.warning(f"No reply from {error}")
        for model in self._refusals.keys() - self._answered:
            raise InputError(f"The endpoint turned down every request. The last, to {self._refusals[model]}")

    def refuse_unfinished(self, advice: str = "") -> None:
        if self.left:
            raise Unavailable(f"{self.left:,} items got no reply. Run it again, to do only those.{advice}")

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._changed:
                self._stop.set()
                self._changed.notify_all()
            raise
