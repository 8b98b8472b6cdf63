"""Records of a prompt with a chosen and a rejected reply, as TRL and LLaMA-Factory have them."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from k3train.chat.xtml import Malformed, Message
from k3train.data.formats.messages import TURNS, first_of, role_of
from k3train.data.formats.prompt_records import (
    Blank,
    as_turns,
    folded,
    joined,
    one_of,
    prompt_of,
    system_of,
    text_or_turns,
)

_SIDES = {"chosen": ("chosen", "chosen_response"), "rejected": ("rejected", "rejected_response")}
FIELDS = (*_SIDES["chosen"], *_SIDES["rejected"])
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def has_sides(names: Iterable[str]) -> bool:
    own = set(map(folded, names))
    return not any(own.isdisjoint(spellings) for spellings in _SIDES.values())


def _transcript(side: str | list[Message]) -> str | list[Message]:
    """The turns of a text that goes `Human: ...` and `Assistant: ...`, with a blank line before each."""
    if not isinstance(side, str) or (parts := _SPEAKER.split(side))[:2] != ["", "Human"]:
        return side
    return [{"role": role, "content": text} for role, text in zip(parts[1::2], parts[2::2], strict=True)]


def _opens(side: str | list[Message]) -> bool:
    return not isinstance(side, str) and role_of(side[0]) in ("system", "user")


def _said(turns: list[Message]) -> list[tuple[str | None, Any]]:
    return [(role_of(turn), first_of(turn, "content", "value")) for turn in turns]


def _from_shared_words(chosen: str, rejected: str) -> list[list[Message]]:
    shared = os.path.commonprefix([chosen.rstrip(), rejected.rstrip()])
    if not (found := re.match(r"(.*\S)\s", shared, re.DOTALL)):
        raise Malformed("there is no 'prompt', and 'chosen' and 'rejected' do not start with the same words")
    replies = (side[found.end(1) :].lstrip() for side in (chosen, rejected))
    return [as_turns(found[1], "user") + as_turns(reply, "assistant") for reply in replies]


def _prompt(fields: Message) -> list[Message]:
    own, name = prompt_of(fields), one_of(fields, TURNS, "the prompt")
    if own and name:
        raise Malformed(f"both {name!r} and another field could be the prompt, so one needs another name")
    if name:
        return as_turns(text_or_turns(fields, name), "user")
    turns = _transcript(text) if isinstance(text := fields.get("prompt"), str) else ""
    # A transcript that ends by giving the assistant its turn.
    return turns[:-1] if isinstance(turns, list) and _said(turns)[-1] == ("assistant", "") else own


def _whole_sides(fields: Message, names_a_prompt: bool) -> list[list[Message]]:
    names = [one_of(fields, spellings, f"the {side} reply") for side, spellings in _SIDES.items()]
    if not (names[0] and names[1]):
        raise Blank("a reply is empty")
    sides = [text_or_turns(fields, name) for name in (names[0], names[1])]
    if all(_opens(_transcript(side)) for side in sides):
        # Any prompt beside them repeats their start, unless it is a list of earlier messages.
        wholes = [as_turns(_transcript(side), "user") for side in sides]
        before = text_or_turns(fields, "prompt") if "prompt" in fields else ""
        if isinstance(before, str) or _said(before) == _said(wholes[0][: len(before)]):
            return wholes
    if prompt := _prompt(fields):
        return [joined(prompt, as_turns(x, "assistant"), name) for x, name in zip(sides, _SIDES, strict=True)]
    if names_a_prompt:
        raise Blank("the prompt is empty")
    if isinstance(sides[0], str) and isinstance(sides[1], str):
        return _from_shared_words(sides[0], sides[1])
    raise Malformed("there is no 'prompt', and 'chosen' or 'rejected' does not start with one")


def with_messages(fields: Message, names_a_prompt: bool) -> list[Message]:
    """The chosen and the rejected conversation, each as a record of `messages`."""
    common = fields | {"system": system_of(fields)}
    return [common | {"messages": side} for side in _whole_sides(fields, names_a_prompt)]


def score_the_replies(chosen: list[Message], rejected: list[Message]) -> None:
    """The prompt is all that the two share before their last messages. Only what follows it is scored."""
    for message in (*chosen, *rejected):
        message["weight"] = 0
    same = (a == b for a, b in zip(chosen[:-1], rejected[:-1], strict=False))
    shared = len(list(itertools.takewhile(bool, same)))
    for name, side in zip(_SIDES, (chosen, rejected), strict=True):
        if side[-1]["role"] != "assistant":
            raise Malformed(f"{name!r} does not end with an assistant message")
        if (role := side[shared]["role"]) != "assistant":
            raise Malformed(
                f"the two sides differ in message {shared + 1}, a {role}'s, and so in their prompt"
            )
        for message in side[shared:]:
            message["weight"] = 1
