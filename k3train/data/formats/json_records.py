"""Reads JSON Lines, JSON arrays and runs of indented objects, a record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from k3train.data.formats import records
from k3train.data.formats.decoding import DAMAGE, lines
from k3train.data.formats.records import BadRecord, Record, TooLarge

_CHUNK = 2**16
# ShardedArray files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
_BLANK = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_NESTING = np.array([(chr(code) in "[{") - (chr(code) in "]}") for code in range(256)], np.int8)
_NOT_STRUCTURE = bytes(code for code in range(256) if chr(code) not in '"[]{},:')
_BEFORE_VALUE = np.array([chr(code) in "[{,:" for code in range(256)])


def _structure(pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """Each piece's punctuation outside strings, with closing quotes. Stops at too many keys and values."""
    escape, quoted, values = b"", False, 0
    for piece in pieces:
        if b"\\" in (text := escape + piece.encode("ascii", "ignore")):
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * text.endswith(b"\\")
        marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ quoted
        quoted, marks = in_string[-1] if marks.size else quoted, marks[~in_string]
        yield marks
        if (values := values + int(_BEFORE_VALUE[marks].sum())) > records.MAX_VALUES:
            raise TooLarge("values", records.MAX_VALUES)


def parse_json(text: str, blank: str = "") -> Any:
    """`json.loads`, unless that would make too many values. `blank` may surround the text."""
    if len(text) > records.MAX_VALUES:
        for _ in _structure(text[at : at + _CHUNK] for at in range(0, len(text), _CHUNK)):
            pass
    return json.loads(text.strip(blank))


def _malformed(line: int, error: Exception) -> BadRecord:
    reason = error.msg.removesuffix(" at").removesuffix(" starting") if hasattr(error, "msg") else error
    return BadRecord(f"line {line}", f"not valid JSON ({reason}). Correct or remove the record.")


def _lines(file: IO[str]) -> Iterator[Record | BadRecord]:
    number = 0
    try:
        for number, line in enumerate(lines(file), 1):
            if line is None:
                yield records.too_long(f"line {number}")
            elif _NOT_BLANK.search(line):
                try:
                    yield Record(f"line {number}", parse_json(line, _BLANK))
                except TooLarge as error:
                    yield records.too_long(f"line {number}", *error.args)
                except (ValueError, RecursionError) as error:
                    yield _malformed(number, error)
    except DAMAGE as error:
        yield records.damaged(f"line {number + 1}", error)


class _Scanner:
    """A window on a JSON text that may be far larger than memory."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._buffer, self._at = file, "", 0
        self._decoder = json.JSONDecoder()
        self.line = 1

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _take_in_value(self) -> None:
        """Reads until its quotes and brackets close. Parsing takes many times the memory of the text."""
        pieces, depth, size = [self._buffer[self._at :]], 0, 0
        for marks in _structure(iter(lambda: pieces[-1], "")):
            if np.any((depths := depth + np.cumsum(_NESTING[marks])) <= 0):
                break
            if (size := size + len(pieces[-1])) > records.MAX_RECORD:
                raise TooLarge
            depth = depths[-1] if marks.size else depth
            pieces.append(self._file.read(_CHUNK))
        self._buffer, self._at = "".join(pieces), 0

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            self._buffer, self._at = self._file.read(_CHUNK), 0
            if not self._buffer:
                return ""
        self._advance(found.start())
        return found.group()

    def accept(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self, is_whole: bool = False) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            # An error at the window's edge may only mean that the record goes on.
            if is_whole or not (error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16):
                self._advance(error.pos)
                raise
        else:
            if end - self._at > records.MAX_RECORD:
                raise TooLarge
            self._advance(end)
            return value
        self._take_in_value()
        return self.value(is_whole=True)


def _values(file: IO[str]) -> Iterator[Record | BadRecord]:
    scanner = _Scanner(file)
    try:
        while scanner.peek():
            if not scanner.accept("["):
                yield Record(f"line {scanner.line}", scanner.value())
                continue
            # An array is often a single line, so its records are numbered too.
            count = 0
            while not scanner.accept("]"):
                yield Record(f"line {scanner.line} (record {(count := count + 1)})", scanner.value())
                if not scanner.accept(",") and scanner.peek() != "]":
                    raise ValueError("Expecting ',' or ']'" if scanner.peek() else "the array is cut short")
    except TooLarge as error:
        yield records.too_long(f"line {scanner.line}", *error.args).ending_the_file()
    except DAMAGE as error:
        yield records.damaged(f"line {scanner.line}", error)
    except (ValueError, RecursionError) as error:
        yield _malformed(scanner.line, error).ending_the_file()


def text_head(file: IO[str]) -> str:
    """The first few thousand characters, from the first that is not blank."""
    for _ in range(records.MAX_RECORD // 4096 + 1):
        if not (head := file.read(4096)) or head.lstrip(_BLANK):
            break
    head = (head + file.read(4096)).lstrip(_BLANK)
    file.seek(0)
    return head


def read_json(file: IO[str], named_as_lines: bool) -> Iterator[Record | BadRecord]:
    """The layout is found from the first line, since `.json` and `.jsonl` are both used for all of them."""
    first, is_whole, _ = text_head(file).partition("\n")
    first = first.rstrip(_BLANK)
    spans_lines = first == "{" or (is_whole and not first.endswith("}") and not named_as_lines)
    return (_values if first.startswith("[") or spans_lines else _lines)(file)
