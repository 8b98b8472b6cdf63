"""Users' code, which a config names as `file.py:Name` or `package.module:Name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import pathlib
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any

from k3train.errors import InputError

FORM = "file.py:Name or package.module:Name"
_NAME = re.compile(r"(.+\.py|[^\W\d]\w*(\.[^\W\d]\w*)*):[^\W\d]\w*", re.DOTALL)


class Options(Mapping[str, Any]):
    """Keyword arguments for users' code: whatever JSON can hold. They hash, as a config must."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(values or {}), sort_keys=True, allow_nan=False)

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._text)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self._text))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text


def is_code(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def absolute(name: str) -> str:
    """The name in the form that a checkpoint records, which leads to the file from any directory."""
    place, _, attribute = name.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{attribute}" if place.endswith(".py") else name


def without_folder(name: str) -> str:
    """What must stay the same when a run resumes. The file may have moved."""
    return os.path.basename(name)


def failure(path: str, error: BaseException) -> InputError:
    """What went wrong in a user's file, at the last of its own lines."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    where = f"{path}, line {lines[-1]}" if lines else path
    return InputError(f"{where}: {type(error).__name__}: {error}")


@contextlib.contextmanager
def blaming(key: str, name: str) -> Iterator[None]:
    """Turns an error of the code `name` into one message about the config key that names it."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, InputError) else failure(name.rpartition(":")[0], error)
        raise InputError(f"{key}: {cause}") from error


def import_file(path: str) -> types.ModuleType:
    name = f"_k3train_user_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _imported(path: str, text: bytes) -> types.ModuleType:
    """Once for each text, so that a notebook sees an edit."""
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)  # For the files beside it. Last, so that none hides a package.
    return import_file(path)


def _file_of(name: str) -> pathlib.Path | None:
    """None for a module. A file that has left its folder is looked for in the present one."""
    if not (place := name.rpartition(":")[0]).endswith(".py"):
        return None
    for path in filter(os.path.isfile, (place, os.path.basename(place))):
        return pathlib.Path(os.path.abspath(path))
    raise InputError(f"{place}: no such file, there or in the present directory")


def fingerprint(name: str) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if (file := _file_of(name)) else None


def resolve(name: str) -> Any:
    """Imports what `name` names."""
    (module_name, _, attribute), file = name.rpartition(":"), _file_of(name)
    place = str(file or module_name)
    try:
        module = _imported(place, file.read_bytes()) if file else importlib.import_module(place)
    except Exception as error:
        raise failure(place, error) from error
    if not hasattr(module, attribute):
        raise InputError(f"{place} defines no {attribute}")
    return getattr(module, attribute)
