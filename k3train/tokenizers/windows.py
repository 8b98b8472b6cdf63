"""Encodes a long text a window at a time, to the ids of the whole.

The `tokenizers` library holds over 100 bytes for each character that it is given. So windows overlap by a
seam, which is also encoded alone. If the seam's tokens end as the earlier window's do, and begin as the later
one's do, then neither cut reaches its middle, and the windows are joined there.
"""

from collections.abc import Callable

import numpy as np

from k3train.tokenizers.base import Unencodable

# All in characters.
WINDOW = 2**16
SEAM = 2**10
MAX_WINDOW = 2**21
LONGEST_WORD = 2**20
# In a run of digits or dashes, where a token starts depends on where the run did.
_SHIFTS = 128

Encode = Callable[[str], np.ndarray]


def word_end(text: str, at: int, reach: int) -> int:
    """The next space within `reach`, or else the next line end or the text's end, or else `at` itself."""
    found = (text.find(space, at, at + reach) for space in " \n")
    return next((end for end in found if end >= 0), len(text) if len(text) <= at + reach else at)


def _next_seam(text: str, after: int, reach: int) -> tuple[int, int]:
    start = word_end(text, after, reach)
    return start, word_end(text, start + SEAM, reach)


def _seam_that_ends(
    ids: np.ndarray, encode: Encode, text: str, start: int, stop: int
) -> tuple[int, np.ndarray]:
    """A place at or just after `start`, and the tokens from there if three quarters of them end `ids`."""
    for shifted in range(start, start + _SHIFTS):
        seam = encode(text[shifted:stop])
        if len(seam) < 4:
            break
        if np.array_equal(ids[-(agreed := len(seam) * 3 // 4) :], seam[-agreed:]):
            return shifted, seam
    return start, ids[:0]


def encode_in_windows(encode: Encode, text: str, whole_words: bool = False) -> np.ndarray:
    """`whole_words` is for Unigram, whose choice between equally likely splits depends on all of a word."""
    reach = LONGEST_WORD if whole_words else SEAM
    parts, start, done = [], 0, 0  # `ids` are those of text[start:stop]; the first `done` are in `parts`.
    cut, stop = _next_seam(text, WINDOW, reach)
    ids = encode(text[:stop])
    while stop < len(text):
        begin, seam = _seam_that_ends(ids, encode, text, cut, stop)
        size = stop - start
        cut, stop = _next_seam(text, stop + WINDOW, reach)
        later = encode(text[begin:stop]) if len(seam) else seam
        if len(seam) and np.array_equal(later[: (agreed := len(seam) * 3 // 4)], seam[:agreed]):
            parts.append(ids[done : len(ids) - len(seam) + len(seam) // 2])
            ids, start, done = later, begin, len(seam) // 2
        elif size < MAX_WINDOW:
            cut, stop = _next_seam(text, start + min(2 * size, MAX_WINDOW), reach)
            ids = encode(text[start:stop])
        else:
            problem = f"over {MAX_WINDOW:,} characters with no place at which the tokenizer can cut them"
            raise Unencodable(text, start, problem, "Break them up with spaces.")
    return np.concatenate([*parts, ids[done:]])
