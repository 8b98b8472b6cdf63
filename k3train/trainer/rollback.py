"""Takes a workdir back to its last good checkpoint."""

import contextlib
import shlex

from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.steps import UNDONE, set_aside, whole_steps
from k3train.config.schema import Config
from k3train.errors import Damaged, Diverged
from k3train.runtime import hosts
from k3train.trainer.recovery import Detours, last_good_step
from k3train.trainer.resume import Progress, write_detours
from k3train.trainer.workdir import CONFIG, Workdir


def _given_back(workdir: Workdir, detours: Detours, target: int) -> Detours:
    """No attempts, and only the skips that the checkpoint has already passed."""
    skipped = detours.skipped_batches if target else []
    if skipped:
        with contextlib.suppress(Damaged):  # Restoring reports it.
            passed = read_metadata(workdir.checkpoints / str(target)).progress["data"]["next_batch"]
            skipped = [number for number in skipped if number < passed]
    return Detours(skipped)


def _hint(workdir: Workdir, target: int, batch: int) -> str:
    follow = ["--workdir", str(workdir.path)] if target else []
    words = ["k3train", "batch", "--config", str(workdir.path / CONFIG), *follow, "--batch", str(batch)]
    return f"`{shlex.join(words)}` shows the first."


def roll_back(workdir: Workdir, config: Config, progress: Progress, batch: int) -> None:
    """After this, a resume skips the bad batches, of which `batch` is the last. Raises if that is no use."""
    step, health, before = progress.step, progress.health, progress.detours
    first_bad = step - health.bad_steps + 1
    saved = hosts.gather(whole_steps(workdir.checkpoints) if hosts.is_leader() else None)[0]
    target, attempts = last_good_step(saved, first_bad), before.attempts_at(first_bad)
    hopeless = attempts >= config.recovery.max_rollbacks
    kept = f"The last good checkpoint is step {target}" if target else "There is no good checkpoint"
    verdict = f"{health.cause} {attempts} rollbacks did not help. {kept}; try a lower optimizer.peak_lr."
    with hosts.sync_errors():
        if hosts.is_leader():
            # In this order, so that after a kill the run meets the same trouble and decides the same again.
            for bad in reversed([number for number in saved if number > target]):
                set_aside(workdir.checkpoints, bad, UNDONE)
            if hopeless:
                # Skipping did not help, so a run with a mended config gets those batches back.
                write_detours(workdir, _given_back(workdir, before, target), target)
                workdir.event(step, "diverged", verdict)
            else:
                after = before.after_rollback(target=target, first_bad=first_bad, step=step, batch=batch)
                write_detours(workdir, after, target)
                new = sorted(set(after.skipped_batches) - set(before.skipped_batches))
                plan = f"Rolling back to step {target}, and skipping batches {new[0]} to {new[-1]}."
                hint = "" if config.samples else f" {_hint(workdir, target, new[0])}"
                workdir.event(step, "rollback", f"{health.cause} {plan}{hint}")
    if hopeless:
        raise Diverged(verdict)
