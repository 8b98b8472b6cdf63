"""Numbers as people write them: `1e4`, `10k`, `2.5B`, `4Mi`."""

import re
from fractions import Fraction
from typing import Any

_DECIMAL = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BINARY = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_NUMBER = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?([a-z]i?)")
# As a size, 8k may mean 8,000 or 8,192, and as a time 10m may mean minutes. Tokens and steps are decimal.
_COUNTED = re.compile(r".*(tokens|steps|every|(start|stop)_step)(\[\d+\])?")


def read_number(value: Any, key: str, kind: type) -> Any:
    """The `int` or `float` that `value` spells, or else `value` itself."""
    counted = _COUNTED.fullmatch(key)
    units = _BINARY | _DECIMAL if counted else _BINARY if kind is int else {}
    if isinstance(value, str) and (found := _NUMBER.fullmatch(value.lower())) and found[2] in units:
        number = Fraction(found[1]) * units[found[2]]
        return int(number) if number.denominator == 1 else float(number)
    if kind is int and isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


def advice(value: Any) -> str:
    """For a size that was refused because its suffix has two meanings."""
    if isinstance(value, str) and (found := _NUMBER.fullmatch(value.lower())) and found[2] + "i" in _BINARY:
        number, unit = Fraction(found[1]), found[2]
        return f"; write {int(number * _BINARY[unit + 'i'])} or {int(number * _DECIMAL[unit])}, as you mean"
    return ""
