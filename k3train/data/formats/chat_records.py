"""Files of OpenAI-style and ShareGPT records, checked and brought to the form that `xtml.render` takes.

A null is the same as a missing field, since tables give every record the fields of all.
"""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

from k3train.chat.xtml import Malformed, Message
from k3train.data.formats.files import InputFile
from k3train.data.formats.json_records import parse_json, text_head
from k3train.data.formats.readers import Reader
from k3train.data.formats.records import (
    MAX_VALUES,
    BadRecord,
    Columns,
    Record,
    Struct,
    TooLarge,
    first_invalid,
)

_TURNS = ("messages", "conversations", "conversation")
_MEDIA = ("image", "images", "videos", "audios")
_OPTIONS = ("system", "tools", "functions", "thinking", "reasoning_effort", "tool_choice", "response_format")
_FIELDS = (*_TURNS, *_MEDIA, *_OPTIONS)  # all that is read of a record

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PARTS = (*_TEXT_PARTS, "image", "image_url", "input_image", "input_audio", "file")
_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
_NOT_CHAT = BadRecord(
    "",
    "not JSON or a table, so it holds no conversations. Leave it out, with a glob if it is in a folder; or, "
    "to train on plain documents, set data.format=text.",
    ends_file=True,
)


def _expect(value: Any, what: str, *kinds: type) -> Any:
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


def _exact(value: Any, what: str, key: str | None = None) -> Any:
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
        _exact(item, what, name)
    for item in value if isinstance(value, list) else ():
        if item is not None:
            _exact(item, what, key)
    return value


def _first(fields: Message, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _text(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return _expect(content, what, str)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if (part.get("type") or "text") not in _TEXT_PARTS:
            raise Malformed(f"{what} has a part of type {part['type']!r:.40}, and only text is read")
    return "".join(_expect(part.get("text"), "a part's text", str) for part in parts)


def _result(content: Any) -> str:
    """Tools often return JSON values."""
    listed = content if isinstance(content, list) else []
    if content is None or isinstance(content, str) or any(_is_part(part) for part in listed):
        return _text(content, "the content")
    return json.dumps(_exact(content, "the result"), ensure_ascii=False, default=str)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PARTS and part.keys() & _PARTS != set()


def _call(call: Any) -> Message:
    call = _expect(call, "a tool call", dict)
    function = _expect(call.get("function") or call, "a call's function", dict)
    name = _expect(function.get("name") or None, "a call's name", str)
    arguments = _expect(_first(function, "arguments", "parameters") or {}, f"the arguments of {name}", dict)
    _exact(arguments, f"the arguments of {name}")
    return {"id": call.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _assistant(turn: Message, content: Any, calls: Any) -> Message:
    calls = _expect(calls or [], "the list of calls", list, dict)
    reasoning = _first(turn, "reasoning_content", "reasoning", "thinking") or ""
    if turn.get("weight") not in (None, 0, 1):
        raise Malformed(f"the weight is {turn['weight']!r:.40}, and must be 0 or 1")
    return {
        "role": "assistant",
        "reasoning_content": _text(reasoning, "the reasoning"),
        "content": "" if calls and content is None else _text(content, "the content"),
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
        speaker = _expect(_first(turn, "role", "from"), "the role", str).strip().lower()
        role, content = _ROLES.get(speaker), _first(turn, "content", "value")
        if role is None:
            raise Malformed(f"the role {speaker!r:.40} is not one of {', '.join(_ROLES)}")
        if role == "tool":
            return self._answer(turn, content)
        self.check_answered()
        if role != "assistant":
            self.messages.append({"role": role, "content": _text(content, "the content")})
        elif speaker != "function_call":
            self.messages.append(_assistant(turn, content, _first(turn, "tool_calls", "function_call")))
        else:
            message, last = _assistant(turn, None, content), self.messages[-1] if self.messages else {}
            # ShareGPT gives what the assistant says, and each call that goes with it, a turn of its own.
            if last.get("weight") == message["weight"]:
                last["tool_calls"] += message["tool_calls"]
                last["reasoning_content"] += message["reasoning_content"]
            else:
                self.messages.append(message)


def _no_messages(names: list[str]) -> str:
    fields = ", ".join(f"{name!r:.40}" for name in names[:20]) or "none"
    hint = " (for plain documents, set data.format=text)" * ("text" in names)
    return f"the record has no field 'messages' or 'conversations'; it has {fields}{hint}"


def _messages(record: Message) -> list[Message]:
    if (turns := _first(record, *_TURNS)) is None:
        raise Malformed(_no_messages(list(record)))
    history = _History()
    for number, turn in enumerate(_expect(turns, "the list of messages", list), 1):
        try:
            history.add(_expect(turn, "it", dict))
        except Malformed as error:
            raise Malformed(f"in message {number}, {error}") from None
    history.check_answered()
    system = {"role": "system", "content": _text(record.get("system") or "", "'system'")}
    return [system] * bool(system["content"] and system not in history.messages[:1]) + history.messages


def read_conversation(record: Any) -> dict[str, Any]:
    """The arguments of `xtml.render`, or `Malformed`."""
    record = _expect(record, "the record", dict)

    def option(name: str, *kinds: type) -> Any:
        if record.get(name) in (None, ""):
            return None
        return _exact(_expect(record[name], repr(name), *kinds), repr(name))

    if media := [name for name in _MEDIA if record.get(name) and record[name] != "[]"]:
        raise Malformed(f"the record has {media[0]!r}, and only text is read")
    tools = option("tools", list) or option("functions", list) or []
    conversation = {
        "messages": _messages(record),
        "tools": [_expect(tool, "a tool", dict) for tool in tools],
        "thinking": option("thinking", bool) is not False,
        "effort": option("reasoning_effort", str),
        "tool_choice": option("tool_choice", str, dict),
        "response_format": option("response_format", dict),
    }
    if first_invalid(json.dumps(conversation, ensure_ascii=False, default=str)) is not None:
        raise Malformed("it has bytes that are not UTF-8, or half of a surrogate pair")
    return conversation


class _ChatReader(Reader[Record]):
    def choose(self, names: list[str]) -> Columns | BadRecord:
        if any(name in _TURNS for name in names):
            return Columns([name for name in names if name in _FIELDS])
        # `generate --messages` takes a table with a message in each row.
        return Columns(names) if {"role", "from"} & {*names} else BadRecord("", f"{_no_messages(names)}.")

    def is_json(self, head: str) -> bool:
        return head.startswith(("{", "["))

    def read_plain(self, text: io.TextIOWrapper) -> Iterator[BadRecord]:
        if text_head(text):
            yield _NOT_CHAT

    def read_tar(self, content: IO[bytes]) -> Iterator[BadRecord]:
        yield _NOT_CHAT


def read_records(file: InputFile) -> Iterator[Record | BadRecord]:
    """A file that cannot be read to its end, or that has an oversized record, ends with a `BadRecord` one."""
    return iter(_ChatReader(file))
