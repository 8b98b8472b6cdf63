"""The environment of a folder that `k3train synthesize` made: questions with short answers.

The folder holds no code. This file is the environment's, and is given the folder.
"""

import json
import pathlib
import re
import unicodedata
import zlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from k3train.errors import InputError

MANIFEST, TASKS, VERSION = "synthesize.json", "tasks", 1
# One question in this many is held out.
_HELD_OUT = 10
# The first of these that a reply has counts, where it last stands.
_MARKS = [
    re.compile(x, re.IGNORECASE) for x in (r"answer[* ]{0,3}:", r"\banswer is\b:?", r"(?=\\boxed\{)", r"\A")
]
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3}){1,9}|\d{0,30})(\.\d{1,30}|/[1-9]\d{0,30})?")


def prompt(question: str, passage: str | None) -> str:
    return "\n\n".join(filter(None, (passage, question, 'End with "Answer:" and the answer alone.')))


def normal(answer: str) -> str:
    """Without case, markup, a closing stop or a leading article."""
    text = " ".join(unicodedata.normalize("NFC", answer).replace("−", "-").casefold().split())
    text = re.sub(r"\\[()\[\]]", "", text).rstrip(".").strip("*$`\"'“” ")
    for wrapper in (r"\\boxed\{(.*)\}", r"\\(?:text|mathrm)\{([^{}]*)\}"):
        text = re.sub(wrapper, r"\1", text)
    text = re.sub(r"\\[dt]?frac\{(-?\w+)\}\{(\w+)\}", r"\1/\2", text).strip().rstrip(".")
    return re.sub(r"^(the|an?) (?=[^\W\d])", "", text)


def _value(answer: str) -> Fraction | str:
    text = normal(answer)
    is_number = _NUMBER.fullmatch(text) and re.match(r"[-+]?\.?\d", text)
    return Fraction(text.replace(",", "")) if is_number else text


def is_right(reply: str, answer: str) -> bool:
    """The line after its last "Answer:" must be the answer; or, with no such mark, all of it."""
    end = next(found[-1].end() for mark in _MARKS if (found := list(mark.finditer(reply))))
    given = reply[end:].lstrip("* \t\r\n").partition("\n")[0] if end else reply
    return _value(given[:1000]) == _value(answer)


def read_lines(path: pathlib.Path, /, **kinds: type) -> Iterator[dict[str, Any]]:
    """JSON objects, which must have these fields."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                found = json.loads(line) if line.strip() else None
            except ValueError as error:
                raise InputError(f"{path}, line {number}: not valid JSON ({error}).") from error
            if isinstance(found, dict) and all(isinstance(found.get(x), kind) for x, kind in kinds.items()):
                yield found
            elif line.strip():
                wanted = ", ".join(f"{name} ({kind.__name__})" for name, kind in kinds.items())
                raise InputError(f"{path}, line {number}: must be an object with {wanted}.")


def _question(task: dict[str, Any]) -> str:
    return " ".join(task["question"].casefold().split())


def read_tasks(folder: pathlib.Path) -> list[dict[str, Any]]:
    """Those of all shards, in the order in which they were planned. A prompt that recurs counts once."""
    found: dict[str, dict[str, Any]] = {}
    kinds = {"id": int, "prompt": str, "question": str, "answer": str, "concepts": list}
    every = (task for path in (folder / TASKS).glob("[!.]*.jsonl") for task in read_lines(path, **kinds))
    for task in sorted(every, key=lambda task: task["id"]):
        found.setdefault(" ".join(task["prompt"].casefold().split()), task)
    return list(found.values())


def split_of(task: dict[str, Any]) -> str:
    """By the question alone, so a task keeps its side as the folder grows."""
    return "test" if zlib.crc32(_question(task).encode()) % _HELD_OUT == 0 else "train"


def problems(split: str, folder: str) -> list[dict[str, Any]]:
    root = pathlib.Path(folder)
    if (version := json.loads((root / MANIFEST).read_bytes()).get("version")) != VERSION:
        raise InputError(f"{root / MANIFEST} has version {version}; this k3train reads {VERSION}.")
    if not (tasks := read_tasks(root)):
        raise InputError(f"{folder} has no tasks yet. Those that were turned down are in its rejected/.")
    return [{key: x[key] for key in ("prompt", "answer", "concepts")} for x in tasks if split_of(x) == split]


def verify(problem: dict[str, Any], replies: list[dict[str, Any]]) -> bool:
    return is_right(replies[-1]["content"], problem["answer"])
