"""XTML's tags as tokens. A tag is `<|open|>name key="value"<|sep|>`, and `<|close|>name<|sep|>` ends it."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from k3train.errors import InputError
from k3train.tokenizers.base import CHAT_TOKENS, Tokenizer, Unencodable

_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
_SPACED_ATTRIBUTE = re.compile(r'\s*(\w+)\s*=\s*"([^"]*)"')
_HEADER = ("message", " role", '="', "user", '"')


class Malformed(InputError):
    """Tokens that are not XTML, or messages that cannot become it."""


class TooLong(InputError):
    """Too long for the tokens that it may have, whatever its text."""


@dataclasses.dataclass(frozen=True)
class Span:
    """A part of a message that is ids already, such as an image's; and what they stand for."""

    ids: tuple[int, ...]
    content: Any = dataclasses.field(default=None, repr=False, compare=False)


class Marks(NamedTuple):
    open: int
    close: int
    sep: int
    end: int


class Rendered(NamedTuple):
    ids: np.ndarray  # int32
    scored: np.ndarray  # bool: the token counts in the SFT loss


@functools.lru_cache(maxsize=4)
def marks_of(tokenizer: Tokenizer) -> Marks:
    """The ids of the markup, or an `InputError` for a tokenizer that cannot hold a conversation."""
    advice = "Use `bytes`, K3's own, or a byte-level tokenizer."
    if missing := [name for name in CHAT_TOKENS if name not in tokenizer.specials]:
        raise InputError(
            f"Chat needs the special tokens {', '.join(missing)} in the tokenizer. Fine-tune the model on "
            "conversations first, which adds them."
        )
    if (spelled := _read_header(tokenizer, tokenizer.encode(header := "".join(_HEADER)))) != header:
        raise InputError(f"The tokenizer turns the chat tag {header!r} into {spelled!r}. {advice}")
    return Marks(*(tokenizer.specials[name] for name in CHAT_TOKENS))


@functools.lru_cache(maxsize=4)
def _keeps(tokenizer: Tokenizer, *parts: str) -> bool:
    """Whether texts that are encoded one by one decode to just what they were."""
    return tokenizer.decode(np.concatenate(tokenizer.encode_batch(parts))) == "".join(parts)


