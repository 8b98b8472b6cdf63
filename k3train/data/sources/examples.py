"""A conversation, or a preference pair, as tokens that carry their own marks.

A token has 32 bits: the top one says that it is scored, the next that it ends a conversation, and the rest
are its id. A pair is its chosen conversation, and then its rejected one.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from k3train.chat.xtml import Malformed, Rendered, render
from k3train.data.batch import Chunk, Placed
from k3train.data.formats.chat_records import read_conversation, read_pair
from k3train.data.formats.documents import LeftOut
from k3train.data.formats.prompt_records import Blank
from k3train.data.formats.records import BadRecord, Record
from k3train.data.sources.fingerprint import Fingerprint
from k3train.data.sources.tokenizing import Tokenized
from k3train.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from k3train.data.images.chat import ChatImages

SCORED, LAST = np.uint32(2**31), np.uint32(2**30)


def _marked(conversation: Rendered) -> np.ndarray:
    tokens = conversation.ids.astype(np.uint32) | conversation.scored * SCORED
    tokens[-1] |= LAST
    return tokens


def _digest(*arrays: np.ndarray) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    tokens: np.ndarray
    digest: bytes  # its first four bytes decide whether it is held out
    images: Sequence[Placed] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def of(cls, conversation: Rendered) -> "Example":
        return cls(_marked(conversation), _digest(conversation.ids.astype("<u4"), conversation.scored))

    @classmethod
    def with_images(cls, conversation: Rendered, images: Sequence[Placed], placeholder: int) -> "Example":
        """Whether it is held out does not depend on how its images are scaled."""
        files = np.frombuffer("\n".join(image.url for image in images).encode(), np.uint8)
        ids = conversation.ids.astype("<u4")
        digest = _digest(ids[ids != placeholder], files)[:4] + _digest(ids, conversation.scored, files)[4:]
        return cls(_marked(conversation), digest, images)

    @classmethod
    def of_pair(cls, chosen: Rendered, rejected: Rendered) -> "Example":
        """Pairs that share a prompt are held out together."""
        tokens = np.concatenate([_marked(chosen), _marked(rejected)], dtype="<u4")
        prompt = chosen.ids[: chosen.scored.argmax()].astype("<u4")
        return cls(tokens, _digest(prompt)[:4] + _digest(tokens)[4:])


def _render(conversation: dict[str, Any], tokenizer: Tokenizer) -> Rendered:
    if not conversation["thinking"] and any(m.get("reasoning_content") for m in conversation["messages"]):
        raise Malformed("'thinking' is false, which would drop a message's reasoning")
    if not (rendered := render(tokenizer, **conversation)).scored.any():
        raise Malformed("it has no assistant message to learn from")
    return rendered


def _conversation(value: Any, tokenizer: Tokenizer, images: "ChatImages | None") -> Example:
    conversation = read_conversation(value, images.spanned if images else None)
    rendered = _render(conversation, tokenizer)
    if not images or not (placed := images.placed(rendered.ids, conversation["messages"])):
        return Example.of(rendered)
    return Example.with_images(rendered, placed, images.vision.media_placeholder_token_id)


def example_of(
    record: Record | BadRecord, tokenizer: Tokenizer, pairs: bool, images: "ChatImages | None" = None
) -> Example | LeftOut | BadRecord:
    if isinstance(record, BadRecord):
        return record
    try:
        if not pairs:
            return _conversation(record.value, tokenizer, images)
        chosen, rejected = (_render(side, tokenizer) for side in read_pair(record.value))
    except Blank:
        return LeftOut.EMPTY
    except Malformed as error:
        return BadRecord(
            record.place, f"{error}. Correct or remove the {'pair' if pairs else 'conversation'}."
        )
    return LeftOut.EQUAL if np.array_equal(chosen.ids, rejected.ids) else Example.of_pair(chosen, rejected)


def end_to_end(examples: Sequence[Example]) -> Tokenized:
    """Each counts as a document, whose hash is the first 64 bits of its digest."""
    tokens = np.concatenate([np.zeros(0, np.uint32), *(each.tokens for each in examples)], dtype="<u4")
    ends = np.cumsum([len(each) for each in examples], dtype=np.int64)
    hashes = np.frombuffer(b"".join(each.digest[:8] for each in examples), ">u8").astype(np.uint64)
    return Tokenized(tokens, ends, Fingerprint.of(tokens, ends), hashes=hashes)


def as_chunk(examples: Sequence[np.ndarray]) -> Chunk:
    """From the tokens of each, which may stop after any reply."""
    tokens = np.concatenate(examples)
    last = tokens & LAST > 0
    last[np.cumsum([len(each) for each in examples]) - 1] = True
    return Chunk((tokens & ~(SCORED | LAST)).astype(np.int32), last, None, tokens >= SCORED)
