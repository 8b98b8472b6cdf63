"""Names for the prefixes of a request, by which the pool knows what it holds."""

import hashlib

import numpy as np

from k3train.inference.request import Request

Key = tuple[bytes, bytes]
"""The chained hash of a prefix's whole hash blocks, and the tokens after those."""
_WIDTH = 8


class Prefixes:
    """A draft reads each token with the next, so with `ahead` at 1 a prefix is named with one token more."""

    def __init__(self, request: Request, block: int, ahead: int) -> None:
        self._tokens, self._block, self._ahead = request.tokens, block, ahead
        content = np.array(request.tokens, np.int64)
        for image in request.images:  # All placeholders have one id.
            words = np.frombuffer(image.digest, np.int64) | np.int64(-(2**63))
            content[image.places_N] = np.resize(words, len(image.places_N))
        self._content, self._hashes = bytearray(content.tobytes()), [b""]

    def _between(self, start: int, stop: int) -> bytes:
        if stop > (known := len(self._content) // _WIDTH):
            self._content += np.array(self._tokens[known:], np.int64).tobytes()
        return bytes(self._content[_WIDTH * start : _WIDTH * stop])

    def key(self, length: int) -> Key:
        """`length` is less than the number of the request's tokens."""
        whole, block = length // self._block, self._block
        for count in range(len(self._hashes), whole + 1):
            tokens = self._between((count - 1) * block, count * block)
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())
        return self._hashes[whole], self._between(whole * block, length + self._ahead)

    def length_after(self, key: Key) -> int:
        """How far its prefix reaches past the last whole block."""
        return len(key[1]) // _WIDTH - self._ahead
