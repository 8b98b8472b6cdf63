"""A job's response, whole or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from k3train.serve import bodies
from k3train.serve.choices import Choice
from k3train.serve.worker import Update


def encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def event(value: Any) -> bytes:
    """Some clients end a line at characters that JSON may hold unescaped, so this is ASCII."""
    return b"data: " + json.dumps(value, allow_nan=False, separators=(",", ":")).encode() + b"\n\n"


class Job:
    """One request's choices, from when the engine is given them."""

    def __init__(self, name: str, body: bodies.Sampling, choices: list[Choice]) -> None:
        self.body, self.choices, self.updates = body, choices, asyncio.Queue[Update]()
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, bodies.Chat):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts, drawn = self.choices[:: self.body.n], sum(choice.tokens for choice in self.choices)
        prompt = sum(len(choice.ask.ids) for choice in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": drawn,
            "total_tokens": prompt + drawn,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
        }

    async def changes(self, cancel: Callable[[int], None]) -> AsyncIterator[list[int]]:
        """The numbers of the choices that have moved on, until all have ended."""
        left = len(self.choices)
        while left:
            updates, changed = [await self.updates.get()], set[int]()
            updates += [self.updates.get_nowait() for _ in range(self.updates.qsize())]
            for update in updates:
                if (choice := self.choices[update.choice]).finish_reason:
                    continue
                choice.add(update)
                changed.add(update.choice)
                left -= bool(choice.finish_reason)
                if choice.finish_reason and not update.done:
                    cancel(update.choice)
            yield sorted(changed)

    def events(self, changed: list[int]) -> bytes:
        found = ((at, self.choices[at].take(streams=True)) for at in changed)
        return b"".join(event(self._head | {"choices": [{"index": at} | new]}) for at, new in found if new)

    def last_events(self) -> bytes:
        wants_usage = self.body.stream_options and self.body.stream_options.include_usage
        return (
            event(self._head | {"choices": [], "usage": self._usage()}) if wants_usage else b""
        ) + b"data: [DONE]\n\n"

    def whole(self) -> dict[str, Any]:
        choices = [
            {"index": at} | (choice.take(streams=False) or {}) for at, choice in enumerate(self.choices)
        ]
        return self._head | {"choices": choices, "usage": self._usage()}
