"""Conversations and preference pairs in `prepare`: knows them by their fields, and renders them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from k3train.console import log
from k3train.data.formats.chat_records import ChatReader
from k3train.data.formats.documents import Cursor, DocumentBatch, Origin, read_batches
from k3train.data.formats.files import InputFile
from k3train.data.formats.messages import TURNS
from k3train.data.formats.pair_records import has_sides
from k3train.data.formats.prompt_records import folded, has_prompt_and_reply
from k3train.data.formats.readers import format_of
from k3train.data.formats.records import BadRecord, Columns, Record
from k3train.data.sources.examples import end_to_end, example_of
from k3train.data.sources.tokenizing import Tokenized
from k3train.tokenizers.base import Tokenizer

_FILES_TRIED, _RECORDS_TRIED = 8, 100


class _FieldReader(ChatReader):
    """Reads no row of a table."""

    header: Sequence[str] = ()

    def choose(self, names: list[str]) -> Columns | BadRecord:
        self.header = names
        return BadRecord("", "only the header is wanted")

    def fields(self) -> Sequence[str]:
        """Of the header, or of the first record."""
        for record in itertools.islice(self, _RECORDS_TRIED):
            if isinstance(record, Record) and isinstance(record.value, dict):
                return list(record.value)
        return self.header


def format_by_fields(files: Sequence[InputFile]) -> str:
    """`text`, `chat` or `pairs`. Records that have a field `text` are documents."""
    tried = (_FieldReader(x).fields() for x in files[:_FILES_TRIED] if format_of(x.path) != "WebDataset")
    names = set(map(folded, next(filter(None, tried), ())))
    is_chat = has_prompt_and_reply(names) or not names.isdisjoint(TURNS)
    found = "pairs" if has_sides(names) else "chat" if is_chat else "text"
    if found != "text" and "text" in names:
        log.warning(f"Reading the field 'text' as documents. To fine-tune on them, add --format {found}.")
        return "text"
    return found


def tokenize_examples(
    files: Sequence[InputFile], tokenizer: Tokenizer, pairs: bool, skip_bad: bool, start: Cursor
) -> Iterator[tuple[DocumentBatch, Tokenized]]:
    def open_file(file: InputFile, done: int) -> tuple[ChatReader, Iterator[tuple[Origin, Any]]]:
        reader, origin = ChatReader(file, pairs, read_on=skip_bad), Origin(file.path, "")
        found = (x if i < done else example_of(x, tokenizer, pairs) for i, x in enumerate(reader))
        return reader, ((origin, each) for each in found)

    return ((batch, end_to_end(batch.texts)) for batch in read_batches(files, open_file, skip_bad, start))
