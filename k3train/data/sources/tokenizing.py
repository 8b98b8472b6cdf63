"""Tokenises batches of documents on every core, in order and in bounded memory."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.console import log
from k3train.data.formats.documents import BATCH_CHARACTERS, DocumentBatch, Origin, skip
from k3train.data.formats.interleaved import Interleaved
from k3train.data.formats.records import BadRecord
from k3train.data.sources.fingerprint import Fingerprint, content_hashes
from k3train.data.sources.media import STOP, Media, encode_interleaved, join_media
from k3train.data.threads import parallel_map
from k3train.tokenizers.base import Tokenizer, Unencodable, named

_NO_MEDIA = Media()


class Tokenized(NamedTuple):
    """Documents end to end, with the separator after each."""

    tokens: np.ndarray
    ends: np.ndarray  # the position after each document
    fingerprint: Fingerprint
    media: Media = _NO_MEDIA
    hashes: Any = None  # of each document's content

    @classmethod
    def of(cls, tokens: np.ndarray, separator: int, media: Media = _NO_MEDIA) -> "Tokenized":
        ends = np.flatnonzero(tokens == separator) + 1
        files = ((int(item[STOP]), file) for item in media.table for file in media.read(item))
        return cls(tokens, ends, Fingerprint.of(tokens, ends, files), media)

    @classmethod
    def join(cls, parts: Sequence["Tokenized"]) -> "Tokenized":
        sizes = [len(part.tokens) for part in parts]
        starts = np.cumsum([0, *sizes[:-1]])
        return cls(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.ends + start for part, start in zip(parts, starts, strict=True)]),
            Fingerprint.join(part.fingerprint for part in parts),
            join_media([part.media for part in parts], sizes),
            np.concatenate([part.hashes for part in parts]),
        )


def tokenize(texts: Sequence[Any], tokenizer: Tokenizer) -> Tokenized:
    """Each is a string, or `Interleaved`."""
    if any(isinstance(text, Interleaved) for text in texts):
        tokens, media = encode_interleaved(texts, tokenizer)
    else:
        tokens, media = tokenizer.encode_documents(texts), _NO_MEDIA
    data = Tokenized.of(tokens, tokenizer.eos_id, media)
    assert len(data.ends) == len(texts)
    return data._replace(hashes=content_hashes(texts))


def _place(origin: Origin, text: str, at: int) -> str:
    """Of the character `at` of a document."""
    if not origin.is_plain:
        return f"{origin.place}, character {at + 1} of the text".removeprefix(", ")
    line = int(origin.place.removeprefix("line ")) + text.count("\n", 0, at)
    column = at - text.rfind("\n", 0, at)
    return f"line {line}, character {column}"


class _Result(NamedTuple):
    batch: DocumentBatch  # without the documents that cannot be encoded
    tokenized: Tokenized
    refused: list[tuple[BadRecord, str]]  # those, each with its file


def _tokenize_batch(batch: DocumentBatch, tokenizer: Tokenizer) -> _Result:
    try:
        return _Result(batch, tokenize(batch.texts, tokenizer), [])
    except Unencodable:
        if not batch.origins:
            raise
    texts, origins, parts, refused = [], [], [tokenize([], tokenizer)], []
    for text, origin in zip(batch.texts, batch.origins, strict=True):
        try:
            parts.append(tokenize([text], tokenizer))
        except Unencodable as error:
            place = _place(origin, error.text, error.at)
            refused.append((BadRecord(place, f"{error.problem}. {error.advice}"), origin.path))
        else:
            texts.append(text)
            origins.append(origin)
    return _Result(batch._replace(texts=texts, origins=origins), Tokenized.join(parts), refused)


def _slots(batch: DocumentBatch) -> int:
    """A batch that a long document has made large counts twice, so that each core holds only one."""
    return 1 + (sum(map(len, batch.texts)) > 2 * BATCH_CHARACTERS)


def _warn_of_unknown(batch: DocumentBatch, tokenized: Tokenized, tokenizer: Tokenizer) -> None:
    index = int(np.searchsorted(tokenized.ends, np.argmax(tokenized.tokens == tokenizer.unknown_id), "right"))
    document, origin = batch.texts[index], batch.origins[index]
    parts = document.parts if isinstance(document, Interleaved) else [document]
    text = " ".join(part for part in parts if isinstance(part, str))
    span = tokenizer.first_uncovered(text)
    problem = f"the tokenizer has no token for {named(text[span])}, so its unknown token stands for it."
    log.warning("%s", BadRecord(_place(origin, text, span.start), problem).message(origin.path))


def tokenize_batches(
    batches: Iterable[DocumentBatch], tokenizer: Tokenizer
) -> Iterator[tuple[DocumentBatch, Tokenized]]:
    """A document that cannot be encoded is a bad record: it stops the work, or is left out and counted."""
    skipped = unknown = total = 0
    for batch, tokenized, refused in parallel_map(lambda x: _tokenize_batch(x, tokenizer), batches, _slots):
        for record, path in refused:
            skip(record, path, batch.skip_bad, skipped := skipped + 1)
        if tokenizer.unknown_id is not None:
            found = int(np.count_nonzero(tokenized.tokens == tokenizer.unknown_id))
            if found and not unknown and batch.origins:
                _warn_of_unknown(batch, tokenized, tokenizer)
            unknown, total = unknown + found, total + len(tokenized.tokens)
        cursor = dataclasses.replace(batch.cursor, skipped=batch.cursor.skipped + skipped)
        yield batch._replace(cursor=cursor), tokenized
    if unknown:
        log.warning(f"{unknown:,} of {total:,} tokens ({unknown / total:.2%}) are the unknown token.")
