"""Tokenizers. No text encodes to a special token other than the unknown one, and none is dropped."""

import abc
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from k3train.errors import InputError

# Tells apart tokenizers that share a vocabulary but normalise or split text differently.
PROBE = "The  fox's 1234567 jumps,\r\n\n\t    DON'T re-run camelCase(x_y); café cafe\u0301 \ufb01 你好"

# K3's named special tokens, as offsets from the first special id.
K3_SPECIALS = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|end_of_msg|>",
    3: "<|open|>",
    4: "<|close|>",
    5: "<|sep|>",
    6: "[start_header_id]",
    7: "[end_header_id]",
    9: "[EOT]",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    65: "<osagent_mode>",
    254: "[UNK]",
    255: "[PAD]",
}
CHAT_TOKENS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")


def named(text: str) -> str:
    """For a message: a character may be invisible, or look like another."""
    return f"{text!r} (U+{ord(text):04X})" if len(text) == 1 else repr(text[:40])


class Unencodable(InputError):
    """A text that the tokenizer cannot hold. `at` is the index of the first character to blame."""

    def __init__(self, text: str, at: int, problem: str, advice: str) -> None:
        self.text, self.at, self.problem, self.advice = text, at, problem, advice
        super().__init__(f"In the text {text[max(0, at - 20) : at + 20]!r}, {problem}. {advice}")


class Tokenizer(abc.ABC):
    vocab_size: int
    eos_id: int  # the separator, which follows every document
    identity: str  # equal for tokenizers that give the same ids, wherever they were loaded from
    specials: dict[str, int]
    unknown_id: int | None = None  # stands for text that the vocabulary does not cover
    extends: str | None = None  # the identity of the tokenizer that it adds the chat tokens to

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Raises `Unencodable` where some text would be lost."""

    @abc.abstractmethod
    def pieces(self) -> list[bytes]:
        """The bytes that each id stands for; none for a special token."""

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]:
        """All that `tokenizer_from_json` needs, with no reference to any file."""

    def reads(self, identity: str) -> bool:
        """Whether the ids that the tokenizer of this identity gives mean the same here."""
        return identity == self.identity or identity == self.extends

    def _identify(self, kind: str, vocabulary: list[Any], probe: list[int]) -> str:
        """From the ids of `PROBE` and not from the file, which libraries spell differently at each save."""
        described = json.dumps([vocabulary, self.eos_id, probe])
        return f"{kind}:{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    @property
    def dtype(self) -> np.dtype:
        """The smallest type that stores its ids."""
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of UTF-8 each id stands for, for bits per byte."""
        return np.array([len(piece) for piece in self.pieces()], np.int32)

    @functools.cached_property
    def longest_token(self) -> int:
        """In bytes. It bounds the text that may fit some number of tokens, without encoding it."""
        return int(self.token_bytes.max())

    @functools.cached_property
    def _spellings(self) -> dict[int, bytes]:
        return dict(enumerate(self.pieces())) | {i: name.encode() for name, i in self.specials.items()}

    def encode(self, text: str) -> np.ndarray:
        if broken := re.search("[\ud800-\udfff]", text):  # As Python gives them from a command line.
            raise Unencodable(text, broken.start(), "some bytes are not UTF-8", "Give the text as UTF-8.")
        return self.encode_batch([text])[0].astype(np.int32)

    def encode_pair(self, context: str, continuation: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids of each, which together spell the whole. The separator stands for an empty context."""
        before, joint = self.encode(context), self.encode(context + continuation)
        if np.array_equal(joint[: len(before)], before):
            rest = joint[len(before) :]
        elif self.decode([*before, *(rest := self.encode(continuation))]) != self.decode(joint):
            # A token spans the join, and the continuation alone would start a new word.
            same = itertools.takewhile(bool, (a == b for a, b in zip(before, joint, strict=False)))
            before, rest = np.split(joint, [len(list(same))])
        return before if len(before) else np.array([self.eos_id], np.int32), rest

    def first_uncovered(self, text: str) -> slice:
        """Where the text first has something that the vocabulary does not cover. Empty if nowhere."""
        return slice(0, 0)

    def encode_documents(self, texts: Sequence[str]) -> np.ndarray:
        """The texts' tokens end to end, with the separator after each."""
        separator = np.array([self.eos_id], self.dtype)
        parts = [part for tokens in self.encode_batch(texts) for part in (tokens, separator)]
        return np.concatenate(parts or [separator[:0]], dtype=self.dtype, casting="unsafe")

    def _decode(self, ids: list[int]) -> str:
        unknown = "\ufffd".encode()
        return b"".join(self._spellings.get(i, unknown) for i in ids).decode(errors="replace")

    def decode(self, ids: Iterable[int], after: Iterable[int] = ()) -> str:
        """Special tokens by their names; broken UTF-8 and ids that the tokenizer lacks as U+FFFD.

        Given the ids that they come `after`, it is the text that they add, with any space before it.
        """
        own, earlier = [int(i) for i in ids], [int(i) for i in after]
        whole, before = self._decode(earlier + own), self._decode(earlier)
        return whole[len(before) :] if whole.startswith(before) else self._decode(own)


class ByteTokenizer(Tokenizer):
    """Byte values as ids 0 to 255, then K3's sixteen named special tokens."""

    vocab_size = 256 + len(K3_SPECIALS)
    specials = {name: 256 + i for i, name in enumerate(K3_SPECIALS.values())}
    eos_id = specials["[EOS]"]
    identity = "bytes"

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def pieces(self) -> list[bytes]:
        return [bytes([i]) for i in range(256)] + [b""] * len(self.specials)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "bytes"}
