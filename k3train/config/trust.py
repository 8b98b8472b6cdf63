"""Which of the code that a stored config names may be imported. Outside `trusting`, none may."""

import contextlib
import contextvars
import dataclasses
import filecmp
import os
from collections.abc import Iterator, Mapping
from typing import Any

from k3train.config.code import absolute, without_folder
from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.errors import InputError

_trusted: contextvars.ContextVar[tuple[bool, tuple[str, ...]]] = contextvars.ContextVar(
    "trusted", default=(False, ())
)


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, absolute(value))
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _names_in(each)


@contextlib.contextmanager
def trusting(trust_code: bool, own: Any = ()) -> Iterator[None]:
    """Trusts all code, or only what is named in `own`: the user's own config values, nested in any way."""
    token = _trusted.set((trust_code, tuple(_names_in(own))))
    try:
        yield
    finally:
        _trusted.reset(token)


def _require(names: list[str], holder: str) -> None:
    trust_code, own = _trusted.get()
    if not trust_code and (foreign := [name for name in dict.fromkeys(names) if name not in own]):
        raise InputError(
            f"{holder} needs code from outside k3train, which would be run: {', '.join(foreign)}. If you "
            "trust it, pass --trust-code, or trust_code=True from Python."
        )


def _own_copy(stored: str) -> str:
    """The user's own file of that name, if the stored one is gone or has the same text. Else `stored`."""
    for name in _trusted.get()[1]:
        if without_folder(name) == without_folder(stored):
            own, theirs = (each.rpartition(":")[0] for each in (name, stored))
            if os.path.isfile(own) and (
                not os.path.isfile(theirs) or filecmp.cmp(own, theirs, shallow=False)
            ):
                return absolute(name)
    return stored


def trusted_model(stored: ModelConfig) -> ModelConfig:
    """A stored model section that is safe to build."""
    sublayers = tuple(dataclasses.replace(x, code=_own_copy(x.code)) for x in stored.sublayers)
    model = dataclasses.replace(stored, sublayers=sublayers)
    _require(model.user_code, "The stored model")
    return model


def require_trusted_run(stored: Config, holder: str) -> None:
    """Refuses a stored config if training it would import code that is not trusted."""
    environments = [stored.rl.environment or "", *(each.environment for each in stored.distill.teachers)]
    # A harness's file names modules and commands.
    files = [*(x for x in environments if ".py" in x), *(x for x in stored.rl.harness if "." in x)]
    _require([*stored.user_code, *files], holder)
