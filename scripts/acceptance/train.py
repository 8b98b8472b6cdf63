"""Trains, kills the trainer some steps after a checkpoint, and resumes.

Up to the kill the first run is an unbroken one, so the steps that the second repeats must give its losses.
"""

import json
import math
import pathlib
import statistics
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from acceptance.job import Failed, Figures, Job, answer

Rows = dict[int, dict[str, Any]]

SAVE_EVERY, REPEATED = 6, 3
# Accelerators may sum in any order. On a CPU the losses must be equal.
RELATIVE_BOUND = 1e-3
# The schedule is short, so that warm-up is over in ten steps and a lost optimiser state shows.
KEYS = {
    "train.steps": 50,
    "optimizer.warmup_fraction": 0.2,
    "checkpoint.every": SAVE_EVERY,
    "checkpoint.keep": 1,
    "eval.batches": 1,
}


def _lines(path: pathlib.Path) -> list[dict[str, Any]]:
    """The last may be half written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _rows(workdir: pathlib.Path) -> Rows:
    return {row["step"]: row for row in _lines(workdir / "metrics.jsonl")}


def _saved(workdir: pathlib.Path) -> int:
    """The newest whole checkpoint, or 0."""
    return max((int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit()), default=0)


def run_and_kill(command: list[str], workdir: pathlib.Path) -> Rows:
    """The metrics of a run that got SIGKILL when it was some steps past its newest checkpoint."""
    with subprocess.Popen(command) as trainer:
        try:
            while not 0 < _saved(workdir) <= max(_rows(workdir), default=0) - REPEATED:
                if trainer.poll() is not None:
                    raise Failed(f"k3train train exited with code {trainer.returncode} before it was killed.")
                time.sleep(0.02)
        finally:
            trainer.kill()
    return _rows(workdir)


def compare(first: Rows, second: Rows, resumed: int, bound: float, figures: Figures) -> Iterator[str]:
    """`resumed` is the step that the second run went on from, or 0 if it began again."""
    if sorted(second) != list(range(1, len(second) + 1)) or len(second) <= len(first):
        raise Failed(f"The resumed run has the steps {sorted(second)}, after a kill at step {max(first)}.")
    if bad := [step for rows in (first, second) for step, row in rows.items() if row["loss"] is None]:
        raise Failed(f"The loss of step {bad[0]} is not finite.")
    if not 0 < resumed < max(first):
        raise Failed(f"The run was killed at step {max(first)}, and went on from step {resumed}.")
    again, last = range(resumed + 1, max(first) + 1), second[max(second)]
    difference = max(abs(second[step]["loss"] / first[step]["loss"] - 1) for step in again)
    # The first step of each run also loads its program.
    timed = [row for step, row in second.items() if step not in (1, resumed + 1)]
    figures.update(
        steps=last["step"],
        resumed_from=resumed,
        repeated_steps=len(again),
        loss_difference=difference,
        first_loss=second[1]["loss"],
        last_loss=last["loss"],
        eval_loss=last.get("eval_loss"),
        tokens_per_second=statistics.median(row["tokens_per_second"] for row in timed),
        mfu=statistics.median(row["mfu"] for row in timed),
        peak_flops=last["peak_flops"],
        losses=[row["loss"] for row in second.values()],
    )
    if any(first[step]["batch_hash"] != second[step]["batch_hash"] for step in again):
        yield "The resumed run had other batches."
    if difference > bound:
        yield f"The resumed run's losses differ by {difference:.1e} of their size; the bound is {bound:g}."
    if last["skipped_steps"]:
        yield f"{last['skipped_steps']} steps had gradients that were not finite."
    if not (figures["eval_loss"] or math.inf) < 0.9 * figures["first_loss"]:
        yield f"It did not learn: the held-out loss is {figures['eval_loss']}, from {figures['first_loss']}."


def run(job: Job, figures: Figures) -> Iterator[str]:
    figures["preset"] = preset = "one_gpu" if job.full else "tiny"
    workdir = pathlib.Path(job.folder, "run")
    command = job.command("train", preset, KEYS, f"--workdir={workdir}")
    first = run_and_kill(command, workdir)
    answer([*command, f"--config.train.stop_step={max(first) + 2}"])
    resumes = [row["step"] for row in _lines(workdir / "events.jsonl") if row["event"] == "resume"]
    bound = 0.0 if job.platform == "cpu" else RELATIVE_BOUND
    yield from compare(first, _rows(workdir), max(resumes, default=0), bound, figures)
