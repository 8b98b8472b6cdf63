"""The openings of dictionary entries, from Debian's dict-foldoc and dict-elements."""

import functools
import gzip
import pathlib
import re

_DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"


def _number(text: str) -> int:
    return functools.reduce(lambda value, digit: 64 * value + _DIGITS.index(digit), text, 0)


def _opening(entry: str, dictionary: str) -> str:
    """FOLDOC's first paragraph without its markup, or an element's description."""
    if dictionary == "elements":
        return " ".join(entry.partition("Atomic weight:")[2].partition("\n")[2].split())
    paragraph = " ".join([*entry.split("\n\n"), ""][1].split())
    return re.sub(r"^(\d\. )?(<.*?> )?|[{}]", "", paragraph)


@functools.cache
def passages(dictionary: str) -> dict[str, str]:
    """By headword."""
    content, found = gzip.decompress(pathlib.Path(f"/usr/share/dictd/{dictionary}.dict.dz").read_bytes()), {}
    for line in pathlib.Path(f"/usr/share/dictd/{dictionary}.index").read_text().splitlines():
        word, start, size = line.split("\t")[:3]
        entry = content[_number(start) : _number(start) + _number(size)].decode(errors="replace")
        found[word] = _opening(entry, dictionary)
    return found
