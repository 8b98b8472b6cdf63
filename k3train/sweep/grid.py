"""What a sweep varies, and the arms that follow from it."""

import dataclasses
import difflib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.errors import InputError

FORMAT_VERSION = 1
RATE, SEED = "optimizer.peak_lr", "train.seed"

Settings = dict[str, Any]
"""Values by dotted config key."""
Axes = dict[str, list[Any]]


def _list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) in kind for item in value)


_FIELDS = {
    "arms": ("a mapping of names", lambda x: isinstance(x, dict)),
    "seeds": ("a list of distinct integers", lambda x: _list_of((int,), x) and len(set(x)) == len(x)),
    "repeat": ("all or best", lambda x: x in ("all", "best")),
    "widen": ("a whole number", lambda x: type(x) is int and x >= 0),
    "metric": ("a field of metrics.jsonl", lambda x: isinstance(x, str)),
    "init_from": ("a path", lambda x: x is None or isinstance(x, str)),
    "fit": ("true or false", lambda x: isinstance(x, bool)),
    "hold_out": ("a list of arms' names", lambda x: _list_of((str,), x)),
    "budgets": (
        "a list of FLOP counts above 0",
        lambda x: _list_of((int, float), x) and all(0 < flops < math.inf for flops in x),
    ),
}


@dataclasses.dataclass(frozen=True)
class Arm:
    """One row of the comparison: a named arm, at one place in its grid."""

    group: str
    place: Settings
    settings: Settings
    tune: Axes

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.group, label(self.place)])) or "base"


@dataclasses.dataclass(frozen=True)
class Grid:
    """The fields of a grid file."""

    arms: dict[str, Any] = dataclasses.field(default_factory=dict)
    grid: Axes = dataclasses.field(default_factory=dict)
    tune: Axes = dataclasses.field(default_factory=dict)
    seeds: list[int] = dataclasses.field(default_factory=list)
    repeat: str = "all"
    widen: int = 0
    metric: str = "eval_loss"
    init_from: str | None = None
    fit: bool = False
    hold_out: list[str] = dataclasses.field(default_factory=list)
    budgets: list[float] = dataclasses.field(default_factory=list)

    @property
    def fits(self) -> bool:
        return bool(self.fit or self.hold_out or self.budgets)

    def updated(self, values: Mapping[str, Any], where: str) -> "Grid":
        """Arms and axes are replaced one by one, and an empty axis is dropped."""
        changes = dict(values)
        if (version := changes.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{where}format_version: this k3train reads {FORMAT_VERSION}, got {version!r}")
        for name, value in changes.items():
            if name in ("grid", "tune"):
                axes = getattr(self, name) | _axes(value, f"{where}{name}")
                changes[name] = {key: items for key, items in axes.items() if items}
            elif name not in _FIELDS:
                (nearest,) = difflib.get_close_matches(str(name), list(vars(self)), n=1, cutoff=0)
                raise InputError(f"{where}{name}: no such field; did you mean {nearest}?")
            elif not _FIELDS[name][1](value):
                raise InputError(f"{where}{name}: must be {_FIELDS[name][0]}, got {value!r}")
        return dataclasses.replace(self, **changes | {"arms": self.arms | changes.get("arms", {})})

    def expand(self) -> Iterator[Arm]:
        """What an arm sets, compares or tunes itself replaces the common axis of that key."""
        for name, given in (self.arms or {"": {}}).items():
            if self.arms and not (isinstance(name, str) and re.fullmatch(r"\w[\w.+-]*", name)):
                raise InputError(f"arms: {name!r} is no name. Use letters, digits and _.+-, in quotes.")
            if not isinstance(given or {}, dict):
                raise InputError(f"arms.{name}: must be a mapping of config keys, got {given!r}")
            own = dict(given or {})
            grid, tune = (_axes(own.pop(kind, {}), f"arms.{name}.{kind}") for kind in ("grid", "tune"))
            settings = _flat(own)
            taken = [*settings, *grid, *tune]
            grid, tune = (
                {key: items for key, items in common.items() if key not in taken}
                | {key: items for key, items in axes.items() if items}
                for common, axes in ((self.grid, grid), (self.tune, tune))
            )
            keys = [*settings, *grid, *tune]
            if SEED in keys:
                raise InputError(f"{SEED}: cannot be set by an arm or an axis. List the seeds with --seeds.")
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise InputError(f"{twice[0]}: can be set, compared or tuned, but only one. Drop the others.")
            for place in combinations(grid):
                yield Arm(name, place, settings | place, tune)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in values.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _axes(values: Any, where: str) -> Axes:
    if not isinstance(values, dict):
        raise InputError(f"{where}: must map config keys to lists of values, got {values!r}")
    for key, items in (axes := _flat(values)).items():
        if not isinstance(items, list) or any(items.count(item) > 1 for item in items):
            raise InputError(f"{where}: {key} must have a list of distinct values, got {items!r}")
    return axes


def combinations(axes: Axes) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def as_text(value: Any) -> str:
    """As `--config.KEY=` would take it."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def label(settings: Settings) -> str:
    """Keys lose their section where that leaves no doubt."""
    names = [key.rpartition(".")[2] for key in settings]
    return " ".join(
        f"{name if names.count(name) == 1 else key}={as_text(value)}"
        for name, (key, value) in zip(names, settings.items(), strict=True)
    )


def changes(base: Config, config: Config) -> Settings:
    before = _flat(to_dict(base))
    return {key: value for key, value in _flat(to_dict(config)).items() if value != before.get(key)}
