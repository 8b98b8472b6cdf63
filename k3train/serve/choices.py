"""One choice of a response: its text as the tokens come, where it ends, and its JSON."""

import abc
import itertools
import json
import uuid
from collections.abc import Sequence
from typing import Any

from k3train.chat.reply_stream import ReplyStream
from k3train.errors import NotFinite
from k3train.inference.request import Scored
from k3train.serve import bodies
from k3train.serve.errors import ApiError
from k3train.serve.jobs import Ask, Served, thinks
from k3train.serve.worker import Update
from k3train.tokenizers.text_stream import TextStream

# Of a prompt, these many last tokens decide how the first of its response reads.
_CONTEXT = 8


class StopText:
    """Text up to the first stop string. What may be the start of one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def add(self, text: str, ends: bool = False) -> str:
        """What may now be shown."""
        text = self._held + text
        if self.has_stopped:
            return ""
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.has_stopped = "", True
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        shown = len(text) if ends else next(starts, len(text))
        self._held = text[shown:]
        return text[:shown]


class Choice(abc.ABC):
    def __init__(self, served: Served, body: bodies.Sampling, ask: Ask) -> None:
        self.served, self.ask, self.stops = served, ask, StopText(body.stop)
        self.finish_reason: str | None = None
        self.tokens = self.cached = 0

    def add(self, update: Update) -> None:
        if update.broken:
            raise ApiError(f"The request failed: {NotFinite()}.", code="not_finite", status=500)
        self.cached = update.cached
        for at, each in enumerate(update.tokens, 1):
            self.tokens += 1
            self.read(each, is_stop=update.stopped and at == len(update.tokens))
            if self.stops.has_stopped:
                break
        if update.done or self.stops.has_stopped:
            self.finish_reason = self.end(update.stopped)

    def spelled(self, token: int) -> str:
        """One that is only part of a character is given by its bytes."""
        try:
            return self.served.spellings[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.served.spellings[token])

    @abc.abstractmethod
    def read(self, token: Scored, is_stop: bool) -> None:
        """Takes one that was drawn."""

    @abc.abstractmethod
    def end(self, stopped: bool) -> str:
        """Gives up what was held back, and returns the `finish_reason`."""

    @abc.abstractmethod
    def take(self, streams: bool) -> dict[str, Any] | None:
        """All that is new since the last call. In a stream, None if there is nothing to send."""


class TextChoice(Choice):
    def __init__(self, served: Served, body: bodies.Completion, ask: Ask) -> None:
        super().__init__(served, body, ask)
        self._body, self._stream = body, TextStream(served.tokenizer, ask.ids[-_CONTEXT:])
        self._text = served.tokenizer.decode(ask.ids) if body.echo else ""
        self._offset = len(self._text)
        self._scored: list[tuple[Scored, int]] = []
        texts = map(TextStream(served.tokenizer).add, ask.ids if ask.params.scores_prompt else ())
        self._offsets = list(itertools.accumulate(map(len, texts), initial=0))

    def add(self, update: Update) -> None:
        if self.ask.params.scores_prompt and not (self.tokens or update.broken):
            first: Any = Scored(self.ask.ids[0], None)  # type: ignore[arg-type]
            self._scored += zip((first, *update.prompt_scores), self._offsets, strict=False)
        super().add(update._replace(tokens=[], stopped=False) if self._body.max_tokens == 0 else update)

    def read(self, token: Scored, is_stop: bool) -> None:
        """A stop token has no text. It is among the log-probabilities, since lm-eval drops their last."""
        text = "" if is_stop else self._stream.add(token.token)
        self._scored.append((token, self._offset))
        self._text, self._offset = self._text + self.stops.add(text), self._offset + len(text)

    def end(self, stopped: bool) -> str:
        self._text += self.stops.add(self._stream.held(), ends=True)
        return "stop" if stopped or self.stops.has_stopped else "length"

    def _likeliest(self, each: Scored) -> dict[str, float] | None:
        if each.log_prob is None:
            return None
        found: dict[str, float] = {}
        for token, log_prob in (*each.alternatives, each[:2]):
            found.setdefault(self.spelled(token), log_prob)
        return found

    def take(self, streams: bool) -> dict[str, Any] | None:
        text, scored, self._text, self._scored, log_probs = self._text, self._scored, "", [], None
        if self._body.logprobs is not None:
            log_probs = {
                "tokens": [self.spelled(each.token) for each, _ in scored],
                "token_logprobs": [each.log_prob for each, _ in scored],
                "top_logprobs": [self._likeliest(each) for each, _ in scored],
                "text_offset": [offset for _, offset in scored],
            }
        if not (text or (log_probs and scored) or self.finish_reason):
            return None
        return {"text": text, "logprobs": log_probs, "finish_reason": self.finish_reason}


class ChatChoice(Choice):
    """Stop strings and log-probabilities are of the answer, and not of the thinking or the calls."""

    def __init__(self, served: Served, body: bodies.Chat, ask: Ask) -> None:
        super().__init__(served, body, ask)
        self._body, self._reply = body, ReplyStream(served.tokenizer, thinks(served, body))
        self._new: dict[str, Any] = {"role": "assistant", "content": ""}
        self._scored: list[Scored] = []
        self._answer = ""

    def _show(self, inside: str, text: str, ends: bool) -> None:
        field = {"think": "reasoning_content", "response": "content"}.get(inside)
        text = self.stops.add(text, ends) if field == "content" else text
        self._answer += text * (field == "content")
        if field and text:
            self._new[field] = self._new.get(field, "") + text

    def read(self, token: Scored, is_stop: bool) -> None:
        if not is_stop:
            inside, text, ends = self._reply.add(token.token)
            self._show(inside, text, ends)
            if inside == "response" and not ends and self._body.logprobs:
                self._scored.append(token)

    def _check(self, called: list[str]) -> None:
        """The model is told what the request demands, but nothing forces it."""
        body = self._body
        choice, param = body.tool_choice, None
        if isinstance(choice, bodies.Tool):
            param = None if set(called) == {choice.function.name} else "tool_choice"
        elif choice == ("none" if called else "required"):
            param = "tool_choice"
        if not {tool.function.name for tool in body.tools}.issuperset(called):
            param = "tools"
        if body.response_format and body.response_format.type == "json_object" and not called:
            try:
                param = param if isinstance(json.loads(self._answer), dict) else "response_format"
            except (ValueError, RecursionError):
                param = "response_format"
        if param:
            raise ApiError(
                f"The model's reply does not follow {param}. Try again.", param, "not_followed", 422
            )

    def end(self, stopped: bool) -> str:
        self._show(*self._reply.end())
        if not (stopped or self.stops.has_stopped):
            return "length"
        calls = [] if self.stops.has_stopped else self._reply.message()[0]["tool_calls"]
        calls = calls if self._body.parallel_tool_calls else calls[:1]
        self._check([call["function"]["name"] for call in calls])
        for call in calls:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            own = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "function": call["function"] | {"arguments": arguments},
            }
            self._new.setdefault("tool_calls", []).append(call | own)
        return "tool_calls" if calls else "stop"

    def _entry(self, token: int, log_prob: float) -> dict[str, Any]:
        return {
            "token": self.spelled(token),
            "logprob": log_prob,
            "bytes": list(self.served.spellings[token]),
        }

    def take(self, streams: bool) -> dict[str, Any] | None:
        new, scored, self._new, self._scored = self._new, self._scored, {}, []
        if not (new or scored or self.finish_reason):
            return None
        if calls := new.get("tool_calls"):
            new["content"] = new.get("content") or None
            new["tool_calls"] = [{"index": at} | call for at, call in enumerate(calls)] if streams else calls
        entries = [
            self._entry(*each[:2]) | {"top_logprobs": [self._entry(*other) for other in each.alternatives]}
            for each in scored
        ]
        return {
            "delta" if streams else "message": new,
            "logprobs": {"content": entries} if self._body.logprobs else None,
            "finish_reason": self.finish_reason,
        }
