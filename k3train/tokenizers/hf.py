"""Any Hugging Face `tokenizer.json`, through the library's own encoder and decoder."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders

from k3train.errors import InputError
from k3train.tokenizers import windows
from k3train.tokenizers.base import CHAT_TOKENS, PROBE, Tokenizer, Unencodable, named

# The separator is the first of these that is a special token. If none is, [EOS] is added.
_SEPARATORS = ("[EOS]", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[SEP]")
_UNCOVERED = "\0uncovered\0"


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest as the characters from U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def _specials(backend: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: i for i, token in backend.get_added_tokens_decoder().items() if token.special}


def _decoder(backend: tokenizers.Tokenizer) -> Any:
    """The file's own. Where it has none, the library's for the way that it marks a space."""
    model, decoder = backend.model, backend.decoder
    suffix = getattr(model, "end_of_word_suffix", None)
    if suffix and (decoder is None or suffix in decoder.decode([f"a{suffix}", "b"])):  # CLIP's leaves it in.
        last_space = decoders.Replace(tokenizers.Regex(r" \z"), "")
        return decoders.Sequence([decoder or decoders.Fuse(), decoders.Replace(suffix, " "), last_space])
    if decoder is not None:
        return decoder
    marked = "a b" if backend.normalizer is None else backend.normalizer.normalize_str("a b")
    if backend.pre_tokenizer is not None:
        marked = "".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(marked))
    if "Ġ" in marked:
        return decoders.ByteLevel()
    if "▁" in marked or " " in marked:
        first_space = decoders.Strip(" ", left=int(marked.startswith("▁")))
        return decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), first_space]
        )
    if prefix := getattr(model, "continuing_subword_prefix", None):
        return decoders.WordPiece(prefix)
    return None  # The library then puts a space between tokens.


def _open(definition: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    # These settings travel in the file, and would cut, pad or randomise documents.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    if not _specials(backend).keys() & _SEPARATORS:
        backend.add_special_tokens([_SEPARATORS[0]])
    if (decoder := _decoder(backend)) is not None:
        backend.decoder = decoder
    backend.encode_special_tokens = True
    return backend


def _text_model(model: dict[str, Any], specials: set[str], unknown: str, unknown_id: int) -> Any:
    """The same model, which cannot make a special token of text and marks all that it does not cover.

    SentencePiece's models hold specials as ordinary pieces too, and a BPE with no unknown token drops text.
    """
    if model["type"] == "Unigram":
        pieces = [["" if piece in specials else piece, score] for piece, score in model["vocab"]]
        pieces += [["", pieces[-1][1]]] * (unknown_id + 1 - len(pieces))
        model = model | {"vocab": pieces, "unk_id": unknown_id}
    else:
        vocabulary = {piece: i for piece, i in model["vocab"].items() if piece not in specials}
        model = model | {"vocab": vocabulary | {unknown: unknown_id}, "unk_token": unknown}
    if model["type"] == "BPE":
        prefix = len(model["continuing_subword_prefix"] or "")
        model["merges"] = [[a, b] for a, b in model["merges"] if specials.isdisjoint((a, b, a + b[prefix:]))]
    return tokenizers.Tokenizer.from_str(json.dumps({"model": model})).model


def _with_specials(backend: tokenizers.Tokenizer, added: dict[str, int]) -> tokenizers.Tokenizer:
    """The library numbers new tokens by counting, so a vocabulary with gaps must list their ids itself."""
    if len(vocabulary := backend.get_vocab()) < min(added.values()):
        saved = json.loads(backend.to_str())
        if isinstance(saved["model"]["vocab"], dict):
            saved["model"]["vocab"] = vocabulary | added
            backend = _open(json.dumps(saved))
    backend.add_special_tokens(list(added))
    return backend


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, definition: str, add_chat_tokens: bool = False) -> None:
        self._definition, self._added = definition, dict[int, str]()
        self._backend = backend = _open(definition)
        self.specials = _specials(backend)
        self.eos_id = next(self.specials[name] for name in _SEPARATORS if name in self.specials)
        vocabulary, model = backend.get_vocab(), json.loads(backend.to_str())["model"]
        self.vocab_size, self._is_unigram = max(vocabulary.values()) + 1, model["type"] == "Unigram"
        unknown = model.get("unk_id", vocabulary.get(model.get("unk_token") or ""))
        self.unknown_id = None if unknown == self.eos_id else unknown
        self.identity = self._identify("hf", sorted(vocabulary.items()), probe := self._probe())
        # Without an unknown token, an id past the last stands for what is not covered.
        self._uncovered = self.vocab_size if self.unknown_id is None else self.unknown_id
        name = backend.id_to_token(self._uncovered) or _UNCOVERED
        backend.model = tokenizers.models.BPE()  # Frees the first before the second is built.
        backend.model = _text_model(model, set(self.specials), name, self._uncovered)
        if add_chat_tokens:
            self._add_chat_tokens(vocabulary, probe)

    def _add_chat_tokens(self, vocabulary: dict[str, int], probe: list[int]) -> None:
        """The encoder never learns of them, so text keeps its ids."""
        missing = [name for name in CHAT_TOKENS if name not in self.specials]
        if taken := [name for name in missing if name in vocabulary]:
            raise InputError(
                f"The tokenizer has {', '.join(taken)} as ordinary text, and chat needs it as a special "
                'token. List it in the `added_tokens` of its tokenizer.json, with "special": true.'
            )
        self._added = dict(enumerate(missing, self.vocab_size))
        added = {name: i for i, name in self._added.items()}
        self.specials, self.vocab_size = self.specials | added, self.vocab_size + len(added)
        self.extends = self.identity
        self.identity = self._identify("hf", sorted((vocabulary | added).items()), probe)

    def _probe(self) -> list[int]:
        """Stores and checkpoints record the identity that this gives, so it must never change."""
        try:
            ids = self._encode([PROBE])[0].tolist()
        except Exception:  # A toy vocabulary may not cover it.
            return []
        ids = [self.unknown_id if i in self.specials.values() else i for i in ids]
        return [] if None in ids else ids

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        short, encoded = iter(self._encode([text for text in texts if len(text) <= windows.WINDOW])), []
        for text in texts:
            if len(text) <= windows.WINDOW:
                ids = next(short)
            else:
                ids = windows.encode_in_windows(
                    lambda window: self._encode([window])[0], text, self._is_unigram
                )
            if self.unknown_id is None and ids.max(initial=0) == self._uncovered:
                span = self.first_uncovered(text)
                problem = f"the tokenizer has no token for {named(text[span])}"
                raise Unencodable(text, span.start, problem, "Use a tokenizer that covers it, or remove it.")
            encoded.append(ids)
        return encoded

    def first_uncovered(self, text: str) -> slice:
        start = 0
        while start < len(text):
            stop = windows.word_end(text, start + windows.WINDOW, windows.SEAM)
            encoding = self._backend.encode(text[start:stop], add_special_tokens=False)
            if self._uncovered in (ids := encoding.ids):
                first, last = encoding.offsets[ids.index(self._uncovered)]
                return slice(start + first, start + last)
            start = stop
        return slice(0, 0)

    def _join(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return decoder.decode(tokens) if decoder and tokens else " ".join(tokens)

    def _decode(self, ids: list[int]) -> str:
        # As the library's `decode`, which would leave out in silence an id that it lacks.
        added, token = self._added, self._backend.id_to_token
        return self._join([added.get(i) or 0 <= i < self.vocab_size and token(i) or "\ufffd" for i in ids])

    def pieces(self) -> list[bytes]:
        """What each token adds between two others, by the decoder. That gives no part of a character."""
        alphabet = byte_level_alphabet() if self._join(["a", "Ġ", "a"]) == "a a" else {}
        before = self._join(["a"])
        after = self._join(["a", "a"]).removeprefix(before)
        specials = set(self.specials.values())

        def piece(i: int) -> bytes:
            if i in specials or not (token := self._backend.id_to_token(i)):
                return b""
            text = self._join(["a", token, "a"]).removeprefix(before).removesuffix(after)
            if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            if "\ufffd" in text and alphabet.keys() >= set(token):
                return bytes(map(alphabet.__getitem__, token)).replace(b"</w>", b" ")
            return text.encode()

        return [piece(i) for i in range(self.vocab_size)]

    def as_used(self) -> str:
        """A `tokenizer.json` with our separator, which cuts, pads and adds nothing, as in training."""
        backend = _open(self._definition)
        if self._added:
            backend = _with_specials(backend, {name: i for i, name in self._added.items()})
        return json.dumps(json.loads(backend.to_str()) | {"post_processor": None})

    def to_json(self) -> dict[str, Any]:
        return {"kind": "hf+chat" if self._added else "hf", "definition": self._definition}
