"""What a run's own files say of how it ended."""

import contextlib
import dataclasses
import math

import numpy as np
from etils import epath

from k3train import storage
from k3train.checkpoint.metadata import read_metadata
from k3train.config.files import load_config
from k3train.config.schema import Config
from k3train.errors import Damaged, InputError
from k3train.report.runs import EVENTS, Series, read_runs

SPEEDS = ("tokens_per_second", "mfu")
HIGHER_IS_BETTER: tuple[str, ...] = ("eval_accuracy", "eval_reward", "reward", "acceptance_rate", *SPEEDS)
HIGHER_IS_BETTER += ("preference_accuracy", "eval_preference_accuracy", "chosen_reward")


@dataclasses.dataclass(frozen=True)
class Outcome:
    value: float | None
    """None if the run diverged."""
    tokens: int
    curve: Series
    trouble: str = ""
    """What a finished run recovered from."""
    data_version: int | None = None
    """Of its data position, which settles what it held out. None if its last checkpoint is gone."""


def _data_version(checkpoint: epath.Path) -> int | None:
    with contextlib.suppress(Damaged):
        if storage.exists(checkpoint):
            return read_metadata(checkpoint).progress["data"].get("version")
    return None


def read_outcome(folder: epath.Path, config: Config, metric: str) -> Outcome | None:
    """None while it is unfinished. A figure of training batches is averaged over the last twentieth."""
    if not storage.exists(folder / EVENTS):
        return None
    (run,) = read_runs([str(folder)])
    ended = run.events[-1].kind if run.events else None
    if ended == "diverged":
        return Outcome(None, 0, Series())
    if config.train.epochs:  # The run has counted its steps.
        config = load_config(str(folder / "config.yaml"))
    curve, last = run.series.get(metric, Series()), config.last_step
    # A run that is killed just after its last save never notes that it has finished.
    if last not in curve.steps[-1:]:
        if ended == "finish":
            known = ", ".join(name for name, x in run.series.items() if x.steps[-1] == run.last_step)
            raise InputError(f"--metric: step {last} of {folder} has no {metric}. Choose one of: {known}.")
        return None
    late = 1 if metric.startswith("eval_") else math.ceil(len(curve.values) / 20)
    value = float(np.mean(curve.values[-late:]))
    tokens = int(run.series["tokens"].values[-1])
    version = _data_version(folder / "checkpoints" / str(last))
    return Outcome(value if math.isfinite(value) else None, tokens, curve, run.trouble(), version)
