"""Tokenises batches of documents on every core, in order and in bounded memory."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from k3train.data.documents import Texts, usable_cores
from k3train.data.fingerprint import Fingerprint
from k3train.data.interleaved import Interleaved
from k3train.data.media import STOP, Media, encode_interleaved, join_media
from k3train.data.tokenizers import Tokenizer

_NO_MEDIA = Media()


class Tokenized(NamedTuple):
    """Documents end to end, with the separator after each."""

    tokens: np.ndarray
    ends: np.ndarray  # the position after each document
    fingerprint: Fingerprint
    media: Media = _NO_MEDIA

    @classmethod
    def of(cls, tokens: np.ndarray, separator: int, media: Media = _NO_MEDIA) -> "Tokenized":
        ends = np.flatnonzero(tokens == separator) + 1
        files = ((int(item[STOP]), file) for item in media.table for file in media.read(item))
        return cls(tokens, ends, Fingerprint.of(tokens, ends, files), media)

    @classmethod
    def join(cls, parts: Sequence["Tokenized"]) -> "Tokenized":
        ends, size, fingerprint = [], 0, Fingerprint()
        for part in parts:
            ends.append(part.ends + size)
            size += len(part.tokens)
            fingerprint = fingerprint.then(part.fingerprint)
        media = join_media([part.media for part in parts], [len(part.tokens) for part in parts])
        return cls(np.concatenate([part.tokens for part in parts]), np.concatenate(ends), fingerprint, media)


def tokenize(texts: Sequence[Any], tokenizer: Tokenizer) -> Tokenized:
    """Each is a string, or `Interleaved`."""
    if any(isinstance(text, Interleaved) for text in texts):
        tokens, media = encode_interleaved(texts, tokenizer)
        return Tokenized.of(tokens, tokenizer.eos_id, media)
    return Tokenized.of(tokenizer.encode_documents(texts), tokenizer.eos_id)


def tokenize_batches(batches: Iterable[Texts], tokenizer: Tokenizer) -> Iterator[tuple[Texts, Tokenized]]:
    """Threads are enough: the tokenizers release the interpreter's lock."""
    cores = usable_cores()
    pending: collections.deque[tuple[Texts, Future[Tokenized]]] = collections.deque()
    with ThreadPoolExecutor(cores) as pool:
        for batch in batches:
            pending.append((batch, pool.submit(tokenize, batch.texts, tokenizer)))
            if len(pending) > 2 * cores:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for batch, future in pending:
            yield batch, future.result()
