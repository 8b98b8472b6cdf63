"""K3's own format: a `tiktoken.model` of byte strings and ranks, with 256 special ids after them."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tiktoken

from k3train.tokenizers.base import K3_SPECIALS, PROBE, Tokenizer

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDING}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDING}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_SPECIAL_IDS = 256


class TiktokenTokenizer(Tokenizer):
    def __init__(self, ranks: str) -> None:
        self._text = ranks
        self._ranks: dict[bytes, int] = {}
        for number, line in enumerate(ranks.splitlines(), 1):
            try:
                if line.strip():
                    token, rank = line.split()
                    self._ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise ValueError(f"line {number} is not a base64 token and its rank") from None
        first = len(self._ranks)
        if sorted(self._ranks.values()) != list(range(first)):
            raise ValueError("its ranks have gaps or repeats")
        if any(bytes([byte]) not in self._ranks for byte in range(256)):
            raise ValueError("some bytes have no token")
        self.specials = {
            K3_SPECIALS.get(i, f"<|reserved_token_{first + i}|>"): first + i for i in range(_SPECIAL_IDS)
        }
        self.vocab_size, self.eos_id = first + _SPECIAL_IDS, self.specials["[EOS]"]
        # None is allowed in text. With none declared, tiktoken would look for one at every character.
        self._backend = tiktoken.Encoding(
            "k3", pat_str=PATTERN, mergeable_ranks=self._ranks, special_tokens={"[EOS]": self.eos_id}
        )
        vocabulary = [piece.hex() for piece in self.pieces()]
        self.identity = self._identify("tiktoken", vocabulary, self.encode(PROBE).tolist())

    def _encode(self, text: str) -> np.ndarray:
        try:
            return self._backend.encode_to_numpy(text, disallowed_special=())
        except ValueError:
            # The pattern's look-ahead overflows tiktoken's stack on very long runs of white space.
            parts = re.split(r"(\s{25000})", text)
            return np.concatenate(
                [self._backend.encode_to_numpy(part, disallowed_special=()) for part in parts]
            )

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encode(text) for text in texts]

    def pieces(self) -> list[bytes]:
        return sorted(self._ranks, key=self._ranks.__getitem__) + [b""] * _SPECIAL_IDS

    def to_json(self) -> dict[str, Any]:
        return {"kind": "tiktoken", "ranks": self._text}
