"""Tokens back to messages: a sampled reply, or a whole conversation."""

import json
from collections.abc import Iterable
from typing import Any

from k3train.chat.markup import Malformed, Scanner, marks_of
from k3train.tokenizers.base import Tokenizer

Message = dict[str, Any]

# Each option's name in `render`, by the `type` of the system message that carries it.
OPTIONS = {
    "tool-declare": "tools",
    "thinking-effort": "effort",
    "tool-choice": "tool_choice",
    "response-format": "response_format",
}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def type_of(value: Any) -> str:
    """An argument's `type` attribute."""
    return next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "null")


def _json(text: str) -> Any:
    try:
        value = json.loads(text)
        # Python also reads NaN, 1e999 and half a surrogate pair, which could not be written again.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise Malformed(f"{text[:40]!r} is not JSON") from None
    return value


def _arguments(scanner: Scanner) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for key, kind in scanner.each("argument", "key", "type"):
        if key in arguments:
            raise Malformed(f"the argument {key!r} is given twice")
        text = scanner.body("argument")
        arguments[key] = text if kind == "string" else _json(text)
        if type_of(arguments[key]) != kind:
            raise Malformed(f"the argument {key!r} is not of type {kind!r}")
    return arguments


def _calls(scanner: Scanner) -> list[Message]:
    calls: list[Message] = []
    scanner.open("tools")
    for name, index in scanner.each("call", "tool", "index"):
        if index != str(len(calls) + 1):
            raise Malformed(f"call {len(calls) + 1} has the index {index!r}")
        calls.append({"type": "function", "function": {"name": name, "arguments": _arguments(scanner)}})
        scanner.close("call")
    scanner.close("tools")
    if not calls:
        raise Malformed("tools holds no call")
    return calls


def _reply(scanner: Scanner, thinking: bool) -> Message:
    reasoning = ""
    if thinking:
        reasoning = scanner.body("think")
        scanner.open("response")
    content = scanner.body("response")
    calls = _calls(scanner) if scanner.opens("tools") else []
    scanner.close("message")
    return {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls}


def parse_reply(tokenizer: Tokenizer, ids: Iterable[int], *, thinking: bool = True) -> Message:
    """The tokens after the generation prefix, through <|end_of_msg|>. Broken UTF-8 becomes U+FFFD."""
    scanner = Scanner(tokenizer, ids)
    message = _reply(scanner, thinking)
    if not scanner.done():
        raise Malformed(f"the reply goes on after its end, at token {scanner.at}")
    return message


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


def parse(tokenizer: Tokenizer, ids: Iterable[int]) -> dict[str, Any]:
    """The inverse of `render`: its `messages`, its options, and `thinking` if an assistant speaks."""
    scanner, messages = Scanner(tokenizer, ids), list[Message]()
    parsed: dict[str, Any] = {"messages": messages}
    results = 0
    while not scanner.done():
        found = scanner.attributes("message")
        role, option = found.pop("role", None), OPTIONS.get(found.get("type", ""))
        results = results + 1 if role == "tool" else 0
        if role == "assistant" and not found:
            thinking = parsed.setdefault("thinking", scanner.opens("think"))
            scanner.open("think" if thinking else "response")
            messages.append(_reply(scanner, thinking))
        elif role in ("system", "user") and not found:
            messages.append({"role": role, "content": scanner.body("message")})
        elif role == "tool" and found.keys() == {"tool", "index"} and found["index"] == str(results):
            messages.append({"role": role, "name": found["tool"], "content": scanner.body("message")})
        elif role == "system" and len(found) == 1 and option and option not in parsed:
            body = scanner.body("message")
            parsed[option] = body if body.isalpha() else _json(body)
        else:
            raise Malformed(f"after {len(messages)} messages, one has the role {role!r} and {found}")
    return parsed
