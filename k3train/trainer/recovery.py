"""Tells when a run has gone wrong, where, and which batches to leave out. No I/O."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

from k3train.config.model import ModelConfig
from k3train.config.schema import Config

WINDOW = 64
_ENOUGH = 10
_DEVIATIONS = 6
_MAD_TO_DEVIATION = 1.4826

Report = Mapping[str, Any]


def _by_sublayer(model: ModelConfig, report: Report, name: str) -> dict[str, float]:
    """A statistic of every sub-layer, in the order of the forward pass."""
    stacks = {kind: iter(report[f"stack.{kind}.{name}"]) for kind in set(itertools.chain(*model.layers))}
    return {
        f"layer {layer} ({kind})": float(next(stacks[kind]))
        for layer, kinds in enumerate(model.layers)
        for kind in kinds
    }


def first_bad_layer(model: ModelConfig, report: Report, healthy_peaks: Mapping[str, float]) -> str:
    """Where a bad step went wrong, in words. Layers count from 0."""
    peaks = _by_sublayer(model, report, "output_peak")
    if not report["finite"]:
        for layer, peak in peaks.items():
            if not math.isfinite(peak):
                return f"the first bad layer is {layer}, whose output is not finite"
        if math.isfinite(report["loss"]):
            for layer, norm in reversed(_by_sublayer(model, report, "grad_norm").items()):
                if not math.isfinite(norm):
                    return f"the first bad layer going backward is {layer}, whose gradient is not finite"
        mtp = ", the MTP layer" * model.mtp_layers
        return f"every layer is finite, so the fault is in the embedding{mtp} or the output head"
    growth = {layer: peak / max(healthy_peaks.get(layer, peak), 1e-30) for layer, peak in peaks.items()}
    for layer, factor in growth.items():
        if factor >= 2:
            return f"the first bad layer is {layer}, whose largest output grew {factor:.3g} times"
    layer = max(growth, key=growth.__getitem__)
    return f"no layer's output doubled, and {layer} grew most, {growth[layer]:.3g} times"


@dataclasses.dataclass
class Health:
    """The spike detector. It is saved with each checkpoint, so a resumed run decides as an unbroken one."""

    losses: list[float] = dataclasses.field(default_factory=list)
    """Of the last healthy steps."""
    peaks: dict[str, float] = dataclasses.field(default_factory=dict)
    """Each sub-layer's largest output at the last healthy step."""
    bad_steps: int = 0
    """In a row, up to the present one."""
    cause: str = ""
    """What was wrong with the first of them."""

    def _ceiling(self, config: Config) -> float:
        if config.recovery.spike_rise is None or not self.losses:
            return math.inf
        median = statistics.median(self.losses)
        if len(self.losses) < _ENOUGH:  # The noise is not yet known, so only the absurd counts.
            return 2 * max(median, math.log(config.model.vocab_size))
        deviation = _MAD_TO_DEVIATION * statistics.median(abs(loss - median) for loss in self.losses)
        return median + max(config.recovery.spike_rise, _DEVIATIONS * deviation)

    def observe(self, config: Config, step: int, report: Report) -> None:
        loss = float(report["loss"])
        if report["finite"] and loss <= self._ceiling(config):
            self.losses = [*self.losses, loss][-WINDOW:]
            self.peaks = _by_sublayer(config.model, report, "output_peak")
            self.bad_steps, self.cause = 0, ""
            return
        if not self.bad_steps:
            what = f"Step {step} was not finite"
            if report["finite"]:
                what = f"At step {step} the loss rose from {statistics.median(self.losses):.3g} to {loss:.3g}"
            self.cause = f"{what}: {first_bad_layer(config.model, report, self.peaks)}."
        self.bad_steps += 1


@dataclasses.dataclass(frozen=True)
class Rollbacks:
    """What the rollbacks so far have decided."""

    skipped_batches: list[int] = dataclasses.field(default_factory=list)
    """Counted from 0, as the stream counts them."""
    attempts: int = 0
    """Rollbacks for the latest trouble."""
    trouble_step: int = 0

    def attempts_at(self, first_bad: int) -> int:
        """Trouble that comes a whole window after the last is new trouble."""
        return self.attempts if first_bad <= self.trouble_step + WINDOW else 0

    def after_rollback(self, *, target: int, first_bad: int, step: int, batch: int) -> "Rollbacks":
        """Also skips the bad steps' batches, of which `batch` is the last, and some before them.

        A step's loss shows the update before it, so one earlier batch goes, and more at each attempt.
        """
        attempts, skipped = self.attempts_at(first_bad), set(self.skipped_batches)
        count = step - max(first_bad - 4**attempts - 1, target)
        trained = (number for number in range(batch, -1, -1) if number not in skipped)
        batches = sorted([*skipped, *itertools.islice(trained, count)])
        return Rollbacks(batches, attempts + 1, max(step, self.trouble_step))


def last_good_step(saved: list[int], first_bad: int) -> int:
    """The checkpoint to go back to; 0 for the initial weights."""
    # A checkpoint is known to be good only if the step after it was.
    proven = [step for step in saved if step + 1 < first_bad]
    return max(proven or [step for step in saved if step < first_bad], default=0)
