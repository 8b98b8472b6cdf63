"""The runs, and the figures that are read from them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from k3train.config.files import load_config
from k3train.config.schema import Config
from k3train.errors import InputError
from k3train.report.runs import Run

Curve = dict[int, float]
"""A figure at each step that was evaluated."""

_ONE_STAGE = {"stages": "[]", "model.kda_head_dim": "32", "optimizer.peak_lr": "2e-2", "eval.every": "25"}
_TEXT = _ONE_STAGE | {
    "data.path": "None",
    "train.steps": "150",
    "optimizer.peak_lr": "1e-2",
    "eval.every": "50",
    "eval.batches": "48",
    # The routed experts are the only feed-forwards, so that a fault in them or in QAT shows in the loss.
    "model.first_k_dense_replace": "0",
    "model.num_shared_experts": "0",
}
# Changes to the `recall` preset. Runs that differ only in data and schedule share a compiled step.
_RUNS = {
    "quick": _ONE_STAGE
    | {
        "data.path": "task:recall:pairs=4:keys=16:values=16:length=16",
        "train.steps": "100",
        "train.batch_size": "8",
        "train.seq_len": "48",
    },
    "recall": {},
    "palindrome": _ONE_STAGE | {"data.path": "task:palindrome:length=16:values=32", "train.steps": "175"},
    # With no MLA layer to fall back on.
    "stack": _ONE_STAGE
    | {
        "data.path": "task:stack:length=63:values=16:stacks=4:depth=2",
        "train.steps": "250",
        "optimizer.peak_lr": "1e-2",
        "model.full_attn_interval": "0",
    },
    "text": _TEXT | {"compute.dtype": "float32"},
    "bfloat16": _TEXT | {"compute.dtype": "bfloat16"},
    "qat": _TEXT | {"compute.dtype": "float32", "qat.start_step": "0"},
}
_FIXED = (
    "stages",
    "data",
    "eval",
    "cooldown",
    "qat.start_step",
    "train.steps",
    "train.tokens",
    "train.stop_step",
)


@dataclasses.dataclass(frozen=True)
class Check:
    """A field of a run's `metrics.jsonl`, less that of the run `against` if there is one."""

    test: str
    run: str
    field: str
    margin: float
    """The least half-width of its band."""
    against: str | None = None

    @property
    def name(self) -> str:
        return f"{self.test}/{self.field}"

    @property
    def label(self) -> str:
        return f"{self.field} less float32's" if self.against else self.field

    @property
    def runs(self) -> tuple[str, ...]:
        return (self.against, self.run) if self.against else (self.run,)

    def curve(self, runs: Mapping[str, Run]) -> Curve:
        own = _at_evaluations(runs[self.run], self.field)
        if not self.against:
            return own
        other = _at_evaluations(runs[self.against], self.field)
        return {step: value - other.get(step, np.nan) for step, value in own.items()}


CHECKS = (
    Check("quick", "quick", "eval_accuracy", 0.05),
    Check("quick", "quick", "expert_load_max", 0.3),
    Check("recall", "recall", "eval_accuracy", 0.03),
    Check("palindrome", "palindrome", "eval_accuracy", 0.05),
    Check("stack", "stack", "eval_accuracy", 0.05),
    Check("text", "text", "eval_loss", 0.05),
    Check("balance", "text", "expert_load_max", 0.3),
    Check("bfloat16", "bfloat16", "eval_loss", 0.03, against="text"),
    Check("qat", "qat", "eval_loss", 0.03, against="text"),
)
TESTS = tuple(dict.fromkeys(check.test for check in CHECKS))


def _at_evaluations(run: Run, field: str) -> Curve:
    """A field that every step has is averaged over the steps since the last evaluation."""
    steps, values = np.asarray(run.series[field].steps), np.asarray(run.series[field].values)
    ends = list(run.series["eval_loss"].steps)
    return {
        end: float(values[(start < steps) & (steps <= end)].mean())
        for start, end in zip([0, *ends], ends, strict=False)
    }


def checks_of(tests: Sequence[str]) -> list[Check]:
    if unknown := [name for name in tests if name not in TESTS]:
        raise InputError(f"--tests: no test is called {unknown[0]!r}. The tests are {', '.join(TESTS)}.")
    return [check for check in CHECKS if check.test in tests]


def run_config(name: str, overrides: Mapping[str, str]) -> Config:
    """The runs that compare precisions keep their own `compute.dtype`."""
    for key in overrides:
        if any(f"{key}.".startswith(f"{fixed}.") for fixed in _FIXED):
            raise InputError(f"--config.{key}: the tests set this. To change it, use `k3train train`.")
    own = _RUNS[name]
    kept = {key: value for key, value in own.items() if key == "compute.dtype"}
    return load_config("recall", {"monitor.tensorboard": "false", **own, **overrides, **kept})
