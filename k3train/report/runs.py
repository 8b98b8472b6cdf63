"""Reads a workdir's metrics and events, a line at a time, even while the run is writing them."""

import array
import collections
import dataclasses
import io
import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from etils import epath

from k3train.console import log
from k3train.errors import InputError
from k3train.storage import as_path, exists, fault, is_bucket

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
# Of the figures under `layers`, these are drawn as heat maps, and any not named here as a curve.
_MAPPED = ("expert_load", "depth_weights")
_NOT_DRAWN = ("idle_experts", "bias_range", "max_logit", "clipped_heads", "decay_saturation")


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (int, float)


class Series:
    """One number over the steps that logged it. NaN stands for null."""

    def __init__(self) -> None:
        self.steps, self.values = array.array("q"), array.array("d")

    def add(self, step: int, value: float | None) -> None:
        self.values.append(math.nan if value is None or math.isinf(value) else value)
        self.steps.append(step)

    def finite(self) -> np.ndarray:
        values = np.asarray(self.values)
        return values[~np.isnan(values)]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A row of numbers for each layer, at one step."""

    step: int
    labels: list[str]
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Event:
    step: int
    kind: str
    detail: str
    time: Any


@dataclasses.dataclass
class Run:
    """All that the page shows of one workdir."""

    name: str
    last_step: int = 0
    series: dict[str, Series] = dataclasses.field(default_factory=lambda: collections.defaultdict(Series))
    sources: dict[str, Series] = dataclasses.field(default_factory=lambda: collections.defaultdict(Series))
    layers: dict[str, Series] = dataclasses.field(default_factory=lambda: collections.defaultdict(Series))
    """The figures of users' sub-layers, each as its mean over the layers."""
    snapshots: dict[str, Snapshot] = dataclasses.field(default_factory=dict)
    events: list[Event] = dataclasses.field(default_factory=list)

    def trouble(self) -> str:
        """What it recovered from, as a phrase to follow "it". Empty if nothing."""
        skipped = max(self.series.get("skipped_steps", Series()).values, default=0)
        rollbacks = sum(event.kind == "rollback" for event in self.events)
        phrases = {f"skipped {skipped:.0f} step(s) that were not finite": skipped}
        phrases[f"rolled back {rollbacks} time(s)"] = rollbacks
        return " and ".join(phrase for phrase, count in phrases.items() if count)

    def add_metrics(self, row: dict[str, Any]) -> None:
        step = row["step"]
        if type(step) is not int or step <= self.last_step:
            raise ValueError(f"step must be a whole number above {self.last_step}, not {step!r}")
        self.last_step = step
        for key, value in row.items():
            if key != "step" and _is_number(value):
                self.series[key].add(step, value)
        for source, result in (row.get("eval_sources") or {}).items():
            if "reward" not in result:  # An environment has no loss.
                self.sources[source].add(step, result["loss"])
        for key, by_layer in (row.get("layers") or {}).items():
            if key in _MAPPED and by_layer:  # Only the newest is kept: at K3's size it has 82,000 numbers.
                values = np.array(list(by_layer.values()), float)
                if values.ndim != 2 or not values.size:
                    raise ValueError(f"layers.{key} must hold a list of numbers for each layer")
                if np.isfinite(values).any():
                    self.snapshots[key] = Snapshot(step, list(by_layer), values)
            elif key not in _NOT_DRAWN and by_layer and all(map(_is_number, by_layer.values())):
                self.layers[key].add(step, np.array(list(by_layer.values()), float).mean())

    def add_event(self, row: dict[str, Any]) -> None:
        self.events.append(
            Event(int(row["step"]), str(row["event"]), str(row.get("detail") or ""), row.get("time"))
        )


def _read_rows(path: epath.Path, add: Callable[[dict[str, Any]], None]) -> None:
    try:
        with path.open("rb") as file:
            # A bucket's own file object copies megabytes for every line.
            lines = io.BufferedReader(cast(io.RawIOBase, file), 1 << 20)
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        add(json.loads(line.decode("utf-8-sig" if number == 1 else "utf-8")))
                except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                    if not line.endswith(b"\n") and isinstance(error, json.JSONDecodeError | UnicodeError):
                        log.warning("%s, line %d: left out, as it is only half written.", path, number)
                        return
                    raise InputError(
                        f"{path}, line {number}: {_problem(error)}. Mend or delete that line."
                    ) from error
    except OSError as error:
        unreadable = InputError(f"{path} cannot be read: {error.strerror or error}.")
        raise fault(path, error) or unreadable from error


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON at column {error.pos + 1}"
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return f"not a row as k3train writes them ({error})"


def short_names(paths: Sequence[str]) -> list[str]:
    """The fewest trailing folders of each path that tell it from the others."""
    names = []
    for path in paths:
        parts = path.split("/")
        endings = ("/".join(parts[start:]) for start in reversed(range(len(parts))))
        others = [f"/{other}" for other in paths if other != path]
        names.append(next((end for end in endings if not any(o.endswith(f"/{end}") for o in others)), path))
    return names


def read_runs(workdirs: Sequence[str]) -> list[Run]:
    folders = {}
    for workdir in workdirs:
        folder = as_path(workdir)
        if not any(exists(folder / name) for name in (METRICS, EVENTS)):
            raise InputError(f"{workdir} has no {METRICS}. Name the --workdir of a run that has started.")
        folders[str(folder) if is_bucket(folder) else os.path.abspath(folder)] = folder
    runs = [Run(name) for name in short_names(list(folders))]
    for run, folder in zip(runs, folders.values(), strict=True):
        for name, add in ((METRICS, run.add_metrics), (EVENTS, run.add_event)):
            if exists(folder / name):
                _read_rows(folder / name, add)
    return runs
