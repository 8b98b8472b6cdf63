"""Requests to OpenAI-compatible endpoints: each is paid for once, within a budget, a few at a time."""

import concurrent.futures
import contextlib
import hashlib
import itertools
import json
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from etils import epy

from k3train.console import log
from k3train.errors import InputError, K3Error
from k3train.storage import Unavailable
from k3train.synthesis.jobs import Endpoint, Job
from k3train.synthesis.journal import Journal, Reply

with epy.lazy_imports():
    import openai

Item = TypeVar("Item")
BYTES_A_TOKEN = 4
"""For estimates."""
# What a chat template may add to a prompt.
_TEMPLATE_TOKENS = 64
# Failed requests in a row, each with its retries, after which the endpoint is taken to be down.
_DOWN_AFTER = 16
_FAILURES_SHOWN = 10
_NO_KEY = "none"
_THINKING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


class NoReply(Exception):
    """Its item is left for a later run."""


class OverBudget(Exception):
    """Nothing more can be sent."""


def _reply(answer: Any, prompt: str) -> Reply | None:
    """None if it is not a chat completion."""
    try:
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        text = (choice["message"].get("content") or "").encode(errors="replace").decode()
        ending = "content_filter" if choice["message"].get("refusal") else choice.get("finish_reason")
        tokens = int(usage.get("total_tokens") or len((prompt + text).encode()) // BYTES_A_TOKEN)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        return None
    return Reply(_THINKING.sub("", text).strip(), str(ending or "stop"), min(max(tokens, 0), 2**40))


class Client:
    """`budget` covers all that the journal holds."""

    def __init__(self, job: Job, journal: Journal, budget: int | None) -> None:
        self._job, self._journal, self._budget = job, journal, budget
        self._clients: dict[Endpoint, Any] = {}
        self._changed = threading.Condition()
        self._in_flight: dict[bytes, int] = {}
        """The most tokens that each may take."""
        self._stop: BaseException | None = None
        self._streak, self._last_failure = 0, ""
        self.tokens = journal.tokens()

    def _sdk(self, endpoint: Endpoint) -> Any:
        """It backs off after a 429, a 5xx or a time-out, and heeds Retry-After."""
        with self._changed:
            if endpoint not in self._clients:
                self._clients[endpoint] = openai.OpenAI(
                    base_url=endpoint.url,
                    api_key=os.environ.get(endpoint.key_variable, "").strip() or _NO_KEY,
                    timeout=self._job.timeout,
                    max_retries=self._job.retries,
                )
            return self._clients[endpoint]

    def _send(self, endpoint: Endpoint, body: dict[str, Any]) -> Reply:
        sdk = self._sdk(endpoint)

        def said(error: object) -> str:
            text = f"{endpoint.model}: {error}"  # A server may quote the key.
            text = text if sdk.api_key == _NO_KEY else text.replace(sdk.api_key, "[key]")
            return " ".join(text[:400].split())

        for _ in range(1 + self._job.retries):
            try:
                # Untyped, which spares the time that the SDK takes to convert the body and the answer.
                answer = sdk.post("/chat/completions", body=body, cast_to=object)
            except openai.APIStatusError as error:
                cause = said(f"{error.status_code} {error.response.text}")
                if error.status_code in (400, 413, 422):
                    return Reply(cause, "error")
                if error.status_code in (408, 409, 429) or error.status_code >= 500:
                    raise NoReply(cause) from None
                raise InputError(f"The endpoint refuses the request for {cause}") from None
            except openai.APIError as error:
                raise NoReply(said(error)) from None
            except ValueError:
                continue
            if found := _reply(answer, body["messages"][0]["content"]):
                return found
        raise NoReply(said("the answer is not a chat completion"))

    def _admit(self, key: bytes, most: int) -> Reply | None:
        """Waits until it may be sent, unless its reply is known by then."""
        with self._changed:
            while not (known := self._journal.reply(key)):
                if self._stop:
                    raise NoReply
                fits = not self._budget or self.tokens + sum(self._in_flight.values()) + most <= self._budget
                if fits and key not in self._in_flight and len(self._in_flight) < self._job.concurrency:
                    self._in_flight[key] = most
                    return None
                if not self._in_flight:
                    raise OverBudget
                self._changed.wait()
            return known

    def _failed(self, cause: str, kind: type[K3Error]) -> None:
        with self._changed:
            self._streak, self._last_failure = self._streak + 1, cause
            if self._streak >= _DOWN_AFTER:
                raise kind(f"{self._streak} requests in a row have failed. The last, to {cause}")

    def refuse_if_all_failed(self) -> None:
        """For a job too small to show that by a streak."""
        if self._streak and not self.tokens:
            raise InputError(f"The endpoint turned down every request. The last, to {self._last_failure}")

    def ask(self, endpoint: Endpoint, prompt: str, *draw: object, temperature: float | None = None) -> Reply:
        """Requests that differ only in `draw` are sampled anew."""
        body = {
            "model": endpoint.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_completion_tokens": self._job.max_tokens,
            "temperature": self._job.temperature if temperature is None else temperature,
            "seed": zlib.crc32(repr((self._job.seed, prompt, *draw)).encode()) >> 1,
        }
        key = hashlib.sha256(json.dumps(body).encode()).digest()
        if known := self._admit(key, len(prompt.encode()) + _TEMPLATE_TOKENS + self._job.max_tokens):
            return known
        reply = Reply("", "")
        try:
            if (reply := self._send(endpoint, body)).ending != "error":
                self._journal.keep_reply(key, reply)
                self._streak = 0
            elif not self.tokens:  # Once it has answered, a 400 is taken to be about that one text.
                self._failed(reply.text, InputError)
            return reply
        except NoReply as error:
            self._failed(str(error), Unavailable)
            raise
        finally:
            with self._changed:
                self.tokens += reply.tokens
                del self._in_flight[key]
                self._changed.notify_all()

    def each(self, work: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with its result, as they finish. At the end it raises if any is left undone.

        Whatever stops it, the replies that are on their way are first kept.
        """
        items, width, left = iter(items), self._job.concurrency + 2, 0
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
                    elif (left := left + 1) <= _FAILURES_SHOWN:
                        log.warning(f"No reply from {error}")
        if left:
            raise Unavailable(f"{left:,} items got no reply. Run the same command again, to do only those.")

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with self._changed:
                self._stop = error
                self._changed.notify_all()
            if isinstance(error, KeyboardInterrupt):
                log.warning("Waiting for the replies that are on their way.")
            raise