def _read_header(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """A tag's name and attributes. A tokenizer of words gives them back with spaces of its own."""
    text = tokenizer.decode(ids)
    if _keeps(tokenizer, "".join(_HEADER)):
        return text
    return _SPACED_ATTRIBUTE.sub(lambda found: f' {found[1]}="{found[2].replace(" ", "")}"', text)


class Writer:
    """Text and markup are kept apart until they are ids, so no text can become markup."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._marks = tokenizer, marks_of(tokenizer)
        self._pieces: list[tuple[str | int, bool]] = []
        self._headers: set[str] = set()  # those to read back
        self.scoring = False

    def _add(self, *pieces: str | int) -> None:
        self._pieces += [(piece, self.scoring) for piece in pieces if piece != ""]

    def open(self, tag: str, **attributes: str) -> None:
        parts = [tag]
        for key, value in attributes.items():
            parts += [f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
        if not _keeps(self._tokenizer, *_HEADER):  # It starts a new word with each text that it encodes.
            parts = ["".join(parts)]
            self._headers.add(parts[0])
        self._add(self._marks.open, *parts, self._marks.sep)

    def close(self, tag: str) -> None:
        self._add(self._marks.close, tag, self._marks.sep)
        if tag == "message":
            self._add(self._marks.end)

    def element(self, tag: str, text: str | list[str | Span], **attributes: str) -> None:
        parts = text if isinstance(text, list) and any(isinstance(x, Span) for x in text) else [text]
        self.open(tag, **attributes)
        for part in parts:
            if not isinstance(part, str | Span):  # `_add` would take a number for an id.
                raise Malformed(f"the text of a {tag} is {type(part).__name__}, not a string")
            self._add(*part.ids if isinstance(part, Span) else [part])
        self.close(tag)

    def finish(self, most: int | None = None) -> Rendered:
        """What cannot fit `most` tokens is refused before it is encoded. What passes may still be longer."""
        if most is not None:
            longest = self._tokenizer.longest_token
            if sum(len(x) // longest if isinstance(x, str) else 1 for x, _ in self._pieces) > most:
                raise TooLong(f"The conversation has more than {most:,} tokens.")
        texts = list(dict.fromkeys(piece for piece, _ in self._pieces if isinstance(piece, str)))
        known: dict[str | int, np.ndarray] = {
            x: np.array([x]) for x in {piece for piece, _ in self._pieces} if not isinstance(x, str)
        }
        try:
            known.update(zip(texts, self._tokenizer.encode_batch(texts), strict=True))
        except Unencodable as error:
            raise Malformed(error.problem) from None
        for header in sorted(self._headers):
            if (spelled := _read_header(self._tokenizer, known[header])) != header:
                raise Malformed(f"the tokenizer turns the tag {header!r} into {spelled!r}")
        parts = [known[piece] for piece, _ in self._pieces]
        ids = np.concatenate(parts or [np.zeros(0)], dtype=np.int32, casting="unsafe")
        scored = np.array([scoring for _, scoring in self._pieces], bool)
        return Rendered(ids, np.repeat(scored, np.array([len(part) for part in parts], int)))


class Scanner:
    """Reads what `Writer` writes, however its text was split into tokens. Anything else is `Malformed`."""

    def __init__(self, tokenizer: Tokenizer, ids: Iterable[int]) -> None:
        self._tokenizer, self._marks = tokenizer, marks_of(tokenizer)
        self._ids, self.at = [int(i) for i in ids], 0

    def done(self) -> bool:
        return self.at == len(self._ids)

    def _unexpected(self, wanted: str, at: int) -> Malformed:
        found = self._tokenizer.decode(self._ids[at : at + 24])
        return Malformed(f"expected {wanted} at token {at}, and found {repr(found) if found else 'the end'}")

    def _mark(self, mark: int) -> None:
        if self._ids[self.at : self.at + 1] != [mark]:
            raise self._unexpected(self._tokenizer.decode([mark]), self.at)
        self.at += 1

    def _text_ids(self) -> list[int]:
        """Up to the next token that is special, other than the unknown one, or not the tokenizer's."""
        start, sizes, unknown = self.at, self._tokenizer.token_bytes, self._tokenizer.unknown_id
        while not self.done() and 0 <= (i := self._ids[self.at]) < len(sizes) and (sizes[i] or i == unknown):
            self.at += 1
        return self._ids[start : self.at]

    def _tag(self, mark: int, tag: str) -> dict[str, str]:
        start = self.at
        self._mark(mark)
        header = _read_header(self._tokenizer, self._text_ids())
        pairs = _ATTRIBUTE.findall(header) if mark == self._marks.open else []
        if header != tag + "".join(f' {key}="{value}"' for key, value in dict(pairs).items()):
            raise self._unexpected(self._tokenizer.decode([mark]) + tag, start)
        self._mark(self._marks.sep)
        return {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in pairs}

    def attributes(self, tag: str) -> dict[str, str]:
        """Opens a tag, whichever attributes it has."""
        return self._tag(self._marks.open, tag)

    def open(self, tag: str, *keys: str) -> list[str]:
        """Opens a tag that has exactly these attributes, and gives their values."""
        start, found = self.at, self.attributes(tag)
        if found.keys() != set(keys):
            raise self._unexpected(f"{tag} with {' and '.join(keys) or 'no attributes'}", start)
        return [found[key] for key in keys]

    def opens(self, tag: str) -> bool:
        """Whether this tag is next. Nothing is consumed."""
        start = self.at
        try:
            self.attributes(tag)
        except Malformed:
            return False
        finally:
            self.at = start
        return True

    def close(self, tag: str) -> None:
        self._tag(self._marks.close, tag)
        if tag == "message":
            self._mark(self._marks.end)

    def body(self, tag: str) -> str:
        """The text of an open element, which is then closed."""
        text = self._tokenizer.decode(self._text_ids())
        self.close(tag)
        return text

    def each(self, tag: str, *keys: str) -> Iterator[list[str]]:
        """Opens siblings one by one. The caller closes each."""
        while self.opens(tag):
            yield self.open(tag, *keys)
