"""The chat template of an export: XTML in Jinja, fitted to the tokenizer and tried against `xtml.render`."""

import functools
import json
from importlib import resources
from typing import Any

import jinja2
import tokenizers

from k3train.chat import xtml
from k3train.chat.markup import marks_of
from k3train.console import log
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.files import CUT, GUARD

_UNMATCHED = (
    "No chat template gives k3train's ids with this tokenizer. Take them from k3train.chat.xtml.render."
)
# A tokenizer merges these with the quotes around them, if it merges any.
_KEYS = ("a", "Key9", "1", "", " a ", "_a_", "-a.", "/a)", "$a'", "(a?", '"&', "<a>", "é")


@functools.cache
def _body() -> tuple[str, jinja2.Template]:
    """Its text, and the same as transformers runs it."""

    def raise_exception(message: str) -> None:
        raise InputError(message)

    text = (resources.files(__package__) / "carried" / "xtml.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return text, environment.from_string(text, globals={"raise_exception": raise_exception})


def _trials() -> tuple[list[xtml.Message], ...]:
    """Conversations with plain tags, and with odd ones."""

    def conversation(name: str, keys: tuple[str, ...]) -> list[xtml.Message]:
        call = {"function": {"name": name, "arguments": dict.fromkeys(keys, "a")}}
        return [
            {"role": "user", "content": " the end "},
            {"role": "assistant", "reasoning_content": "a", "content": "the", "tool_calls": [call]},
            {"role": "tool", "name": name, "content": "1"},
        ]

    return conversation("tool", ("key",)), *(conversation("tool", (key,)) for key in _KEYS)


def chat_template(tokenizer: Tokenizer, definition: str) -> str | None:
    """For `definition`, the exported `tokenizer.json`. None if the tokenizer cannot hold a conversation."""
    try:
        marks_of(tokenizer)
    except InputError:
        return None
    (text, template), theirs = _body(), tokenizers.Tokenizer.from_str(definition)
    # In two parts, since some programs take a template that spells a token for another model's.
    specials = [[name[0], name[1:]] for name in tokenizer.specials]
    settings: dict[str, Any] = {"cut": CUT, "guard": GUARD, "specials": specials, "guards": True}

    def agrees(messages: list[xtml.Message], cuts: str) -> bool:
        try:
            ours = xtml.render(tokenizer, messages).ids.tolist()
        except InputError:  # The tokenizer does not cover it, so no model has seen it.
            return True
        rendered = template.render(settings, messages=messages, cuts=cuts)
        return theirs.encode(rendered, add_special_tokens=False).ids == ours

    fitting = (cuts for cuts in ("edges", "all", "none") if all(agrees(each, cuts) for each in _trials()))
    if (cuts := next(fitting, None)) is None:
        log.warning(_UNMATCHED)
        return f"{{{{ raise_exception({json.dumps(_UNMATCHED)}) }}}}"
    spelled = " a".join(tokenizer.specials) + "".join(tokenizer.specials)
    settings |= {"cuts": cuts, "guards": agrees([{"role": "user", "content": spelled}], cuts)}
    lines = (f"{{%- set {key} = {json.dumps(x, ensure_ascii=False)} -%}}\n" for key, x in settings.items())
    return "".join(lines) + text
