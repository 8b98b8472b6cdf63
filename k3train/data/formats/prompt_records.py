"""Records with a prompt in one field and its reply in another: TRL's, Alpaca's, and questions and answers."""

import re
from collections.abc import Iterable
from typing import Any

from k3train.chat.xtml import Malformed, Message
from k3train.data.formats.messages import ROLES, expect, role_of

PROMPTS = ("prompt", "instruction", "question", "query", "problem")
DETAILS = ("input", "inputs", "context")  # each goes on a line after the prompt, or stands for it
REPLIES = ("completion", "output", "response", "answer", "solution", "target", "targets")
SYSTEMS = ("system", "system_prompt")
_CHOICES = ("choices", "options")
FIELDS = (*PROMPTS, *DETAILS, *REPLIES, *SYSTEMS, *_CHOICES, "history", "label")

# Messages as text, in JSON or as Python prints them. The second is then refused, not learnt as prose.
_STARTS_AS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']\s*:""")
_HAS_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


class Blank(Malformed):
    """A record whose prompt or reply was left empty. Training leaves it out, and counts it."""


def folded(name: str) -> str:
    return name.strip().lower()


def has_prompt_and_reply(names: Iterable[str]) -> bool:
    own = set(map(folded, names))
    return not own.isdisjoint(REPLIES) and not own.isdisjoint((*PROMPTS, *DETAILS))


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def filled(record: Message, known: Iterable[str]) -> Message:
    """The known fields that are not blank, by their names in lower case."""
    fields: Message = {}
    for name, value in record.items():
        if (own := folded(name)) in known and not is_blank(value) and fields.setdefault(own, value) != value:
            raise Malformed(f"two fields are named {own!r}, but for case or spaces, and they differ")
    return fields


def one_of(fields: Message, names: Iterable[str], what: str) -> str | None:
    """The name that the record uses. Several may repeat one value."""
    found = [name for name in names if name in fields]
    if other := next((name for name in found if fields[name] != fields[found[0]]), None):
        raise Malformed(f"both {found[0]!r} and {other!r} could be {what}, so one needs another name")
    return found[0] if found else None


def _text(value: Any, name: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):  # As a table's writer guessed its type.
        return str(value)
    return expect(value, repr(name), str)


def text_or_turns(fields: Message, name: str) -> str | list[Message]:
    value = fields[name]
    if isinstance(value, str) and _STARTS_AS_MESSAGES.match(value) and _HAS_A_ROLE.search(value):
        value = expect(value, f"{name!r}, which looks like messages,", list, dict)
    if not isinstance(value, list | dict):
        return _text(value, name)
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns):
        raise Malformed(f"{name!r} is {value!r:.40}, and must be one string, or messages with a role")
    return turns


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _history(fields: Message) -> list[Message]:
    turns = []
    for item in expect(fields.get("history", []), "'history'", list):
        if isinstance(item, dict):
            turns.append(item)
        elif isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            raise Malformed(f"'history' holds {item!r:.40}, and must hold [prompt, reply] pairs or messages")
    return turns


def prompt_of(fields: Message) -> list[Message]:
    """The turns before the reply, or none. Replies in `history` are scored, and those in a prompt are not."""
    if choices := [name for name in _CHOICES if fields.get(name, "[]") != "[]"]:
        raise Malformed(f"the record has {choices[0]!r}, which must be written into the prompt to be read")
    names = [name for name in (one_of(fields, PROMPTS, "the prompt"), *DETAILS) if name and name in fields]
    parts = [text_or_turns(fields, name) for name in names]
    texts = [part for part in parts if isinstance(part, str)]
    if len(parts) > max(len(texts), 1):
        raise Malformed(f"{' and '.join(map(repr, names))} cannot be one prompt, as not all are text")
    if not parts:
        return []
    turns = as_turns("\n".join(texts) or parts[0], "user")
    return _history(fields) + [turn | {"weight": 0} for turn in turns]


def joined(prompt: list[Message], reply: list[Message], name: str) -> list[Message]:
    before, first = role_of(prompt[-1]), role_of(reply[0])
    if before == first == "assistant":
        raise Malformed(f"the prompt ends with an assistant message, which {name!r} may continue or follow")
    if first in ("user", "system") and before in ("user", "tool"):
        raise Malformed(f"{name!r} starts with a {first} message, so it is not a reply to the prompt")
    return prompt + reply


def system_of(fields: Message) -> Any:
    return fields.get(one_of(fields, SYSTEMS, "the system message") or "")


def with_messages(fields: Message) -> Message:
    """The same conversation as a record of `messages`. `fields` are as `filled` gives them."""
    if str(fields.get("label")).lower() == "false":
        raise Malformed("'label' is false, which marks a reply that is not to be learnt")
    prompt, name = prompt_of(fields), one_of(fields, REPLIES, "the reply")
    if not (prompt and name):
        raise Blank(f"the {'reply' if prompt else 'prompt'} is empty")
    messages = joined(prompt, as_turns(text_or_turns(fields, name), "assistant"), name)
    return fields | {"messages": messages, "system": system_of(fields)}
