"""Follows a reply token by token: its text as it is made, and what can be kept of a malformed one."""

from collections.abc import Iterable, Iterator

from k3train.chat.xtml import Malformed, Message, marks_of, parse_reply
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.text_stream import TextStream


class ReplyStream:
    def __init__(self, tokenizer: Tokenizer, thinking: bool) -> None:
        self._tokenizer, self._marks, self._thinking = tokenizer, marks_of(tokenizer), thinking
        self._texts, self.ids = {"think": "", "response": ""}, list[int]()
        self._text, self._inside, self._tag_start = (
            TextStream(tokenizer),
            "think" if thinking else "response",
            0,
        )

    def _said(self, text: str, ends: bool) -> tuple[str, str, bool]:
        if self._inside in self._texts:
            self._texts[self._inside] += text
        return self._inside, text, ends

    def add(self, token: int) -> tuple[str, str, bool]:
        """The name of the element that it is in, any new text, and whether that part ends."""
        if token not in self._marks:
            said = self._said(self._text.add(token), False)
        else:
            said, tag = self.end(), self.ids[self._tag_start :]
            opens = token == self._marks.sep and tag[:1] == [self._marks.open]
            self._inside, self._tag_start = self._tokenizer.decode(tag[1:]) if opens else "", len(self.ids)
        self.ids.append(token)
        return said

    def end(self) -> tuple[str, str, bool]:
        """As `add`, for the text that was held back."""
        held, self._text = self._text.held(), TextStream(self._tokenizer)
        return self._said(held, True)

    def read(self, ids: Iterable[int]) -> Iterator[tuple[str, str, bool]]:
        """What `add` and `end` give inside "think" or "response"."""
        yield from (said for said in map(self.add, ids) if said[0] in self._texts)
        if self._inside in self._texts:
            yield self.end()

    def message(self) -> tuple[Message, Malformed | None]:
        """What was read, and what is wrong with it."""
        try:
            return parse_reply(self._tokenizer, [*self.ids, self._marks.end], thinking=self._thinking), None
        except Malformed as error:
            think, response = self._texts.values()
            said: Message = {"role": "assistant", "reasoning_content": think, "content": response}
            return said | {"tool_calls": []}, error
