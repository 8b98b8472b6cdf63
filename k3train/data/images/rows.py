"""Packs documents with images into rows.

An item (an image, or a few frames of video) is never cut, nor is a document with one that fits a row.
"""

import bisect
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from k3train.config.vision import VisionConfig
from k3train.data.batch import Chunk, Picture
from k3train.data.formats import images
from k3train.data.sources.base import DataSource, PackedSource, held_count
from k3train.data.sources.hash_split import by_content
from k3train.data.sources.media import BEGIN, END, FIRST, FRAMES, HEIGHT, STOP, WIDTH, Media, shift
from k3train.data.sources.spans import Spans, Split, TokenRange
from k3train.errors import InputError

_ITEMS_AT_ONCE = 2**18
# Each one ends two rows early.
_MOST_HELD_STRETCHES = 16


@dataclasses.dataclass(frozen=True)
class ImagePacking:
    """What the rows of a source with images depend on."""

    vision: VisionConfig
    seq_len: int
    held_out: float = 0.0
    # The text's. Without it, evenly spread stretches of it are held out.
    split: Split | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        """Any change to the rows needs a new version here."""
        limits = f"{self.vision.patch_size}-{self.vision.max_patches}"
        return f"v{2 if self.split else 1}-{self.seq_len}-{limits}-{float(self.held_out)}"

    def for_text(self, text: DataSource) -> "ImagePacking":
        """For rows that hold out this text's documents by their content, if that was hashed."""
        if text.hashes is None or not self.held_out:
            return self
        return dataclasses.replace(self, split=by_content(text, self.held_out, may_cut=False))

    def size(self, item: Any) -> tuple[int, int]:
        """In pixels. An item leaves a quarter of a row, so that some of its text is seen with it."""
        room = self.seq_len - (around := int(item[END] - item[BEGIN]) - 1)
        if room < 1:
            raise InputError(
                f"train.seq_len: {self.seq_len} cannot hold an image and the {around} ids around it."
            )
        most = min(max(1, room * 3 // 4), self.vision.max_patches // (4 * int(item[FRAMES])))
        return images.fitted_size(int(item[WIDTH]), int(item[HEIGHT]), self.vision.patch_size, most)

    def tokens(self, table: np.ndarray) -> np.ndarray:
        kinds = table.copy()
        kinds[:, END] -= table[:, BEGIN]
        kinds[:, [BEGIN, FIRST, STOP]] = 0
        # As bytes, which NumPy sorts several times faster than rows.
        keys = np.ascontiguousarray(kinds[:, : FRAMES + 1]).view(f"V{8 * (FRAMES + 1)}").ravel()
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        grids = (images.grid_of(self.size(item), self.vision.patch_size) for item in kinds[first].tolist())
        return np.array([math.prod(grid) // 4 for grid in grids], np.int64)[which]


def _stretches(edges: np.ndarray, share: float) -> list[int]:
    """The stored tokens that bound stretches of whole blocks, which are trained on and held out in turn."""
    blocks = len(edges) - 1
    held = held_count(blocks, share)
    count = min(held, blocks - held, _MOST_HELD_STRETCHES)
    inner = [
        (blocks - held) * (2 * i + 1) // (2 * count) + held * j // count
        for i in range(count)
        for j in (i, i + 1)
    ]
    return edges[[0, *inner, blocks]].tolist()


def _count_below(table: Any, position: int) -> int:
    """The entries of a table, sorted by its first column, that start before `position`."""
    return bisect.bisect_left(range(len(table)), position, key=lambda i: table[i : i + 1][0, 0])


def row_starts(table: Any, edges: np.ndarray, packing: ImagePacking) -> np.ndarray:
    """`[rows + 1, 2]`: each row's first stored token and first item. `edges` are the text's.

    Documents are held out before they are packed, so that they are the same at any row length. With
    `packing.split`, tokens are counted through training and then held-out text, and items twice over.
    """
    rows, start = [], 0
    if not packing.split:
        for start, stop in itertools.pairwise(_stretches(edges, packing.held_out)):
            if start < stop:
                first, last = _count_below(table, start), _count_below(table, stop)
                rows.append(_packed(_numbered(table, first, last), start, stop, first, packing))
        return np.concatenate([*rows, [[edges[-1], len(table)]]])
    for first, spans in zip((0, len(table)), packing.split, strict=True):
        if spans.size:
            rows.append(
                _packed(_within(table, spans, start, first), start, start + spans.size, first, packing)
            )
            start += spans.size
        elif not first:
            raise InputError("data.held_out leaves nothing of a source with images to train on.")
    return np.concatenate([*rows, [[start, len(rows) * len(table)]]])


Parts = Iterable[tuple[np.ndarray, np.ndarray]]
"""Items of whole documents, with their numbers."""


def _numbered(table: Any, first: int, stop: int) -> Parts:
    rest = table[:0]
    for start in range(first, stop, _ITEMS_AT_ONCE):
        part = np.concatenate([rest, table[start : (end := min(start + _ITEMS_AT_ONCE, stop))]])
        whole = len(part) if end == stop else int(part[:, FIRST].searchsorted(part[-1, FIRST]))
        rest = part[whole:]
        if whole:
            yield part[:whole], end - len(part) + np.arange(whole)


def _moved(items: np.ndarray, kept: Spans) -> tuple[np.ndarray, np.ndarray]:
    """The items that lie in `kept`, at the positions that they have there, and which they are."""
    span = kept.starts.searchsorted(items[:, BEGIN], "right") - 1
    inside = np.flatnonzero((span >= 0) & (items[:, BEGIN] < kept.stops[span]))
    moved, sizes = items[inside], kept.stops - kept.starts
    moved[:, [BEGIN, END, FIRST, STOP]] += (np.cumsum(sizes) - kept.stops)[span[inside], None]
    return moved, inside


def _within(table: Any, spans: Spans, start: int, first: int) -> Parts:
    ranges = np.fromiter(spans.cut(0, spans.size), np.dtype((np.int64, 3)))
    kept = Spans(ranges[:, 0], ranges[:, 1])
    for part, numbers in _numbered(table, 0, len(table)):
        moved, inside = _moved(part, kept)
        if len(inside):
            yield moved + shift(start, 0), numbers[inside] + first


def _packed(parts: Parts, start: int, size: int, items: int, packing: ImagePacking) -> np.ndarray:
    """The rows of the tokens `start` to `size`, whose items are numbered from `items` on.

    It reads the table alone, and works in the positions that tokens have once placeholders are expanded.
    """
    length, grown = packing.seq_len, np.zeros(1, int)
    found = [np.array([[start, items]], np.int64)]
    for part, numbers in parts:
        grown = grown[-1] + np.cumsum([0, *(packing.tokens(part) - 1)])
        begin, end = part[:, BEGIN] + grown[:-1], part[:, END] + grown[1:]
        first = part[:, FIRST] + grown[part[:, FIRST].searchsorted(part[:, FIRST], "left")]
        stop = part[:, STOP] + grown[part[:, FIRST].searchsorted(part[:, FIRST], "right")]
        # The stretches that must stay in one row.
        lows, highs = np.where(stop - first <= length, [first, stop], [begin, end]).tolist()
        cuts = []
        while start + length < highs[-1]:
            cuts.append(start := min(start + length, lows[bisect.bisect_right(highs, start + length)]))
        passed = end.searchsorted(cuts, "right")
        found.append(np.column_stack([np.array(cuts, np.int64) - grown[passed], numbers[passed]]))
        items = numbers[-1] + 1
    rest = np.arange(start + length - grown[-1], size, length)
    return np.concatenate([*found, np.column_stack([rest, np.full_like(rest, items)])])


class ImageRows(PackedSource):
    """`starts` is what `row_starts` gives, if it has been stored. Images are decoded as each row is read."""

    shuffled = False  # each item gives way to one drawn at random, to show what the model takes from them

    def __init__(self, text: DataSource, media: Media, packing: ImagePacking, starts: Any = None) -> None:
        if media.frames > (most := packing.vision.init_pos_emb_time):
            raise InputError(
                f"model.vision.init_pos_emb_time: is {most}, but the data has videos. Set it to "
                f"{media.frames}."
            )
        images.pillow()
        self._text, self._media, self._packing, self.vision = text, media, packing, packing.vision
        self._starts = row_starts(media.table, text.edges, packing) if starts is None else starts
        self.documents = text.documents
        self.fingerprint = hashlib.sha256(f"{text.fingerprint} {packing.name}".encode()).hexdigest()[:32]
        super().__init__(len(self._starts) - 1, packing.seq_len)

    def split(self, share: float) -> Split:
        """By the share that it was packed for."""
        if split := self._packing.split:
            stretches = [0, split[0].size, int(self._text.edges[-1])]
        else:
            stretches = _stretches(self._text.edges, self._packing.held_out)
        rows = np.array([_count_below(self._starts, token) for token in stretches[1:]])
        return self.split_alternately(rows * self.seq_len)

    def _patches(self, number: int, item: np.ndarray) -> np.ndarray:
        shown = item
        if self.shuffled:
            other = int(np.random.default_rng(number).integers(len(self._media.table)))
            (shown,) = self._media.table[other : other + 1]
        frames = [images.decode(file)[0] for file in self._media.read(shown)] * item[FRAMES]
        return images.patches(
            frames[: item[FRAMES]], self._packing.size(item), self._packing.vision.patch_size
        )

    def _parts_of(self, number: int) -> tuple[list[TokenRange], int, int]:
        """A row's text, and a range of the table that holds its items."""
        (start, first), (stop, last) = self._starts[number : number + 2].tolist()
        spans, held = self._packing.split or (Spans([0], self._text.edges[-1:]),) * 2
        if start >= spans.size:
            tokens, items, spans = spans.size, len(self._media.table), held
            start, stop, first, last = start - tokens, stop - tokens, first - items, last - items
        return list(spans.cut(start, stop)), first, last

    def row(self, number: int) -> Chunk:
        ranges, first, last = self._parts_of(number)
        chunks = self._text.chunks(ranges)
        tokens, ends = (np.concatenate(x) for x in zip(*(chunk[:2] for chunk in chunks), strict=True))
        items, inside = _moved(self._media.table[first:last], Spans(*np.array(ranges).T[:2]))
        repeats, scored, pictures = np.ones(len(tokens), int), np.ones(len(tokens), bool), []
        for index, item in zip((first + inside).tolist(), items, strict=True):
            patches, placeholder = self._patches(index, item), item[END] - 2
            frames, height, width = patches.shape[:3]
            pictures.append(Picture(int(repeats[:placeholder].sum()), (frames, height, width), patches))
            repeats[placeholder], scored[placeholder] = height * width // 4, False
            if self.has_answers:  # They are what follows a document's last item.
                scored[max(item[FIRST], 0) : item[END]] = False
        tokens, ends, scored = (np.repeat(x, repeats) for x in (tokens, ends, scored))
        return Chunk(tokens, ends, chunks[-1].following, scored, pictures)
