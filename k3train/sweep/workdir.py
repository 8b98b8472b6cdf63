"""A sweep's workdir: its base config, its grid, and a run's workdir for each point."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from k3train import storage
from k3train.checkpoint.metadata import digest
from k3train.config.changes import as_lines, differences, is_named
from k3train.config.files import load_config, read_yaml, to_yaml, with_implied
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.config.trust import require_trusted_run, trusting
from k3train.config.unused import unused_keys
from k3train.console import log
from k3train.errors import InputError
from k3train.report.runs import EVENTS
from k3train.sweep.grid import (
    FORMAT_VERSION,
    RATE,
    SEED,
    Arm,
    Grid,
    Settings,
    as_text,
    changes,
    combinations,
    label,
)
from k3train.sweep.outcomes import HIGHER_IS_BETTER, Outcome, read_outcome
from k3train.sweep.tuning import Tuning, tune

BASE, GRID, POINT = "base.yaml", "grid.yaml", "point.yaml"
# These sections leave a run's result alone.
_FREE = ("mesh", "checkpoint", "monitor", "cluster")


@dataclasses.dataclass
class Point:
    """One run. Arms that come to the same config share it."""

    name: str
    group: str
    config: Config
    flags: dict[str, str]
    """The keys that the sweep's command sets for it, as a command line has them."""
    outcome: Outcome | None = None

    def has_use_for(self, key: str) -> bool:
        return not any(unused_keys(self.config, [key]))


def _last_stage(config: Config) -> Config:
    return config.stage(len(config.spans) - 1)


