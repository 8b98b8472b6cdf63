"""Any Hugging Face `tokenizer.json`."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from k3train.data.tokenizers import Tokenizer
from k3train.errors import InputError

# The separator is the first of these that is a special token. If none is, [EOS] is added.
_SEPARATORS = ("[EOS]", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[SEP]")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest as the characters from U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, definition: str) -> None:
        self._definition = definition
        self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        # These settings travel in the file, and would cut, pad or randomise documents.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        backend.encode_special_tokens = True
        if not self._added_specials().keys() & _SEPARATORS:
            backend.add_special_tokens([_SEPARATORS[0]])
        self.specials = self._added_specials()
        self.eos_id = next(self.specials[name] for name in _SEPARATORS if name in self.specials)
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self._layout = json.loads(definition)
        model = self._layout["model"]
        unknown = model.get("unk_id", backend.token_to_id(model.get("unk_token") or ""))
        self._unknown: int | None = None if unknown == self.eos_id else unknown
        self._is_special = np.zeros(self.vocab_size, bool)
        self._is_special[list(self.specials.values())] = True
        self._inside_special = re.compile(
            "|".join(f"(?<={re.escape(s[0])})(?={re.escape(s[1:])})" for s in self.specials)
        )
        self.identity = self._identify("hf", sorted(backend.get_vocab().items()))

    def _added_specials(self) -> dict[str, int]:
        return {
            token.content: i for i, token in self._backend.get_added_tokens_decoder().items() if token.special
        }

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _without_specials(self, text: str) -> np.ndarray:
        """SentencePiece models hold specials as ordinary pieces too, so their spellings are cut in two."""
        ids = np.concatenate(self._encode(self._inside_special.split(text)))
        if self._unknown is not None:
            ids[self._is_special[ids]] = self._unknown
        elif (special := ids[self._is_special[ids]]).size:
            raise InputError(
                f"The tokenizer can encode the text starting {text[:40]!r} only with its special token "
                f"{self.decode(special[:1])}. Use one that covers every character."
            )
        return ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [
            self._without_specials(text) if self._is_special[ids].any() else ids
            for text, ids in zip(texts, self._encode(texts), strict=True)
        ]

    def pieces(self) -> list[bytes]:
        stages = json.dumps([self._layout.get("pre_tokenizer"), self._layout.get("decoder")])
        alphabet = byte_level_alphabet() if '"ByteLevel"' in stages else {}
        continuation = self._layout["model"].get("continuing_subword_prefix")
        added = self._backend.get_added_tokens_decoder()

        def piece(i: int) -> bytes:
            token = self._backend.id_to_token(i)
            if token is None or self._is_special[i]:
                return b""
            if alphabet:
                spelled = i not in added and all(character in alphabet for character in token)
                return bytes(map(alphabet.__getitem__, token)) if spelled else token.encode()
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            if continuation:
                token = token.removeprefix(continuation) if token.startswith(continuation) else " " + token
            return token.replace("▁", " ").encode()

        return [piece(i) for i in range(self.vocab_size)]

    def as_used(self) -> str:
        """A `tokenizer.json` with our separator, which cuts, pads and adds nothing, as in training."""
        return json.dumps(json.loads(self._backend.to_str()) | {"post_processor": None})

    def to_json(self) -> dict[str, Any]:
        return {"kind": "hf", "definition": self._definition}
