"""A hash of a sequence of documents that can be paused, and joined from parts.

It is a polynomial in the documents' SHA-256 hashes. The same documents therefore have the same fingerprint
as raw files and in a token store, however that was sharded and however often its making was restarted.
"""

import hashlib
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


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

    def then(self, other: "Fingerprint") -> "Fingerprint":
        value = (self.value * pow(_BASE, other.documents, _PRIME) + other.value) % _PRIME
        return Fingerprint(self.documents + other.documents, value)

    def hex(self) -> str:
        return f"{self.value:032x}"
