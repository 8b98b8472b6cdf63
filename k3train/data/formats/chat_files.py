"""The records of a file of conversations, each with its place in the file."""

import io
from collections.abc import Iterator
from typing import IO

from k3train.data.formats.chat_records import FIELDS, TURNS, no_messages
from k3train.data.formats.files import InputFile
from k3train.data.formats.json_records import opening
from k3train.data.formats.readers import Reader
from k3train.data.formats.records import BadRecord, Columns, Found

_NOT_CHAT = BadRecord(
    "",
    "not JSON or a table, so it holds no conversations. Leave it out, with a glob if it is in a folder; or, "
    "to train on plain documents, set data.format=text.",
    ends_file=True,
)


class _ChatReader(Reader[Found]):
    def choose(self, names: list[str]) -> Columns | BadRecord:
        if any(name in TURNS for name in names):
            return Columns([name for name in names if name in FIELDS])
        # `generate --messages` takes a table with a message in each row.
        return Columns(names) if {"role", "from"} & {*names} else BadRecord("", f"{no_messages(names)}.")

    def convert(self, found: Found) -> Found:
        return found

    def is_json(self, head: str) -> bool:
        return head.startswith(("{", "["))

    def read_plain(self, text: io.TextIOWrapper) -> Iterator[BadRecord]:
        if opening(text):
            yield _NOT_CHAT

    def read_tar(self, content: IO[bytes]) -> Iterator[BadRecord]:
        yield _NOT_CHAT


def read_records(file: InputFile) -> Iterator[Found | BadRecord]:
    """A file that cannot be read to its end, or that has an oversized record, ends with a `BadRecord` one."""
    return iter(_ChatReader(file))
