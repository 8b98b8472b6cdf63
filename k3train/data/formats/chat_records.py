"""Files of conversations and of preference pairs, whose records become the arguments of `xtml.render`."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

from k3train.chat.xtml import Malformed, Message
from k3train.data.formats import pair_records, prompt_records
from k3train.data.formats.files import InputFile
from k3train.data.formats.json_records import text_head
from k3train.data.formats.messages import TURNS, Spanner, exact, expect, first_of, read_messages, text_of
from k3train.data.formats.pair_records import has_sides
from k3train.data.formats.prompt_records import DETAILS, PROMPTS, filled, folded, has_prompt_and_reply
from k3train.data.formats.readers import Reader
from k3train.data.formats.records import BadRecord, Columns, Record, first_invalid

_MEDIA = ("image", "images", "videos", "audios")
_OPTIONS = ("system", "tools", "functions", "thinking", "reasoning_effort", "tool_choice", "response_format")
# All that is read of a record of messages, of one with a prompt and a reply, and of a pair.
_FIELDS = {*TURNS, *_MEDIA, *_OPTIONS}
_PROMPT_FIELDS = {*_MEDIA, *_OPTIONS, *prompt_records.FIELDS}
_PAIR_FIELDS = {*_FIELDS, *_PROMPT_FIELDS, *pair_records.FIELDS} - {*prompt_records.REPLIES, "label"}

_NOT_CHAT = BadRecord(
    "",
    "not JSON or a table, so it holds no conversations. Leave it out, with a glob if it is in a folder; or, "
    "to train on plain documents, set data.format=text.",
    ends_file=True,
)


def _lacks(names: list[str], pairs: bool) -> str:
    fields = ", ".join(f"{name!r:.40}" for name in names[:20]) or "none"
    if pairs:
        return f"a preference pair needs the fields 'chosen' and 'rejected'; the record has {fields}"
    hint = " (for plain documents, set data.format=text)" * ("text" in names)
    hint += " (preference pairs are for the objective dpo)" * has_sides(names)
    return (
        "the record has no field 'messages' or 'conversations', nor a prompt and a reply, such as 'prompt' "
        f"and 'completion', 'instruction' and 'output', or 'question' and 'answer'; it has {fields}{hint}"
    )


def _messages(record: Message, spanned: Spanner | None) -> list[Message]:
    if (turns := first_of(record, *TURNS)) is None:
        raise Malformed(_lacks(list(record), pairs=False))
    messages = read_messages(turns, spanned)
    system = {"role": "system", "content": text_of(record.get("system") or "", "'system'")}
    return [system] * bool(system["content"] and system not in messages[:1]) + messages


def read_conversation(record: Any, spanned: Spanner | None = None) -> dict[str, Any]:
    """The arguments of `xtml.render`, or `Malformed`."""
    record = expect(record, "the record", dict)
    if first_of(record, *TURNS) in (None, "") and has_prompt_and_reply(record):
        record = prompt_records.with_messages(filled(record, _PROMPT_FIELDS))

    def option(name: str, *kinds: type) -> Any:
        if record.get(name) in (None, ""):
            return None
        return exact(expect(record[name], repr(name), *kinds), repr(name))

    if media := [name for name in _MEDIA if record.get(name) and record[name] != "[]"]:
        raise Malformed(f"the record has {media[0]!r}, and only text is read")
    tools = option("tools", list) or option("functions", list) or []
    conversation = {
        "messages": _messages(record, spanned),
        "tools": [expect(tool, "a tool", dict) for tool in tools],
        "thinking": option("thinking", bool) is not False,
        "effort": option("reasoning_effort", str),
        "tool_choice": option("tool_choice", str, dict),
        "response_format": option("response_format", dict),
    }
    if first_invalid(json.dumps(conversation, ensure_ascii=False, default=str)) is not None:
        raise Malformed("it has bytes that are not UTF-8, or half of a surrogate pair")
    return conversation


def read_pair(record: Any) -> list[dict[str, Any]]:
    """The chosen and the rejected conversation, whole, with only what follows their prompt scored."""
    if not has_sides(record := expect(record, "the record", dict)):
        raise Malformed(_lacks(list(record), pairs=True))
    names_a_prompt = not {*PROMPTS, *DETAILS, *TURNS}.isdisjoint(map(folded, record))
    records = pair_records.with_messages(filled(record, _PAIR_FIELDS), names_a_prompt)
    chosen, rejected = sides = list(map(read_conversation, records))
    pair_records.score_the_replies(chosen["messages"], rejected["messages"])
    return sides


class ChatReader(Reader[Record]):
    def __init__(self, file: InputFile, pairs: bool = False, read_on: bool = False) -> None:
        super().__init__(file, read_on)
        self._pairs = pairs

    def choose(self, names: list[str]) -> Columns | BadRecord:
        lacking = BadRecord("", f"{_lacks(names, self._pairs)}.")
        if self._pairs:
            return Columns([x for x in names if folded(x) in _PAIR_FIELDS]) if has_sides(names) else lacking
        prompts = [x for x in names if folded(x) in _PROMPT_FIELDS] if has_prompt_and_reply(names) else []
        if any(name in TURNS for name in names):
            return Columns([name for name in names if name in _FIELDS or name in prompts])
        if {"role", "from"} & {*names}:  # `generate --messages` takes a table with a message in each row.
            return Columns(names)
        # A CSV file's names are then offered again in lower case.
        return Columns(prompts) if prompts and {*TURNS}.isdisjoint(map(folded, names)) else lacking

    def is_json(self, head: str) -> bool:
        return head.startswith(("{", "["))

    def read_plain(self, text: io.TextIOWrapper) -> Iterator[BadRecord]:
        if text_head(text):
            yield _NOT_CHAT

    def read_tar(self, content: IO[bytes]) -> Iterator[BadRecord]:
        yield _NOT_CHAT


def read_records(file: InputFile, pairs: bool = False) -> Iterator[Record | BadRecord]:
    """A file that cannot be read to its end, or that has an oversized record, ends with a `BadRecord` one."""
    return iter(ChatReader(file, pairs))
