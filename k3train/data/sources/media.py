"""How documents with images are kept: tokens with one placeholder an item, a table of items, and their files.

Nothing here depends on the length of a row or on a model's limits.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.data.formats.interleaved import Interleaved, MediaItem
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

# The table's columns: the tokens from `<|media_begin|>` through `<|media_end|>`, and those of the item's
# document; its size; and where its files are.
COLUMNS = 9
BEGIN, END, FIRST, STOP, WIDTH, HEIGHT, FRAMES, OFFSET, LENGTH = range(COLUMNS)
_SPECIALS = ("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")
_LENGTH = struct.Struct("<Q")


class Media(NamedTuple):
    """Arrays, or anything that has their length and slices."""

    table: Any = np.zeros((0, COLUMNS), np.int64)
    files: Any = np.zeros(0, np.uint8)  # each frame's length, and then its bytes
    frames: int = 0  # the most that an item has

    def read(self, item: np.ndarray) -> Iterator[bytes]:
        data = self.files[item[OFFSET] : item[OFFSET] + item[LENGTH]].tobytes()
        while data:
            stop = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            yield data[_LENGTH.size : stop]
            data = data[stop:]


def shift(tokens: int, files: int) -> np.ndarray:
    """What to add to the rows of a table that comes after so many tokens and bytes."""
    return np.array([tokens] * 4 + [0, 0, 0, files, 0], np.int64)


def join_media(parts: Sequence[Media], tokens: Sequence[int]) -> Media:
    """`tokens` is the size of each part's text."""
    starts = (itertools.accumulate(sizes, initial=0) for sizes in (tokens, (len(x.files) for x in parts)))
    table = np.concatenate([part.table + shift(*at) for part, *at in zip(parts, *starts, strict=False)])
    return Media(table, np.concatenate([part.files for part in parts]), max(part.frames for part in parts))


def media_ids(tokenizer: Tokenizer) -> list[int]:
    """Of the beginning, the content, the placeholder and the end."""
    if missing := [name for name in _SPECIALS if name not in tokenizer.specials]:
        raise InputError(
            f"The data has images, but the tokenizer lacks the special tokens {', '.join(missing)}. Add them "
            "to its tokenizer.json, or use `bytes` or K3's."
        )
    return [tokenizer.specials[name] for name in _SPECIALS]


def encode_interleaved(
    documents: Sequence[Interleaved | str], tokenizer: Tokenizer
) -> tuple[np.ndarray, Media]:
    """As `Tokenizer.encode_documents`. An item is `<|media_begin|>image WxH` and then three more specials."""
    begin, *closing = media_ids(tokenizer)
    parts = [(document,) if isinstance(document, str) else document.parts for document in documents]
    texts = [x if isinstance(x, str) else f"{x.kind} {x.width}x{x.height}" for own in parts for x in own]
    encoded, files, size = iter(tokenizer.encode_batch(texts)), bytearray(), 0
    tokens: list[Any] = []
    table: list[list[int]] = []
    for own in parts:
        first, earlier = size, len(table)
        for part, ids in zip(own, encoded, strict=False):
            if isinstance(part, MediaItem):
                ids, offset = np.concatenate([[begin], ids, closing]), len(files)
                files += b"".join(_LENGTH.pack(len(frame)) + frame for frame in part.frames)
                shape = part.width, part.height, len(part.frames)
                table.append([size, size + len(ids), first, 0, *shape, offset, len(files) - offset])
            tokens.append(ids)
            size += len(ids)
        tokens.append([tokenizer.eos_id])
        size += 1
        for item in table[earlier:]:
            item[STOP] = size
    media = Media(np.array(table, np.int64), np.frombuffer(files, np.uint8), max(x[FRAMES] for x in table))
    return np.concatenate(tokens, dtype=tokenizer.dtype, casting="unsafe"), media
