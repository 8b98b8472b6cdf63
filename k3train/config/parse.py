"""Plain nested dicts to checked dataclasses, and back."""

import contextlib
import dataclasses
import difflib
import numbers
import operator
import os
import re
import reprlib
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from k3train.config.code import Options
from k3train.config.counts import advice, read_number
from k3train.config.schema import Config
from k3train.errors import InputError

Section = TypeVar("Section")

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_NOUNS = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    Options: "a mapping of names to numbers, strings or lists",
}
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def parse(cls: type[Section], values: Any, prefix: str = "") -> Section:
    """Checks every key, type, range and combination, and reports all that is wrong at once."""
    errors: list[str] = []
    parsed = _section(cls, values, prefix, errors)
    refuse(errors)
    return parsed


def refuse(errors: list[str]) -> None:
    if errors:
        raise InputError("bad config:\n" + "\n".join(f"  {error}" for error in errors))


def to_dict(section: Any) -> Any:
    """Dicts, lists and scalars only: what JSON and YAML can hold."""
    if dataclasses.is_dataclass(section):
        return {field.name: to_dict(getattr(section, field.name)) for field in dataclasses.fields(section)}
    if isinstance(section, Options):
        return dict(section)
    return [to_dict(item) for item in section] if isinstance(section, tuple) else section


def key_types(cls: type = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its annotation."""
    found: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(cls).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= key_types(hint, f"{prefix}{name}.")
        else:
            found[prefix + name] = hint
        if isinstance(hint, types.UnionType) and dataclasses.is_dataclass(optional := hint.__args__[0]):
            found |= key_types(typing.cast(type, optional), f"{prefix}{name}.")
    return found


def describe(hint: Any) -> str:
    """An annotation in words."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return " or ".join(args)
    if origin is tuple:
        return f"a list, each item {describe(args[0])}"
    if origin in (types.UnionType, typing.Union):
        return f"{describe(args[0])}, or None"
    if dataclasses.is_dataclass(hint):
        return "a mapping of " + ", ".join(field.name for field in dataclasses.fields(hint))
    return _NOUNS[hint]


def _unknown(path: str, siblings: list[str]) -> str:
    known = key_types()
    same_name = [name for name in known if name.rpartition(".")[2] == path.rpartition(".")[2]]
    nearest = difflib.get_close_matches(path, same_name or [*siblings, *known], n=1, cutoff=0)
    return f"{path}: no such key; did you mean {nearest[0]}?"


def _section(cls: Any, values: Any, prefix: str, errors: list[str]) -> Any:
    if hasattr(values, "to_dict"):
        values = values.to_dict()
    if not isinstance(values, Mapping):
        errors.append(f"{prefix.rstrip('.') or 'config'}: must be {describe(cls)}, got {_SHORT.repr(values)}")
        return None
    fields = {field.name: field for field in dataclasses.fields(cls)}
    hints = typing.get_type_hints(cls)
    siblings = [prefix + name for name in fields]
    errors.extend(_unknown(f"{prefix}{name}", siblings) for name in values if name not in fields)
    good, complete = {}, True
    for name, field in fields.items():
        before = len(errors)
        if name in values:
            value = _value(hints[name], values[name], prefix + name, errors)
            if len(errors) == before:
                errors.extend(_out_of_range(field, value, prefix + name))
            if len(errors) == before or dataclasses.is_dataclass(value):
                good[name] = value
        elif field.default is dataclasses.MISSING:
            errors.append(f"{prefix}{name}: is required")
        complete &= name in good or field.default is not dataclasses.MISSING
    if not complete:
        return None
    section = cls(**good)
    # A bad key fell back to its default, so a rule that mentions it would be about the wrong value.
    bad = {error.partition(":")[0] for error in errors}
    for problem in section.problems() if hasattr(section, "problems") else ():
        if not bad & set(re.findall(r"\w+(?:\.\w+)+", problem)):
            errors.append(problem)
    return section.resolved() if hasattr(section, "resolved") else section


def _value(hint: Any, value: Any, path: str, errors: list[str]) -> Any:
    wanted = hint
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        if value is None:
            return None
        hint = typing.get_args(hint)[0]
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    is_bool = isinstance(value, bool)
    if hint in (int, float):
        value = read_number(value, path, hint)
    if dataclasses.is_dataclass(hint):
        return _section(hint, value, path + ".", errors)
    if hint is Options:
        with contextlib.suppress(TypeError, ValueError):
            if isinstance(value := value.to_dict() if hasattr(value, "to_dict") else value, Mapping):
                return Options(value)
    if origin is tuple and isinstance(value, list | tuple | range):
        return tuple(_value(args[0], item, f"{path}[{index}]", errors) for index, item in enumerate(value))
    if (origin is Literal and isinstance(value, str) and value in args) or (hint is bool and is_bool):
        return value
    if hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hint is int and isinstance(value, numbers.Integral) and not is_bool:
        return int(value)
    if (
        hint is float
        and isinstance(value, int | float | np.integer | np.floating)
        and not is_bool
        and -1e308 < value < 1e308
    ):
        return float(value)
    errors.append(
        f"{path}: must be {describe(wanted)}, got {_SHORT.repr(value)}{advice(value) * (hint is int)}"
    )
    return None


def _out_of_range(field: dataclasses.Field, value: Any, path: str) -> Iterator[str]:
    for name, (holds, words) in _BOUNDS.items():
        bound = field.metadata.get(name)
        if bound is not None and value is not None and not holds(value, bound):
            yield f"{path}: must be {words} {bound}, got {value!r}"
