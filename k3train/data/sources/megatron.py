"""Reads Megatron's `.bin` and `.idx` files in place."""

import bisect
import hashlib
import mmap
import os
import struct
from collections.abc import Sequence

import numpy as np

from k3train import storage
from k3train.data.sources.base import DataSource, block_documents
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

_MAGIC = b"MMIDIDX\x00\x00"
# The magic, the version, the tokens' type, the number of sequences, and one more than that of documents.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Opening reads this much of the tokens, to check and fingerprint them: all of a small file.
_SAMPLES, _SAMPLE_TOKENS = 256, 2**15


def _map(path: str) -> mmap.mmap:
    try:
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Megatron data needs its .bin and .idx."
        ) from error


def find_prefix(path: str) -> str | None:
    """If the path names Megatron data, by either of its files or by their prefix."""
    if path.endswith((".bin", ".idx")) and storage.exists(path[:-4] + ".idx"):
        return path[:-4]
    has_files = any(storage.exists(path + suffix) for suffix in (".bin", ".idx"))
    return path if has_files and not storage.exists(path) else None


class MegatronSource(DataSource):
    """The index says where documents end, so the data need not have a separator."""

    def __init__(self, prefix: str, tokenizer: Tokenizer) -> None:
        self._bin, self._tokenizer = prefix + ".bin", tokenizer
        self.name = os.path.basename(prefix)
        self._open(prefix + ".idx")
        self._block_documents = block_documents(self.documents)
        self.edges = self.document_starts(self._block_documents)
        if self.edges[0] != 0 or self.edges[-1] != len(self._tokens) or (np.diff(self.edges) < 0).any():
            raise InputError(f"{prefix}.idx is damaged: its documents are out of order. Copy it again.")
        digest = hashlib.sha256(self.edges.data)
        digest.update(str(self.documents).encode())
        last = max(len(self._tokens) - _SAMPLE_TOKENS, 0)
        starts = np.linspace(0, last, min(_SAMPLES, last // _SAMPLE_TOKENS + 2)).astype(np.int64)
        samples = np.concatenate([self._checked(start, start + _SAMPLE_TOKENS) for start in starts])
        digest.update(samples.data)
        self.fingerprint = digest.hexdigest()[:32]
        self._check_separator()

    def _open(self, path: str) -> None:
        index = _map(path)
        if len(index) < _HEADER.size or index[: len(_MAGIC)] != _MAGIC:
            raise InputError(f"{path} is not a Megatron index in the memory-mapped format (MMIDIDX).")
        _, version, code, sequences, bounds = _HEADER.unpack_from(index)
        if version != 1 or code not in _DTYPES:
            raise InputError(
                f"{path} has version {version} and type code {code}; version 1 with integers is read."
            )
        size = _HEADER.size + 12 * sequences + 8 * bounds
        if len(index) == size + sequences > size:
            raise InputError(f"{path} is a multimodal index. Only text is read from Megatron files.")
        if len(index) != size:
            raise InputError(f"{path} has {len(index):,} bytes, but its header says {size:,}. Copy it again.")
        if sequences == 0 or bounds < 2:
            raise InputError(f"{path} lists no documents.")
        # Look-ups are scattered, and reading ahead of each would load the whole index.
        index.madvise(mmap.MADV_RANDOM)
        lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
        self._pointers = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._first_sequences = np.frombuffer(index, "<i8", bounds, _HEADER.size + 12 * sequences)
        self.documents = bounds - 1
        dtype = np.dtype(_DTYPES[code])
        expected = int(self._pointers[-1]) + int(lengths[-1]) * dtype.itemsize
        data = _map(self._bin)
        if len(data) != expected:
            raise InputError(
                f"{self._bin} has {len(data):,} bytes, but {os.path.basename(path)} says {expected:,}. "
                "Copy both again."
            )
        self._tokens = np.frombuffer(data, dtype)

    def document_starts(self, documents: np.ndarray) -> np.ndarray:
        sequences = self._first_sequences[documents]
        starts = self._pointers[np.clip(sequences, 0, len(self._pointers) - 1)] // self._tokens.itemsize
        return np.where(sequences < len(self._pointers), starts, len(self._tokens))

    def _start(self, document: int) -> int:
        sequence = self._first_sequences[document]
        if sequence >= len(self._pointers):
            return len(self._tokens)
        return int(self._pointers[sequence]) // self._tokens.itemsize

    def _checked(self, start: int, stop: int) -> np.ndarray:
        tokens = self._tokens[start:stop]
        if len(wrong := np.flatnonzero((tokens < 0) | (tokens >= self._tokenizer.vocab_size))):
            raise InputError(
                f"{self._bin}: token {start + wrong[0]:,} has id {tokens[wrong[0]]}, but the tokenizer has "
                f"only {self._tokenizer.vocab_size} ids. Set data.tokenizer to the one that made the file."
            )
        return tokens

    def _check_separator(self) -> None:
        """The files do not name their tokenizer, but another one's separator reads as a word in ours."""
        ends = np.unique(self.edges[self.edges > 0])
        finals = self._tokens[ends[:: max(len(ends) // _SAMPLES, 1)] - 1]
        final = int(finals[0])
        if len(finals) < 16 or (finals != final).any() or final in self._tokenizer.specials.values():
            return
        spelling = self._tokenizer.decode([final])
        if any(map(str.isalnum, spelling)) and (self._tokens[: ends[7]] == final).sum() == 8:
            raise InputError(
                f"{self._bin}: documents end with id {final}, which this run's tokenizer reads as "
                f"{spelling!r}, not as a separator. Set data.tokenizer to the one that made the file."
            )

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(self._checked(start, stop), self._last(start, stop)) for start, stop in ranges]

    def _last(self, start: int, stop: int) -> np.ndarray:
        # NumPy's own search would copy the index, whose arrays are not aligned.
        low = int(self._block_documents[self.edges.searchsorted(start, "right") - 1])
        blocks = min(int(self.edges.searchsorted(stop, "right")), len(self.edges) - 1)
        high = int(self._block_documents[blocks])
        documents = range(self.documents + 1)
        first = bisect.bisect_right(documents, start, low, high + 1, key=self._start)
        end = bisect.bisect_right(documents, stop, first, high + 1, key=self._start)
        last = np.zeros(stop - start, bool)
        last[self.document_starts(np.arange(first, end)) - 1 - start] = True
        return last
