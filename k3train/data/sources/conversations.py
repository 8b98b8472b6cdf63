"""Files of conversations as a source: whole ones packed into rows, with loss on the assistant's tokens."""

import bisect
import hashlib
import json
from collections.abc import Iterator, Sequence

import numpy as np

from k3train.chat.xtml import Malformed, Rendered, marks_of, render
from k3train.console import log
from k3train.data.batch import Chunk
from k3train.data.formats.chat_records import read_conversation, read_records
from k3train.data.formats.files import InputFile
from k3train.data.formats.records import BadRecord, Record
from k3train.data.sources.base import PackedSource, held_count
from k3train.data.sources.hash_split import threshold
from k3train.data.sources.spans import Split
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

_PROBLEMS_SHOWN = 5
_SLOW_BYTES = 2**24


def best_fit(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Each row's items. The longest goes first, and each into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rows_by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # its keys, in order
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        if (at := bisect.bisect_left(rooms, lengths[item])) == len(rooms):
            room, row = seq_len, list[int]()
            rows.append(row)
        else:
            room, row = rooms[at], rows_by_room[rooms[at]].pop()
            if not rows_by_room[room]:
                del rows_by_room[rooms.pop(at)]
        row.append(item)
        if (room := room - lengths[item]) not in rows_by_room:
            bisect.insort(rooms, room)
        rows_by_room.setdefault(room, []).append(row)
    return rows


def _digest(conversation: Rendered) -> bytes:
    return hashlib.sha256(conversation.ids.astype("<u4").tobytes() + conversation.scored.tobytes()).digest()


def _held_by_hash(shuffled: Sequence[Rendered], share: float) -> int:
    """How many have a hash within the share. Failing any, the first and its duplicates; and never all."""

    def hash_of(conversation: Rendered) -> int:
        return int.from_bytes(_digest(conversation)[:4])

    for limit in (threshold(share), hash_of(shuffled[0]) + 1) if share else ():
        if 0 < (held := bisect.bisect_left(shuffled, limit, key=hash_of)) < len(shuffled):
            return held
    return 0


class Conversations(PackedSource):
    """Conversations are held out before they are packed, so that they are the same at any row length."""

    has_answers = True

    def __init__(
        self, conversations: Sequence[Rendered], seq_len: int, held_out: float, by_count: bool = False
    ) -> None:
        """`by_count` holds out just that share, as in a data position of version 1."""

        def packed(part: Sequence[Rendered]) -> list[list[Rendered]]:
            return [[part[i] for i in row] for row in best_fit([len(each.ids) for each in part], seq_len)]

        # The order of their hashes is a shuffle that no renaming or sorting of the files changes.
        shuffled = sorted(conversations, key=_digest)
        self.documents = len(shuffled)
        held = held_count(self.documents, held_out) if by_count else _held_by_hash(shuffled, held_out)
        training = packed(shuffled[held:])
        self._rows, self._cut = training + packed(shuffled[:held]), len(training) * seq_len
        described = b"".join([f"chat {seq_len} {held}".encode(), *map(_digest, shuffled)])
        self.fingerprint = hashlib.sha256(described).hexdigest()[:32]
        super().__init__(len(self._rows), seq_len)

    def row(self, number: int) -> Chunk:
        ids, scored = zip(*self._rows[number], strict=True)
        last = np.zeros(sum(map(len, ids)), bool)
        last[np.cumsum([len(each) for each in ids]) - 1] = True
        return Chunk(np.concatenate(ids), last, None, np.concatenate(scored))

    def split(self, share: float) -> Split:
        """By the share that it was packed for."""
        return self.blocks.split_at(self._cut)


def _render(record: Record, tokenizer: Tokenizer, seq_len: int) -> Rendered | BadRecord:
    try:
        conversation = read_conversation(record.value)
        size = len(json.dumps(conversation, ensure_ascii=False, default=str))
        if size > max(2**20, 64 * seq_len):
            problem = (
                f"the conversation has {size:,} characters, far more than a row of {seq_len:,} tokens holds."
            )
            return BadRecord(record.place, problem, ends_file=True)
        if not conversation["thinking"] and any(m.get("reasoning_content") for m in conversation["messages"]):
            raise Malformed("'thinking' is false, which would drop a message's reasoning")
        ids, scored = render(tokenizer, **conversation)
        if not scored.any():
            raise Malformed("it has no assistant message to learn from")
    except Malformed as error:
        return BadRecord(record.place, f"{error}. Correct or remove the conversation.")
    return Rendered(ids.astype(tokenizer.dtype), scored)


def _read(files: Sequence[InputFile], tokenizer: Tokenizer, seq_len: int) -> Iterator[Rendered]:
    """Reads on after a problem, so that one message gives the extent of them all."""
    shown: list[str] = []
    problems = longest = 0
    for file in files:
        for record in read_records(file):
            result = record if isinstance(record, BadRecord) else _render(record, tokenizer, seq_len)
            if isinstance(result, Rendered):
                longest = max(longest, size := len(result.ids))
                if size <= seq_len:
                    yield result
                    continue
                result = BadRecord(
                    record.place, f"the conversation has {size:,} tokens, and a row {seq_len:,}."
                )
            if (problems := problems + 1) <= _PROBLEMS_SHOWN:
                shown.append(result.message(file.path))
            if result.ends_file:
                break
    if problems > len(shown):
        shown.append(f"... and {problems - len(shown):,} more.")
    if longest > seq_len:
        shown.append(
            f"Conversations are never cut. Raise train.seq_len to at least {longest}, the length of the "
            "longest, or remove the long ones."
        )
    if shown:
        raise InputError("\n".join(shown))


def read_conversations(
    path: str, files: Sequence[InputFile], tokenizer: Tokenizer, seq_len: int
) -> list[Rendered]:
    """`path` names the files in messages."""
    marks_of(tokenizer)
    if sum(file.size for file in files) > _SLOW_BYTES:
        log.info("Reading the conversations of %s.", path)
    if not (conversations := list(_read(files, tokenizer, seq_len))):
        raise InputError(f"{path} holds no conversations.")
    return conversations
