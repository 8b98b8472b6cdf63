"""OpenAI-style and ShareGPT messages, checked and brought to the form that `xtml.render` takes.

A null is the same as a missing field, since tables give every record the fields of all.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

from k3train.chat.markup import Span
from k3train.chat.xtml import Malformed, Message
from k3train.data.formats.json_records import parse_json
from k3train.data.formats.records import MAX_VALUES, Struct, TooLarge

Spanner = Callable[[Message], Message]
"""Turns a message's images into `Span`s. Without one, they are refused."""

TURNS = ("messages", "conversations", "conversation")  # the fields that hold them
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PARTS = (*_TEXT_PARTS, "image", "image_url", "input_image", "input_audio", "file")
_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


def expect(value: Any, what: str, *kinds: type) -> Any:
    """Lists and objects may come as their JSON text."""
    if isinstance(value, str) and bool in kinds:  # A cell of a CSV file.
        value = {"true": True, "false": False}.get(value.lower(), value)
    elif isinstance(value, str) and (str not in kinds or (dict in kinds and value.startswith("{"))):
        try:
            value = parse_json(value)
        except TooLarge:
            raise Malformed(f"{what} has more than {MAX_VALUES:,} values") from None
        except (ValueError, RecursionError):
            raise Malformed(f"{what} is {value[:40]!r}, which is not valid JSON") from None
    if not isinstance(value, kinds):
        found = "missing" if value is None else f"{value!r:.40}"
        raise Malformed(f"{what} is {found}, and must be {' or '.join(_KINDS[kind] for kind in kinds)}")
    return value


def exact(value: Any, what: str, key: str | None = None) -> Any:
    """For a value that is written out as JSON: refuses one that a struct column may have changed."""
    advice = f"Store {what} as JSON text, or use JSON Lines"
    if key is not None and value is None:
        raise Malformed(
            f"{key!r:.40} is null in {what}. A struct column gives each value the keys of all, so it cannot "
            f"be known whether that key was given. {advice}"
        )
    if key is not None and isinstance(value, float) and value.is_integer():
        raise Malformed(
            f"{key!r:.40} is {value} in {what}. A struct column has one type for a key's numbers, so it "
            f"cannot be known whether that was {int(value)}. {advice}"
        )
    for name, item in value.items() if isinstance(value, Struct) else ():
        exact(item, what, name)
    for item in value if isinstance(value, list) else ():
        if item is not None:
            exact(item, what, key)
    return value


def first_of(fields: Message, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def text_of(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return expect(content, what, str)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if (part.get("type") or "text") not in _TEXT_PARTS:
            where = " (a model with a tower takes a user's or a tool's, from files that are not prepared)"
            raise Malformed(
                f"{what} has a part of type {part['type']!r:.40}, and only text is read"
                + where * (part["type"] == "image_url")
            )
    return "".join(expect(part.get("text"), "a part's text", str) for part in parts)


def joined(content: Any) -> Any:
    """Its text; or if it has images, a list of those and the texts between them."""
    if not (isinstance(content, list) and any(isinstance(part, Span) for part in content)):
        return text_of(content, "the content")
    runs = itertools.groupby(content, lambda part: isinstance(part, Span))
    return [x for is_span, run in runs for x in (run if is_span else [text_of(list(run), "the content")])]


def _result(content: Any) -> Any:
    """Tools often return JSON values."""
    listed = content if isinstance(content, list) else []
    if content is None or isinstance(content, str) or any(_is_part(part) for part in listed):
        return joined(content)
    return json.dumps(exact(content, "the result"), ensure_ascii=False, default=str)


def _is_part(part: Any) -> bool:
    if isinstance(part, Span):
        return True
    return isinstance(part, dict) and part.get("type") in _PARTS and part.keys() & _PARTS != set()


def _call(call: Any) -> Message:
    call = expect(call, "a tool call", dict)
    function = expect(call.get("function") or call, "a call's function", dict)
    name = expect(function.get("name") or None, "a call's name", str)
    arguments = expect(first_of(function, "arguments", "parameters") or {}, f"the arguments of {name}", dict)
    exact(arguments, f"the arguments of {name}")
    return {"id": call.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _assistant(turn: Message, content: Any, calls: Any) -> Message:
    calls = expect(calls or [], "the list of calls", list, dict)
    reasoning = first_of(turn, "reasoning_content", "reasoning", "thinking") or ""
    if turn.get("weight") not in (None, 0, 1):
        raise Malformed(f"the weight is {turn['weight']!r:.40}, and must be 0 or 1")
    return {
        "role": "assistant",
        "reasoning_content": text_of(reasoning, "the reasoning"),
        "content": "" if calls and content is None else text_of(content, "the content"),
        "tool_calls": [_call(call) for call in (calls if isinstance(calls, list) else [calls])],
        "weight": int(turn.get("weight") != 0),
    }


class _History:
    """Messages so far. Tool results wait until their calls all have one, and then go in in call order."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._results: dict[int, str] = {}

    def _answer(self, turn: Message, content: Any) -> None:
        calls = self.messages[-1].get("tool_calls", []) if self.messages else []
        waiting = [i for i in range(len(calls)) if i not in self._results]
        if (wanted := turn.get("tool_call_id")) is not None and any(call["id"] is not None for call in calls):
            waiting = [i for i in waiting if calls[i]["id"] == wanted]
        elif name := turn.get("name"):
            waiting = [i for i in waiting if calls[i]["function"]["name"] == name]
        if not waiting:
            raise Malformed("this tool result answers no open call of the assistant message before it")
        self._results[waiting[0]] = _result(content)
        if len(self._results) == len(calls):
            names = [call["function"]["name"] for call in calls]
            self.messages += [
                {"role": "tool", "name": name, "content": self._results.pop(i)}
                for i, name in enumerate(names)
            ]

    def check_answered(self) -> None:
        if self._results:
            calls = len(self.messages[-1]["tool_calls"])
            raise Malformed(f"only {len(self._results)} of the last {calls} tool calls got a result")

    def add(self, turn: Message) -> None:
        speaker = expect(first_of(turn, "role", "from"), "the role", str).strip().lower()
        role, content = ROLES.get(speaker), first_of(turn, "content", "value")
        if role is None:
            raise Malformed(f"the role {speaker!r:.40} is not one of {', '.join(ROLES)}")
        if role == "tool":
            return self._answer(turn, content)
        self.check_answered()
        if role != "assistant":
            self.messages.append({"role": role, "content": joined(content)})
        elif speaker != "function_call":
            self.messages.append(_assistant(turn, content, first_of(turn, "tool_calls", "function_call")))
        else:
            message, last = _assistant(turn, None, content), self.messages[-1] if self.messages else {}
            # ShareGPT gives what the assistant says, and each call that goes with it, a turn of its own.
            if last.get("weight") == message["weight"]:
                last["tool_calls"] += message["tool_calls"]
                last["reasoning_content"] += message["reasoning_content"]
            else:
                self.messages.append(message)


def role_of(turn: Message) -> str | None:
    """None for one that is not known."""
    return ROLES.get(str(first_of(turn, "role", "from")).strip().lower())


def read_messages(turns: Any, spanned: Spanner | None = None) -> list[Message]:
    history = _History()
    for number, turn in enumerate(expect(turns, "the list of messages", list), 1):
        try:
            turn = expect(turn, "it", dict)
            history.add(spanned(turn) if spanned and role_of(turn) != "assistant" else turn)
        except Malformed as error:
            raise Malformed(f"in message {number}, {error}") from None
    history.check_answered()
    return history.messages
