"""Hashes of documents: one for each, and a fingerprint of them all that can be joined from parts.

The fingerprint is a polynomial in the documents' SHA-256 hashes. The same documents therefore have the same
one as raw files and in a token store, however that was sharded and however often its making was restarted.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


def content_hashes(documents: Sequence[Any]) -> np.ndarray:
    """Of strings, `Derived` or `Interleaved`. The tokenizer plays no part, so that runs can be compared."""
    digests = []
    for document in documents:
        if original := getattr(document, "original", None):
            digests.append(bytes.fromhex(original)[:4])
            continue
        digest = hashlib.sha256()
        for part in getattr(document, "parts", (document,)):
            for content in (part.encode(errors="surrogatepass"),) if isinstance(part, str) else part.frames:
                digest.update(content)
        digests.append(digest.digest()[:4])
    return np.frombuffer(b"".join(digests), ">u4").astype(np.uint32)


class Fingerprint(NamedTuple):
    documents: int = 0
    value: int = 0

    @classmethod
    def of(
        cls, tokens: np.ndarray, ends: np.ndarray, files: Iterable[tuple[int, bytes]] = ()
    ) -> "Fingerprint":
        """`ends` holds the position after each document. Each of `files` comes with its document's."""
        data = tokens.data
        hashes = {
            stop: hashlib.sha256(data[start:stop]) for start, stop in itertools.pairwise([0, *ends.tolist()])
        }
        for stop, file in files:
            hashes[stop].update(file)
        value = 0
        for found in hashes.values():
            value = (value * _BASE + int.from_bytes(found.digest())) % _PRIME
        return cls(len(ends), value)

    @classmethod
    def join(cls, parts: Iterable["Fingerprint"]) -> "Fingerprint":
        documents = value = 0
        for part in parts:
            documents += part.documents
            value = (value * pow(_BASE, part.documents, _PRIME) + part.value) % _PRIME
        return cls(documents, value)

    def hex(self) -> str:
        return f"{self.value:032x}"
