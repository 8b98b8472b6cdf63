"""What every reader yields, a record or why there is none, and the limits that all of them share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from k3train import storage

# Characters of a record's text, or bytes in a binary format. A million tokens are about four million.
MAX_RECORD = 2**26
# Bytes of an image's file, and of a table's row or a tar's sample with its images.
MAX_MEDIA = 2**28
# Values in a record. Each takes up to a hundred bytes once it is parsed, however short its text.
MAX_VALUES = 2**22


class TooLarge(Exception):
    """Raised with the unit and the limit that `too_long` takes."""


class Record(NamedTuple):
    """A JSON value, or a table's row as a dict."""

    place: str  # such as "line 3"
    value: Any


class BadRecord(NamedTuple):
    """A record that cannot be used. The reader goes on after it if the format allows."""

    place: str  # empty for the whole file
    problem: str
    ends_file: bool = False  # nothing after it can be read
    oversized: bool = False  # even passing over it may take long

    def ending_the_file(self) -> "BadRecord":
        return self._replace(ends_file=True)

    def message(self, path: str) -> str:
        return f"{path}{', ' + self.place if self.place else ''}: {self.problem}"


class Struct(dict[str, Any]):
    """An object from a typed column, which gives each value the keys and the number types of all."""


class Columns(NamedTuple):
    """What to read of a table. Its other columns are null in every row."""

    names: list[str]
    media: bool = False  # whether they may hold images


# From the names of a table's columns.
Choose = Callable[[list[str]], Columns | BadRecord]


def chosen(names: list[str], choose: Choose) -> Columns | BadRecord:
    if isinstance(columns := choose(names), BadRecord):
        return columns.ending_the_file()
    for name in columns.names:
        if names.count(name) > 1:
            return BadRecord("", f"several columns are named {name!r}. Rename all but one.", ends_file=True)
    return columns


def too_long(place: str, unit: str = "characters", limit: int | None = None) -> BadRecord:
    problem = f"a record of more than {limit or MAX_RECORD:,} {unit}. Split it into smaller ones."
    return BadRecord(place, problem, oversized=True)


def damaged(place: str, error: Exception) -> BadRecord:
    """Raises `error` if it is a passing fault of the storage, which says nothing about the file."""
    if storage.is_transient(error):
        raise error
    if isinstance(error, PermissionError):
        return BadRecord("", "permission denied. Make the file readable.", ends_file=True)
    place = f"at or after {place}" if place else ""
    return BadRecord(place, f"the file is cut short or damaged ({error}). Copy it again.", ends_file=True)


def missing_field(place: str, field: str, fields: Iterable[str]) -> BadRecord:
    names = [repr(name[:60]) for name in fields]
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return BadRecord(
        place,
        f"no field {field!r}; it has {listed or 'none'}. Name the text's field with --text-field or "
        "data.text_field.",
    )


def not_unicode(place: str) -> BadRecord:
    return BadRecord(place, "bytes that are not UTF-8, or half of a surrogate pair. Save the file as UTF-8.")


def first_invalid(text: str) -> int | None:
    """Where the first undecodable byte is: `as_text` keeps them, as lone surrogates."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
