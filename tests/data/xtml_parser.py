"""Reads a whole conversation back from its tokens, to check `render` against."""

import json

from k3train.chat import xtml
from k3train.chat.markup import Scanner, marks_of

# Each option's name in `render`, by the `type` of the system message that carries it.
OPTIONS = {
    "tool-declare": "tools",
    "thinking-effort": "effort",
    "tool-choice": "tool_choice",
    "response-format": "response_format",
}


def parse(tokenizer, ids):
    """The inverse of `render`: its `messages`, its options, and `thinking` if an assistant speaks."""
    ids, messages, results = list(ids), [], 0
    scanner, parsed = Scanner(tokenizer, ids), {"messages": messages}
    while not scanner.done():
        found = scanner.attributes("message")
        role = found.pop("role")
        results = results + 1 if role == "tool" else 0
        if role == "assistant":
            thinking = parsed.setdefault("thinking", scanner.opens("think"))
            scanner.open("think" if thinking else "response")
            start, scanner.at = scanner.at, ids.index(marks_of(tokenizer).end, scanner.at) + 1
            messages.append(xtml.parse_reply(tokenizer, ids[start : scanner.at], thinking=thinking))
        elif role == "tool":
            assert found.pop("index") == str(results)
            messages.append({"role": role, "name": found.pop("tool"), "content": scanner.body("message")})
        elif role == "system" and found:
            option, body = OPTIONS[found.pop("type")], scanner.body("message")
            assert option not in parsed
            parsed[option] = body if body.isalpha() else json.loads(body)
        else:
            messages.append({"role": role, "content": scanner.body("message")})
        assert not found
    return parsed
