"""Synthetic tasks, named as `task:recall:pairs=32:values=64`. Only their answers are scored."""

import dataclasses
import hashlib
import random
from collections.abc import Callable, Iterator

import numpy as np

from k3train.data.batch import Chunk
from k3train.data.sources.base import DataSource, PackedSource
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

ROWS = 2**30
_VERSION = 1

RandomBelow = Callable[[int], int]
"""A uniform integer below its argument."""
Symbols = Iterator[tuple[int, bool]]
"""Each with whether it is an answer. Every task's first symbols are its values."""


@dataclasses.dataclass(frozen=True)
class SyntheticTask:
    length: int
    values: int = 64

    def alphabet(self) -> int:
        raise NotImplementedError

    def shortest(self) -> int:
        """The least `length` that has an answer."""
        raise NotImplementedError

    def document(self, below: RandomBelow) -> Symbols:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Recall(SyntheticTask):
    """`key value` for distinct keys, then those keys again, each followed by its value as the answer.

    Values and queries are drawn with replacement, so that none is left over to be found by elimination.
    """

    pairs: int = 32
    keys: int = 64

    def __post_init__(self) -> None:
        if self.pairs > self.keys:
            raise InputError(f"{self.pairs} pairs need as many keys, not {self.keys}. Raise keys.")

    def alphabet(self) -> int:
        return self.values + self.keys

    def shortest(self) -> int:
        return 2 * self.pairs + 2

    def document(self, below: RandomBelow) -> Symbols:
        unused = list(range(self.values, self.alphabet()))
        pairs = [(unused.pop(below(len(unused))), below(self.values)) for _ in range(self.pairs)]
        for index in range(self.length // 2):
            asked = index >= self.pairs
            key, value = pairs[below(self.pairs) if asked else index]
            yield from ((key, False), (value, asked))


@dataclasses.dataclass(frozen=True)
class Palindrome(SyntheticTask):
    """Random values, a separator, and the values backwards, which are one answer."""

    def alphabet(self) -> int:
        return self.values + 1

    def shortest(self) -> int:
        return 3

    def document(self, below: RandomBelow) -> Symbols:
        half = [below(self.values) for _ in range((self.length - 1) // 2)]
        yield from ((value, False) for value in (*half, self.values))
        yield from ((value, True) for value in reversed(half))


@dataclasses.dataclass(frozen=True)
class Stack(SyntheticTask):
    """`push stack value` and `pop stack value` on several stacks. A popped value is an answer."""

    stacks: int = 4
    depth: int = 3

    def alphabet(self) -> int:
        return self.values + 2 + self.stacks

    def shortest(self) -> int:
        return 3 * (self.stacks * self.depth + 1)

    def document(self, below: RandomBelow) -> Symbols:
        stacks: list[list[int]] = [[] for _ in range(self.stacks)]
        for _ in range(self.length // 3):
            stack = stacks[which := below(self.stacks)]
            pop = len(stack) == self.depth or bool(stack and below(2))
            if not pop:
                stack.append(below(self.values))
            yield from ((self.values + pop, False), (self.values + 2 + which, False))
            yield stack.pop() if pop else stack[-1], pop


_TASKS: dict[str, type[SyntheticTask]] = {"recall": Recall, "palindrome": Palindrome, "stack": Stack}


class SyntheticSource(PackedSource):
    """A row holds as many documents as fit, and depends on its number alone."""

    has_answers = True

    def __init__(self, task: SyntheticTask, ids: np.ndarray, seq_len: int) -> None:
        super().__init__(ROWS, seq_len)
        self._task, self._ids, self._in_a_row = task, ids, seq_len // task.length
        described = _VERSION, type(task).__name__, dataclasses.astuple(task), ids.tolist(), seq_len
        self.fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()[:32]
        self.documents = ROWS * self._in_a_row

    def row(self, number: int) -> Chunk:
        # Of all its methods, Python promises only that `random` gives the same numbers in every version.
        uniform = random.Random(int(self.fingerprint, 16) + number).random
        documents = [list(self._task.document(lambda n: int(uniform() * n))) for _ in range(self._in_a_row)]
        symbols, scored = np.concatenate(documents).T
        last = np.zeros(len(symbols), bool)
        last[np.cumsum([len(document) for document in documents]) - 1] = True
        return Chunk(self._ids[symbols], last, None, scored.astype(bool))


def _parse(path: str, seq_len: int) -> SyntheticTask:
    _, name, *settings = path.split(":")
    if name not in _TASKS:
        raise InputError(f"no task is called {name!r}. The tasks are {', '.join(_TASKS)}.")
    known, given = [field.name for field in dataclasses.fields(_TASKS[name])], {}
    for setting in settings:
        key, _, number = setting.partition("=")
        if key not in known or not number.isdecimal() or int(number) < 1:
            raise InputError(f"{setting!r} is not KEY=N, with N above 0 and a key from {', '.join(known)}.")
        if key in given:
            raise InputError(f"{key} is given twice. Give it once.")
        given[key] = int(number)
    task = _TASKS[name](**{"length": seq_len} | given)
    if task.length > seq_len:
        raise InputError(f"length is more than train.seq_len ({seq_len}). Lower the one, or raise the other.")
    if task.length < task.shortest():
        key = "length" if "length" in given else "train.seq_len"
        raise InputError(f"{task.length} tokens may hold no answer. Raise {key} to {task.shortest()}.")
    return task


def open_task(path: str, tokenizer: Tokenizer, seq_len: int) -> DataSource:
    """The task's symbols are the tokenizer's first ids that are not special."""
    try:
        task, ids = _parse(path, seq_len), np.flatnonzero(tokenizer.token_bytes)
        if task.alphabet() > len(ids):
            raise InputError(
                f"needs {task.alphabet()} symbols, and data.tokenizer has {len(ids)}. Use fewer values, or "
                "a larger tokenizer."
            )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return SyntheticSource(task, ids[: task.alphabet()].astype(np.int32), seq_len)
