"""Takes a workdir back to its last good checkpoint."""

import contextlib
import shlex

from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.steps import UNDONE, set_aside, whole_steps
from k3train.config.schema import Config
from k3train.errors import Damaged, Diverged
from k3train.runtime import hosts
from k3train.trainer.recovery import Rollbacks, last_good_step
from k3train.trainer.resume import Progress, write_rollbacks
from k3train.trainer.workdir import CONFIG, Workdir


def _given_back(workdir: Workdir, rollbacks: Rollbacks, target: int) -> Rollbacks:
    """No attempts, and only the skips that the checkpoint has already passed."""
    skipped = rollbacks.skipped_batches if target else []
    if skipped:
        with contextlib.suppress(Damaged):  # Restoring reports it.
            passed = read_metadata(workdir.checkpoints / str(target)).progress["data"]["next_batch"]
            skipped = [number for number in skipped if number < passed]
    return Rollbacks(skipped)


def _hint(workdir: Workdir, target: int, batch: int) -> str:
    follow = ["--workdir", str(workdir.path)] if target else []
    words = ["k3train", "batch", "--config", str(workdir.path / CONFIG), *follow, "--batch", str(batch)]
    return f"`{shlex.join(words)}` shows the first."


@hosts.leader_only
def _decide(workdir: Workdir, config: Config, progress: Progress, batch: int, hint: bool) -> str | None:
    """Returns the verdict, if it gives up."""
    step, health, before = progress.step, progress.health, progress.rollbacks
    first_bad, saved = step - health.bad_steps + 1, whole_steps(workdir.checkpoints)
    target, attempts = last_good_step(saved, first_bad), before.attempts_at(first_bad)
    # In this order, so that after a kill the run meets the same trouble and decides the same again.
    for bad in reversed([number for number in saved if number > target]):
        set_aside(workdir.checkpoints, bad, UNDONE)
    if attempts >= config.recovery.max_rollbacks:
        # Skipping did not help, so a run with a mended config gets those batches back.
        write_rollbacks(workdir, _given_back(workdir, before, target), target)
        kept = f"The last good checkpoint is step {target}" if target else "There is no good checkpoint"
        verdict = f"{health.cause} {attempts} rollbacks did not help. {kept}; try a lower optimizer.peak_lr."
        workdir.event(step, "diverged", verdict)
        return verdict
    after = before.after_rollback(target=target, first_bad=first_bad, step=step, batch=batch)
    write_rollbacks(workdir, after, target)
    new = sorted(set(after.skipped_batches) - set(before.skipped_batches))
    plan = f"{health.cause} Rolling back to step {target}, and skipping batches {new[0]} to {new[-1]}."
    workdir.event(step, "rollback", f"{plan} {_hint(workdir, target, new[0])}" if hint else plan)
    return None


def roll_back(workdir: Workdir, config: Config, progress: Progress, batch: int, hint: bool = True) -> None:
    """After this, a resume skips the bad batches, of which `batch` is the last. Raises if that is no use."""
    if verdict := _decide(workdir, config, progress, batch, hint):
        raise Diverged(verdict)
