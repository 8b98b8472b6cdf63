"""XTML, K3's chat format: OpenAI-style messages to tokens, and back."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from k3train.chat.markup import Malformed, Rendered, Scanner, Writer, marks_of
from k3train.tokenizers.base import Tokenizer

Message = dict[str, Any]

EFFORTS = ("low", "medium", "high", "max")
_TOOL_CHOICES = ("none", "auto", "required")
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def _type_of(value: Any) -> str:
    """An argument's `type` attribute."""
    return next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "null")


def _json(value: Any, separators: tuple[str, str]) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=separators)
    except (ValueError, TypeError, RecursionError) as error:
        raise Malformed(f"a value cannot be written as JSON ({error})") from None


def _option(out: Writer, kind: str, value: Any, words: Sequence[str] = ()) -> None:
    if isinstance(value, str) and value not in words:
        raise Malformed(f"the {kind} is {value!r}, not {' or '.join(words) or 'an object'}")
    if value:
        body = value if isinstance(value, str) else _json(value, (",", ":"))
        out.element("message", body, role="system", type=kind)


def _call(out: Writer, index: int, function: Message) -> None:
    out.open("call", tool=function["name"], index=str(index))
    for key, value in (function.get("arguments") or {}).items():
        text = value if isinstance(value, str) else _json(value, (", ", ": "))
        kind = "array" if isinstance(value, tuple) else _type_of(value)
        out.element("argument", text, key=key, type=kind)
    out.close("call")


def _content(message: Message) -> str:
    return "" if message.get("content") is None else message["content"]


def _assistant(out: Writer, message: Message, thinking: bool) -> None:
    out.open("message", role="assistant")
    out.scoring = message.get("weight") != 0
    if thinking:
        out.element("think", message.get("reasoning_content") or "")
    out.element("response", _content(message))
    if calls := message.get("tool_calls"):
        out.open("tools")
        for index, call in enumerate(calls, 1):
            _call(out, index, call["function"])
        out.close("tools")
    out.close("message")
    out.scoring = False


def _messages(out: Writer, messages: Sequence[Message], thinking: bool) -> None:
    results = 0
    for message in messages:
        role = message["role"]
        results = results + 1 if role == "tool" else 0
        if role == "assistant":
            _assistant(out, message, thinking)
        elif role == "tool":
            out.element("message", _content(message), role=role, tool=message["name"], index=str(results))
        elif role in ("system", "user"):
            out.element("message", _content(message), role=role)
        else:
            raise Malformed(f"the role {role!r} is not system, user, assistant or tool")


def render(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Sequence[Message] = (),
    thinking: bool = True,
    effort: str | None = None,
    tool_choice: str | Message | None = None,
    response_format: Message | None = None,
    prefix: bool = False,
    most: int | None = None,
) -> Rendered:
    """A conversation's tokens; with `prefix`, followed by the tags that start the next reply.

    Contents are strings, arguments are dicts, and tool results have a `name` and come in call order:
    `chat_records.read_conversation` brings the looser forms of data sets to that. A content with images is
    a list of strings and `Span`s. For `most`, see `Writer.finish`.
    """
    out = Writer(tokenizer)
    _option(out, "tool-declare", list(tools))
    _option(out, "thinking-effort", effort, EFFORTS)
    # The later options stand where the last reply would have seen them when it was sampled.
    ends_with_reply = bool(messages) and messages[-1]["role"] == "assistant" and not prefix
    history = len(messages) - ends_with_reply
    _messages(out, messages[:history], thinking)
    _option(out, "tool-choice", tool_choice, _TOOL_CHOICES)
    _option(out, "response-format", response_format)
    _messages(out, messages[history:], thinking)
    if prefix:
        out.open("message", role="assistant")
        out.open("think" if thinking else "response")
    return out.finish(most)


def render_turns(tokenizer: Tokenizer, messages: Sequence[Message], *, thinking: bool = True) -> np.ndarray:
    """What follows a sampled reply: its tools' results or a user's turn, then the next generation prefix."""
    return render(tokenizer, messages, thinking=thinking, prefix=True).ids


def _parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
        # Python also reads NaN, 1e999 and half a surrogate pair, which could not be written again.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise Malformed(f"{text[:40]!r} is not JSON") from None
    return value


def _parse_arguments(scanner: Scanner) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for key, kind in scanner.each("argument", "key", "type"):
        if key in arguments:
            raise Malformed(f"the argument {key!r} is given twice")
        text = scanner.body("argument")
        arguments[key] = text if kind == "string" else _parse_json(text)
        if _type_of(arguments[key]) != kind:
            raise Malformed(f"the argument {key!r} is not of type {kind!r}")
    return arguments


def _parse_calls(scanner: Scanner) -> list[Message]:
    calls: list[Message] = []
    scanner.open("tools")
    for name, index in scanner.each("call", "tool", "index"):
        if index != str(len(calls) + 1):
            raise Malformed(f"call {len(calls) + 1} has the index {index!r}")
        calls.append({"type": "function", "function": {"name": name, "arguments": _parse_arguments(scanner)}})
        scanner.close("call")
    scanner.close("tools")
    if not calls:
        raise Malformed("tools holds no call")
    return calls


def parse_reply(tokenizer: Tokenizer, ids: Iterable[int], *, thinking: bool = True) -> Message:
    """The tokens after the generation prefix, through <|end_of_msg|>. Broken UTF-8 becomes U+FFFD."""
    scanner, reasoning = Scanner(tokenizer, ids), ""
    if thinking:
        reasoning = scanner.body("think")
        scanner.open("response")
    content = scanner.body("response")
    calls = _parse_calls(scanner) if scanner.opens("tools") else []
    scanner.close("message")
    if not scanner.done():
        raise Malformed(f"the reply goes on after its end, at token {scanner.at}")
    return {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls}


def thinking_tokens(tokenizer: Tokenizer, ids: Iterable[int]) -> int:
    """How many tokens of a thinking-mode reply precede the tag that closes `think`. Without one, all do."""
    tokens, close = [int(i) for i in ids], marks_of(tokenizer).close
    scanner = Scanner(tokenizer, tokens)
    for at in (at for at, token in enumerate(tokens) if token == close):
        scanner.at = at
        try:
            scanner.close("think")
        except Malformed:
            continue
        return at
    return len(tokens)
