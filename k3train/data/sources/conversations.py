"""Conversations, or preference pairs, as a source: packed whole into rows, with loss on the replies."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from k3train.data.batch import Chunk, Picture, Placed
from k3train.data.formats.documents import LeftOut
from k3train.data.sources.base import PackedSource
from k3train.data.sources.best_fit import BestFit
from k3train.data.sources.examples import as_chunk
from k3train.data.sources.hash_split import threshold
from k3train.data.sources.length_index import DRAW, LENGTH, NEXT, START, WHOLE
from k3train.data.sources.spans import Split
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.data.images.chat import ChatImages

# In entries of the index: what is read to find one of them, and what is read at once to count them all.
_PAGE = 2**9
_AT_ONCE = 2**17


class Examples(NamedTuple):
    """All that a source holds, whatever the length of a row."""

    tokens: Any  # an array, or a store's `ShardedArray`
    index: Any  # the same, of the entries of `length_index`
    size: int  # how many
    longest: int
    content: bytes  # for the fingerprint
    pairs: bool = False
    empty: int = 0  # records that were left out
    equal: int = 0
    images: Mapping[int, Sequence[Placed]] = {}  # of those that have any, by their first token


def held_limit(lowest: int, highest: int, share: float) -> int:
    """Hashes below it are held out: those within the share; failing any, the lowest; and never all."""
    limits = (threshold(share), lowest + 1) if share else ()
    return next((limit for limit in limits if lowest < limit <= highest), 0)


def too_long_advice(longest: int) -> str:
    return (
        f"Raise train.seq_len to at least {longest}, the length of the longest, or set data.too_long to trim "
        "or drop."
    )


def _read(array: Any, ranges: list[tuple[int, int]]) -> list[np.ndarray]:
    if isinstance(array, np.ndarray):
        return [array[start:stop] for start, stop in ranges]
    return array.read([(start, min(stop, len(array))) for start, stop in ranges])


class Conversations(PackedSource):
    """Examples whose hash is below `limit` are held out, before any is shortened or packed.

    So each is on the same side at any row length. `name` is for messages, and `rule` is `data.too_long`.
    """

    def __init__(
        self,
        name: str,
        examples: Examples,
        seq_len: int,
        limit: int,
        rule: str = "trim",
        images: "ChatImages | None" = None,
    ) -> None:
        self._images, self.vision = images, images.vision if images and examples.images else None
        self._examples, self._limit, self._trims, self.seq_len = examples, limit, rule == "trim", seq_len
        self.has_answers, kind = not examples.pairs, "pair" if examples.pairs else "conversation"
        if rule == "error" and examples.longest > seq_len:
            advice = too_long_advice(examples.longest)
            raise InputError(f"{name} has a {kind} that is longer than a row of {seq_len:,} tokens. {advice}")
        by_length, self._before_page, shortened = self._count()
        trained, held = by_length.sum(1).tolist()
        if not trained:
            raise InputError(
                f"{name}: no {kind}{' that is not held out' * bool(held)} fits a row of {seq_len:,} tokens. "
                f"Raise train.seq_len: the longest has {examples.longest:,}."
            )
        self._packed, self.documents = [BestFit(counts, seq_len) for counts in by_length], trained + held
        self.losses = {
            f"shortened to the replies that fit {seq_len:,} tokens": shortened,
            f"left out as longer than {seq_len:,} tokens": examples.size - self.documents,
            f"left out for {LeftOut.EMPTY.value}": examples.empty,
            f"left out for {LeftOut.EQUAL.value}": examples.equal,
        }
        described = f"chat {seq_len} {held}{' shortened' * bool(shortened)}".encode() + examples.content
        self.fingerprint = hashlib.sha256(described).hexdigest()[:32]
        super().__init__(sum(packed.rows for packed in self._packed), seq_len)

    def _used(self, entries: np.ndarray, is_held: int) -> np.ndarray:
        """Which entries stand for an example of that side: the longest of its own that fits."""
        is_longest = entries[:, NEXT] > self.seq_len if self._trims else entries[:, NEXT] == WHOLE
        return (
            is_longest & (entries[:, LENGTH] <= self.seq_len) & ((entries[:, DRAW] < self._limit) == is_held)
        )

    def _count(self) -> tuple[np.ndarray, np.ndarray, int]:
        """For each side, the entries used of each length and before each page; and how many are not whole."""
        index, shortened = self._examples.index, 0
        by_length = np.zeros((2, min(self.seq_len, self._examples.longest) + 1), np.int64)
        by_page = np.zeros((2, len(index) // _PAGE + 2), np.int64)
        for start in range(0, len(index), _AT_ONCE):
            entries = index[start : start + _AT_ONCE]
            for side in range(2):
                used = np.flatnonzero(self._used(entries, side))
                np.add.at(by_length[side], entries[used, LENGTH], 1)
                np.add.at(by_page[side], (start + used) // _PAGE + 1, 1)
                shortened += int(np.count_nonzero(entries[used, NEXT] != WHOLE))
            if entries[-1, LENGTH] > self.seq_len:
                break
        return by_length, by_page.cumsum(1), shortened

    def _places(self, number: int) -> list[tuple[int, int, int]]:
        """For each of a row's examples: its side, its page, and its number among those used there."""
        side = int(number >= self._packed[0].rows)
        items, before = (
            self._packed[side].items(number - side * self._packed[0].rows),
            self._before_page[side],
        )
        pages = before.searchsorted(items, "right") - 1
        return [
            (side, *place) for place in zip(pages.tolist(), (items - before[pages]).tolist(), strict=True)
        ]

    def read_rows(self, numbers: Sequence[int]) -> list[Chunk]:
        """In two rounds of requests, each side by side: the index's pages, and then the tokens."""
        rows = [self._places(number) for number in numbers]
        wanted = sorted({place[:2] for row in rows for place in row})
        pages = _read(self._examples.index, [(page * _PAGE, (page + 1) * _PAGE) for _, page in wanted])
        used = {key: page[self._used(page, key[0])] for key, page in zip(wanted, pages, strict=True)}
        entries = [used[side, page][at].tolist() for row in rows for side, page, at in row]
        found = iter(_read(self._examples.tokens, [(x[START], x[START] + x[LENGTH]) for x in entries]))
        placed = iter(entries)
        return [
            as_chunk([next(found) for _ in row])._replace(
                pictures=self._pictures([next(placed) for _ in row])
            )
            for row in rows
        ]

    def _pictures(self, entries: list[list[int]]) -> list[Picture]:
        """Those of a row, without any that follow the reply after which an example was cut."""
        starts = itertools.accumulate((x[LENGTH] for x in entries), initial=0)
        return [
            self._images.picture(image._replace(start=start + image.start))
            for entry, start in zip(entries, starts, strict=False)
            for image in self._examples.images.get(entry[START], ())
            if self._images and image.start < entry[LENGTH]
        ]

    def row(self, number: int) -> Chunk:
        return self.read_rows([number])[0]

    def split(self, share: float) -> Split:
        """By the share that it was packed for."""
        return self.blocks.split_at(self._packed[0].rows * self.seq_len)
