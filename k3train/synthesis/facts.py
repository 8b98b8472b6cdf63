"""The numbers, names and formulas of a text, which a rephrasing must neither lose nor add.

Each function gives those of `text` that `other` lacks. Number words and capitals are read as in English.
"""

import calendar
import functools
import re
import unicodedata
from decimal import Decimal

from k3train.synthesis.text import sentences, without_markers

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_MONTHS = {short: name for name in map(str.lower, calendar.month_name[1:]) for short in (name[:3], name[:4])}
_WORDS = {word: n for n, word in enumerate(_UNITS.split())}
_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# They may stand for a number, but need not.
_LOOSE = {word: n for n, word in enumerate(_ORDINALS.split(), 1)}
_LOOSE |= {"one": 1, "a": 1, "an": 1, "single": 1, "once": 1, "both": 2, "twice": 2, "pair": 2, "dozen": 12}
_WORD, _SCALE = "|".join(sorted(_WORDS, key=len, reverse=True)), "|".join(_SCALES)
_NUMBER = re.compile(
    rf"(?P<digits>(?:(?<![^\s(=])-)?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?)"
    rf"(?: (?P<scale>{_SCALE})\b)?"
    rf"|\b(?P<words>(?:{_WORD}|{_SCALE})(?:(?:[- ]|(?<=hundred) and )(?:{_WORD}|{_SCALE}))*)\b"
)
_SHORT = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_MONEY = re.compile(rf"([$€£][\d.,]++)({'|'.join(_SHORT)})\b", re.IGNORECASE)
_LETTERS = re.compile(r"[^\W\d_]+")
_SIGN, _RELATION = r"[-+*/×^]", r"(?:[<>!]?=|[≤≥≠]|(?<= )[<>](?= ))"
_FORMULA = re.compile(
    r"```\w*\n(.{1,4000}?)```|\\begin\{(?:equation|align|gather)\*?\}(.{1,2000}?)\\end\{(?:equation|align|gather)"
    r"|\$\$([^$]+)\$\$|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]|`([^`\n]+)`"
    rf"|(?<!\S)((?:\S{{1,80}} (?:{_SIGN} |(?={_RELATION}))){{0,40}}+\S{{0,80}}{_RELATION}\s?\S{{1,80}}"
    rf"(?: (?:{_SIGN}|{_RELATION}) \S{{1,80}})*)",
    re.DOTALL,
)


@functools.lru_cache(256)  # Each text is read in both directions, by two checks.
def _plain(text: str) -> str:
    text = re.sub(r"−|(?<![^\s(=])–(?=\d)", "-", unicodedata.normalize("NFKC", without_markers(text)))
    return _MONEY.sub(lambda x: f"{x[1]} {_SHORT[x[2].lower()]}", text)


def _spelt(words: str) -> list[int]:
    """More than one, if they do not add up, as in "two three-bit fields"."""
    found, total, part, room = list[int](), 0, 0, 100
    for word in re.findall(rf"{_SCALE}|{_WORD}", words):
        if word == "hundred":
            part, room = (part or 1) * 100, 100
        elif word in _SCALES:
            total, part, room = total + (part or 1) * _SCALES[word], 0, 100
        else:
            if _WORDS[word] >= room:
                found, total, part = [*found, total + part], 0, 0
            part, room = part + _WORDS[word], 10 * (_WORDS[word] >= 20)
    return [*found, total + part]


@functools.lru_cache(256)
def _numbers(text: str) -> dict[Decimal, str]:
    found = {}
    for x in _NUMBER.finditer(text):
        if x["digits"]:
            found[Decimal(x["digits"].replace(",", "")) * _SCALES.get(x["scale"], 1)] = x[0]
        elif x[0] != "one":
            found |= dict.fromkeys(map(Decimal, _spelt(x[0])), x[0])
    return found


def numbers(text: str, other: str) -> list[str]:
    """A number in words counts only if the other text has it in no form, and has one that this text lacks."""
    text, other = _plain(text).lower(), _plain(other).lower()
    ours, theirs = _numbers(text), _numbers(other)
    if ours.keys() <= theirs.keys():
        return []
    known = theirs.keys() | {_LOOSE[x] for x in _LETTERS.findall(other) if x in _LOOSE}
    is_swapped = bool(theirs.keys() - ours.keys())
    return [x for value, x in ours.items() if value not in known and (is_swapped or not x[0].isalpha())]


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return "".join(x for x in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(x))


def _has_name(words: list[str], name: str) -> bool:
    """Also in the plural, shortened or spelt out: "Dec" for "December", "OS" for "operating system"."""
    own = _folded(name).removesuffix("s")
    if name.isupper() and _folded(name) in "".join(word[0] for word in words):
        return True
    return any(x.removesuffix("s") == own or _MONTHS.get(x, x) == _MONTHS.get(own, own) for x in words)


def names(text: str, other: str) -> list[str]:
    """Words with a capital, other than at the start of a sentence or in a heading."""
    found = []
    for sentence in sentences(_plain(text)):
        for x in () if sentence.islower() or is_heading(sentence) else _LETTERS.finditer(sentence):
            if len(x[0]) > 1 and not x[0].islower():
                before = re.split(r"[:\"“]|^\(.*\) ", sentence[: x.start()])[-1]
                is_first = not any(map(str.isalnum, before))
                found += [x[0]] * any(map(str.isupper, x[0][is_first:]))
    known = _LETTERS.findall(_folded(other)) if found else []
    return [
        name for name in dict.fromkeys(found) if name.casefold() not in known and not _has_name(known, name)
    ]


def is_heading(sentence: str) -> bool:
    words = [x for x in _LETTERS.findall(sentence) if len(x) > 3]
    return (
        sentence.startswith("# ")
        or sentence.startswith("##")
        or (sentence[-1].isalpha() and 0 < len(words) < 10 and all(x[0].isupper() for x in words))
    )


def _squeezed(text: str) -> str:
    return re.sub(r"[\s$`]|\\[()\[\]]", "", unicodedata.normalize("NFKC", text)).replace("−", "-")


def formulas(text: str, other: str) -> list[str]:
    """TeX, code in backticks, and plain equations and inequalities. White space does not count."""
    if not re.search(r"[`$\\=<>≤≥≠]", text):
        return []
    found = (next(filter(None, x.groups())).strip("\"'(),.;:“”") for x in _FORMULA.finditer(text))
    known = _squeezed(other)
    return [x for x in dict.fromkeys(found) if _squeezed(x) not in known]
