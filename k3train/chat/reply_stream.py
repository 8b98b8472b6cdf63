"""Follows a reply token by token: its text as it is made, and what can be kept of a malformed one."""

from collections.abc import Iterable, Iterator

from k3train.chat.xtml import Malformed, Message, marks_of, parse_reply
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.text_stream import TextStream


class ReplyStream:
    def __init__(self, tokenizer: Tokenizer, thinking: bool) -> None:
        self._tokenizer, self._marks, self._thinking = tokenizer, marks_of(tokenizer), thinking
        self._texts, self.ids = {"think": "", "response": ""}, list[int]()

    def _pieces(self, ids: Iterable[int]) -> Iterator[tuple[str, str, bool]]:
        decoder, inside, tag_start = TextStream(self._tokenizer), "think" if self._thinking else "response", 0
        for token in ids:
            if token not in self._marks:
                yield inside, decoder.add(token), False
            else:
                yield inside, decoder.held(), True
                decoder, tag, tag_start = TextStream(self._tokenizer), self.ids[tag_start:], len(self.ids)
                opens = token == self._marks.sep and tag[:1] == [self._marks.open]
                inside = self._tokenizer.decode(tag[1:]) if opens else ""
            self.ids.append(token)
        yield inside, decoder.held(), True

    def read(self, ids: Iterable[int]) -> Iterator[tuple[str, str, bool]]:
        """For each id inside "think" or "response": that name, any new text, and whether that part ends."""
        for inside, text, ends in self._pieces(ids):
            if inside in self._texts:
                self._texts[inside] += text
                yield inside, text, ends

    def message(self) -> tuple[Message, Malformed | None]:
        """What was read, and what is wrong with it."""
        try:
            return parse_reply(self._tokenizer, [*self.ids, self._marks.end], thinking=self._thinking), None
        except Malformed as error:
            think, response = self._texts.values()
            said: Message = {"role": "assistant", "reasoning_content": think, "content": response}
            return said | {"tool_calls": []}, error