def _on_the_same_rows(config: Config, base: Config) -> Config:
    """Other held-out rows would shift the loss by more than most of the differences that are sought."""
    usual, size = (_last_stage(x).train.batch_size for x in (base, config))
    if (rows := base.eval.batches * usual) % size:
        raise InputError(
            f"the {rows} held-out rows that every run is scored on are not whole batches of {size}. Make the "
            f"config's eval.batches a multiple of {size // math.gcd(size, usual)}."
        )
    return dataclasses.replace(config, eval=dataclasses.replace(config.eval, batches=rows // size))


class Sweep:
    """Making one checks the config of every point, and writes nothing."""

    def __init__(
        self,
        workdir: str,
        base: Config,
        file: str | None,
        flags: Mapping[str, Any],
        overrides: Mapping[str, str] | None = None,
        trust_code: bool = False,
    ) -> None:
        """`flags` are fields of a grid, and `overrides` those that `base` was loaded with."""
        if not workdir:
            raise InputError("--workdir is empty. Name a folder.")
        path = storage.as_path(workdir)
        self.path = path if storage.is_bucket(path) else storage.as_path(os.path.abspath(path))
        self.base, self.overrides, self.runs = base, overrides or {}, self.path / "runs"
        self.trust_code = trust_code
        self._refuse_other_work()
        self.grid = self._completed(self._stored_or(file).updated(flags, "--"))
        self.arms = list(self.grid.expand())
        self.sign = -1 if self.grid.metric in HIGHER_IS_BETTER else 1
        if self.grid.fits and self.sign < 0:
            raise InputError(f"--fit: a scaling law is for a loss, which {self.grid.metric} is not.")
        for name in {*self.grid.hold_out} - {name for arm in self.arms for name in (arm.name, arm.group)}:
            known = ", ".join(arm.name for arm in self.arms)
            raise InputError(f"--hold-out: no arm is called {name!r}; the arms are {known}.")
        self._names = {run.name[-10:]: run.name for run in storage.listing(self.runs)}
        self._by_config: dict[str, Point] = {}
        self._by_settings: dict[str, Point] = {}
        for arm in self.arms:
            for values, seed in itertools.product(combinations(arm.tune), self.grid.seeds):
                self.point(arm, values, seed)
        if file is None:  # The stored grid may be someone else's.
            with trusting(trust_code, [to_dict(base), flags]):
                for point in self._by_config.values():
                    require_trusted_run(point.config, str(self.path / GRID))
        self.user_code = [name for point in self._by_config.values() for name in point.config.user_code]
        self._in_use = {
            key
            for point in self._by_config.values()
            for key in changes(Config(), point.config)
            if key in point.flags and point.has_use_for(key)
        }

    def _refuse_other_work(self) -> None:
        if not storage.exists(self.path / BASE):
            if storage.exists(self.path) and not storage.is_dir(self.path):
                raise InputError(f"--workdir: {self.path} is a file. Name a folder.")
            for name in (GRID, "config.yaml", "results.json"):
                if storage.exists(self.path / name):
                    raise InputError(f"--workdir: {self.path / name} is not from a sweep. Use a new workdir.")
            return
        found = differences(to_dict(load_config(str(self.path / BASE))), to_dict(self.base))
        if lines := as_lines({key: x for key, x in found.items() if key.partition(".")[0] not in _FREE}):
            raise InputError(
                f"{self.path} holds a sweep of another base config:{lines}\n"
                f"Undo that, go on with --config {self.path / BASE}, or use a new workdir."
            )

    def _stored_or(self, file: str | None) -> Grid:
        if file is None and storage.exists(self.path / GRID):
            log.info(f"Using the grid in {(file := str(self.path / GRID))}.")
        return Grid() if file is None else Grid().updated(read_yaml(file), f"{file}: ")

    def _completed(self, grid: Grid) -> Grid:
        if not any(arm.tune or arm.place or RATE in arm.settings for arm in grid.expand()):
            rates = [float(f"{self.base.optimizer.peak_lr * factor:.3g}") for factor in (1 / 3, 1, 3)]
            log.info(f"No key is varied, so {RATE} is tuned over {rates}. --tune and --grid choose others.")
            grid = dataclasses.replace(grid, tune={RATE: rates})
        return dataclasses.replace(grid, seeds=grid.seeds or [self.base.train.seed])

    def point(self, arm: Arm, values: Settings, seed: int) -> Point:
        settings = arm.settings | values | {SEED: seed}
        if (spelled := repr(settings)) not in self._by_settings:
            name = f"{arm.name} {label(values | {SEED: seed})}"
            texts = {key: as_text(value) for key, value in settings.items()}
            try:
                config = load_config(self.base, texts)
                if self.grid.metric.startswith("eval_") and "eval.batches" not in settings:
                    config = _on_the_same_rows(config, self.base)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
            if self.grid.metric.startswith("eval_") and not config.eval.every:
                raise InputError(
                    f"{name}: {self.grid.metric} needs eval.every. Set it, or use --metric loss."
                )
            if self.grid.init_from and config.model != self.base.model:
                raise InputError(f"{name}: --init-from fixes the model section. Vary only other keys.")
            changed = changes(self.base, config)
            replaced = [*changed, *with_implied(settings)]
            flags = {k: x for k, x in self.overrides.items() if not any(is_named(r, [k]) for r in replaced)}
            flags |= texts
            if self.grid.init_from:
                # Unless they are named, these keys take the source's values.
                changed |= {f"qat.{k}": x for k, x in vars(config.qat).items() if f"qat.{k}" in flags}
            # By content, so that a run is found again under any grid or name that leads to its config.
            key = digest([changed, self.grid.init_from])[:10]
            folder = self._names.get(key) or re.sub(r"[^\w.=+-]+", ",", name, flags=re.A)[:150] + f",{key}"
            point = Point(folder, arm.group, config, flags)
            self._by_settings[spelled] = self._by_config.setdefault(key, point)
        return self._by_settings[spelled]

    def named(self, point: Point) -> dict[str, str]:
        """Its flags, less those that only other runs have a use for, which the trainer would refuse."""
        return {key: x for key, x in point.flags.items() if point.has_use_for(key) or key not in self._in_use}

    def last_stages(self) -> list[Config]:
        """What each run is scored under."""
        return [_last_stage(point.config) for point in self._by_config.values()]

    def data_versions(self) -> set[int]:
        """Those of the finished runs that have been read."""
        outcomes = (point.outcome for point in self._by_config.values())
        return {outcome.data_version for outcome in outcomes if outcome and outcome.data_version}

    def outcome(self, point: Point) -> Outcome | None:
        point.outcome = point.outcome or read_outcome(self.runs / point.name, point.config, self.grid.metric)
        return point.outcome

    def tuning(self, arm: Arm, running: frozenset[str] = frozenset()) -> Tuning:
        def score(values: Settings, seed: int) -> float | None:
            point = self.point(arm, values, seed)
            if point.name in running or (outcome := self.outcome(point)) is None:
                return None
            return math.inf if outcome.value is None else self.sign * outcome.value

        return tune(arm, self.grid, score)

    def waiting(self, running: frozenset[str] = frozenset()) -> list[Point]:
        """The unfinished runs that can start now. The files of `running` ones are not read."""
        points = (self.point(arm, *run) for arm in self.arms for run in self.tuning(arm, running).runs)
        return list({p.name: p for p in points if p.name not in running and not self.outcome(p)}.values())

    def store(self) -> None:
        storage.write_atomically(self.path / BASE, to_yaml(self.base))
        text = yaml.safe_dump({"format_version": FORMAT_VERSION, **vars(self.grid)}, sort_keys=False)
        storage.write_atomically(self.path / GRID, text)

    def prepare(self, point: Point) -> list[str]:
        """Writes the run's config. Returns the arguments of `k3train train`."""
        folder = self.runs / point.name
        storage.write_atomically(folder / POINT, to_yaml(point.config))
        if not storage.exists(folder / EVENTS):
            # In a run that has not begun, the trainer would take it for a user's file.
            storage.remove(folder / "config.yaml")
        named = [f"--config.{key}={text}" for key, text in self.named(point).items()]
        start = [f"--init-from={self.grid.init_from}"] if self.grid.init_from else []
        trust = ["--trust-code"] if self.trust_code else []
        return ["--config", str(folder / POINT), "--workdir", str(folder), *named, *start, *trust]
