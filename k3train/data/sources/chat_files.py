"""Files of conversations or of preference pairs, tokenised into memory."""

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from k3train.chat.xtml import marks_of
from k3train.console import log
from k3train.data.formats.chat_records import read_records
from k3train.data.formats.documents import LeftOut
from k3train.data.formats.files import InputFile
from k3train.data.formats.records import BadRecord
from k3train.data.sources.base import held_count
from k3train.data.sources.conversations import Examples, held_limit, too_long_advice
from k3train.data.sources.examples import Example, end_to_end, example_of
from k3train.data.sources.length_index import index_parts
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from k3train.data.images.chat import ChatImages

_PROBLEMS_SHOWN = 5
_SLOW_BYTES = 2**24


def _read(
    files: Sequence[InputFile],
    tokenizer: Tokenizer,
    pairs: bool,
    most: int | None,
    images: "ChatImages | None",
) -> Iterator[Example | LeftOut]:
    """Reads on after a problem, so that one message gives the extent of them all."""
    shown: list[str] = []
    problems = longest = 0
    for file in files:
        for record in read_records(file, pairs):
            result = example_of(record, tokenizer, pairs, images)
            if isinstance(result, Example) and most and (size := len(result)) > most:
                longest, kind = max(longest, size), "pair" if pairs else "conversation"
                result = BadRecord(record.place, f"the {kind} has {size:,} tokens, and a row {most:,}.")
            if not isinstance(result, BadRecord):
                yield result
                continue
            if (problems := problems + 1) <= _PROBLEMS_SHOWN:
                shown.append(result.message(file.path))
            if result.ends_file:
                break
    if problems > len(shown):
        shown.append(f"... and {problems - len(shown):,} more.")
    if shown:
        raise InputError("\n".join(shown + [too_long_advice(longest)] * bool(longest)))


def in_memory(
    found: Sequence[Example | LeftOut], share: float, pairs: bool = False, by_count: bool = False
) -> tuple[Examples, int]:
    """With the hash below which they are held out. `by_count` is the rule of data positions of version 1."""
    shuffled = sorted((each for each in found if isinstance(each, Example)), key=lambda each: each.digest)
    tokens, ends, _, _, hashes = end_to_end(shuffled)
    if by_count and not pairs:  # Just that share, though it may part duplicates.
        hashes, limit = np.arange(len(ends), dtype=np.uint64) << np.uint64(32), held_count(len(ends), share)
    else:
        limit = held_limit(int(hashes[0]) >> 32, int(hashes[-1]) >> 32, share)
    index = np.concatenate(list(index_parts(tokens, ends, hashes, pairs)))
    content = b"".join(each.digest for each in shuffled)
    empty, equal = (sum(each is reason for each in found) for reason in (LeftOut.EMPTY, LeftOut.EQUAL))
    images = {end - len(x): x.images for x, end in zip(shuffled, ends.tolist(), strict=True) if x.images}
    longest = max(map(len, shuffled))
    return Examples(tokens, index, len(ends), longest, content, pairs, empty, equal, images), limit


def read_examples(
    path: str,
    files: Sequence[InputFile],
    tokenizer: Tokenizer,
    pairs: bool,
    most: int | None,
    images: "ChatImages | None",
) -> list[Example | LeftOut]:
    """`path` names the files in messages. An example of more than `most` tokens is an error."""
    marks_of(tokenizer)
    if sum(file.size for file in files) > _SLOW_BYTES and not images:
        log.info("Tokenising %s. `k3train prepare` would do this once, not at every start.", path)
    found = list(_read(files, tokenizer, pairs, most, images))
    left_out = collections.Counter(each.value for each in found if isinstance(each, LeftOut))
    if left_out.total() == len(found):
        reasons = "".join(f"; {count:,} left out for {reason}" for reason, count in left_out.items())
        raise InputError(f"{path} holds no {'pairs' if pairs else 'conversations'}{reasons}.")
    return found
