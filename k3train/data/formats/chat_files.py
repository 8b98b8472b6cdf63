"""The records of a file of conversations, each with its place in the file."""

import io
from collections.abc import Iterator
from typing import IO

from k3train.data.formats.chat_records import FIELDS, TURNS, no_messages
from k3train.data.formats.files import InputFile
from k3train.data.formats.json_records import opening
from k3train.data.formats.readers import Reader
from k3train.data.formats.records import Bad, Columns, Found

_NOT_CHAT = Bad(
    "",
    "not JSON or a table, so it holds no conversations. Leave it out, with a glob if it is in a folder; or, "
    "to train on plain documents, set data.format=text.",
    ends_file=True,
)


class _ChatReader(Reader[Found]):
    def choose(self, names: list[str]) -> Columns | Bad:
        if any(name in TURNS for name in names):
            return Columns([name for name in names if name in FIELDS])
        # `generate --messages` takes a table with a message in each row.
        return Columns(names) if {"role", "from"} & {*names} else Bad("", f"{no_messages(names)}.")

    def convert(self, found: Found) -> Found:
        return found

    def is_json(self, head: str) -> bool:
        return head.startswith(("{", "["))

    def read_plain(self, text: io.TextIOWrapper) -> Iterator[Bad]:
        if opening(text):
            yield _NOT_CHAT

    def read_tar(self, content: IO[bytes]) -> Iterator[Bad]:
        yield _NOT_CHAT


def read_records(file: InputFile) -> Iterator[Found | Bad]:
    """A file that cannot be read to its end, or that has an oversized record, ends with a `Bad` one."""
    return iter(_ChatReader(file))
