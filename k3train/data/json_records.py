"""Reads JSON Lines, JSON arrays and runs of indented objects, a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from k3train.data import records
from k3train.data.decoding import DAMAGE
from k3train.data.interleaved import Pending, record_of
from k3train.data.records import Bad, Record

_CHUNK = 2**16
# Joined files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
BLANK = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{BLANK}]")
_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object", str: "a string"}


def _text(value: Any, field: str, line: int) -> Record:
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return Bad(f"line {line}", f"the record is {kind}. Make it an object with the text in {field!r}.")
    if field not in value:
        return records.missing_field(f"line {line}", field, value)
    if not isinstance(text := value[field], str):
        return Bad(f"line {line}", f"{field!r} is {_KINDS.get(type(text), 'a number')}. Make it a string.")
    return text if records.first_invalid(text) is None else records.not_unicode(f"line {line}")


def _record(value: Any, field: str, line: int) -> Record | Pending:
    text = _text(value, field, line)
    return record_of(f"line {line}", value, text) if isinstance(value, dict) else text


def malformed(line: int, error: Exception) -> Bad:
    reason = error.msg.removesuffix(" at").removesuffix(" starting") if hasattr(error, "msg") else error
    return Bad(f"line {line}", f"not valid JSON ({reason}). Correct or remove the record.")


def _lines(file: IO[str], field: str) -> Iterator[Record | Pending]:
    number = 1
    try:
        while line := file.readline(records.MAX_RECORD + 1):
            if len(line) > records.MAX_RECORD:
                yield records.too_long(f"line {number}")
                while line and not line.endswith("\n"):
                    line = file.readline(_CHUNK)
            elif line := line.strip(BLANK):
                try:
                    yield _record(json.loads(line), field, number)
                except (ValueError, RecursionError) as error:
                    yield malformed(number, error)
            number += 1
    except DAMAGE as error:
        yield records.damaged(f"line {number}", error)


class Scanner:
    """A window on a JSON text that may be far larger than memory."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._buffer, self._at = file, "", 0
        self._decoder = json.JSONDecoder()
        self.line = 1

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > records.MAX_RECORD:
            raise OverflowError
        more = self._file.read(min(max(_CHUNK, held), records.MAX_RECORD + 1 - held))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def accept(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # An error at the window's edge may only mean that the record goes on.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise
            else:
                self._advance(end)
                return value


def _values(file: IO[str], field: str) -> Iterator[Record | Pending]:
    scanner = Scanner(file)
    try:
        while scanner.peek():
            in_array = scanner.accept("[")
            while not (in_array and scanner.accept("]")):
                line = scanner.line
                yield _record(scanner.value(), field, line)
                if not in_array:
                    break
                if not scanner.accept(",") and scanner.peek() != "]":
                    raise ValueError("Expecting ',' or ']'" if scanner.peek() else "the array is cut short")
    except OverflowError:
        yield records.too_long(f"line {scanner.line}").ending_the_file()
    except DAMAGE as error:
        yield records.damaged(f"line {scanner.line}", error)
    except (ValueError, RecursionError) as error:
        yield malformed(scanner.line, error).ending_the_file()


def read_json(file: IO[str], field: str, named_as_lines: bool) -> Iterator[Record | Pending]:
    """The layout is found from the first line, since `.json` and `.jsonl` are both used for all of them."""
    first, is_whole, _ = file.read(4096).lstrip(BLANK).partition("\n")
    file.seek(0)
    first = first.rstrip(BLANK)
    spans_lines = first == "{" or (is_whole and not first.endswith("}") and not named_as_lines)
    return (_values if first.startswith("[") or spans_lines else _lines)(file, field)
