"""The text of a sample, as its tokens come."""

from collections.abc import Iterable

from k3train.tokenizers.base import Tokenizer

# In bytes, and so in tokens.
_LONGEST_CHARACTER = 4


class TextStream:
    """A token's text depends on its neighbours: it may start a word, or hold part of a character.

    So each is decoded after those that were last shown, at first the prompt's. The library's own
    `DecodeStream` cannot give up what it holds back when a sample ends.
    """

    def __init__(self, tokenizer: Tokenizer, after: Iterable[int] = ()) -> None:
        self._tokenizer, self._shown, self._held = tokenizer, list(after), list[int]()

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        text = self.held()
        if not text or text.endswith("\ufffd"):
            return self._settled(text) if len(self._held) > 2 * _LONGEST_CHARACTER else ""
        self._shown, self._held = self._held, []
        return text

    def _settled(self, text: str) -> str:
        """What no later token can change. Else a run of broken bytes would be decoded again for each one."""
        early, late = self._held[:-_LONGEST_CHARACTER], self._held[-_LONGEST_CHARACTER:]
        settled = self._tokenizer.decode(early, after=self._shown)
        if not settled or settled + self._tokenizer.decode(late, after=early) != text:
            return ""
        self._shown, self._held = early, late
        return settled

    def held(self) -> str:
        """What is left to show if no token follows."""
        return self._tokenizer.decode(self._held, after=self._shown)
