"""Submits the runs that can start as one Slurm array."""

import logging
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from k3train import storage
from k3train.errors import Diverged, InputError, Preempted
from k3train.sweep.folder import Sweep
from k3train.sweep.local import TRAIN

# Slurm's default MaxArraySize is 1,001.
_MOST_TASKS = 1000
_OPTIONS = ("--parsable", "--job-name=k3train-sweep", "--signal=TERM@300", "--requeue", "--open-mode=append")
# One task has the whole array's id as its SLURM_JOB_ID, so requeueing that would restart them all.
_SCRIPT = """\
#!/bin/sh
case "$SLURM_ARRAY_TASK_ID" in
{cases}
esac
if [ "${{SLURM_NTASKS:-1}}" -gt 1 ]; then set -- "$@" --distributed; fi
srun --kill-on-bad-exit=0 --wait=120 ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}} \\
    {command} "$@"
code=$?
case "$code" in
{preempted}) scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID" ;;
{diverged}) code=0 ;;
esac
exit "$code"
"""

log = logging.getLogger(__name__)


def require_slurm() -> None:
    for program in ("sbatch", "squeue"):
        if shutil.which(program) is None:
            raise InputError(f"--slurm: {program} is not on PATH. Leave the flag out to run on this machine.")


def _is_queued(job: str) -> bool:
    asked = subprocess.run(["squeue", "--noheader", f"--jobs={job}"], capture_output=True, text=True)
    if asked.returncode and "Invalid job id" not in asked.stderr:
        raise InputError(f"--slurm: squeue cannot tell whether job {job} has ended: {asked.stderr.strip()}")
    return bool(asked.stdout.strip())


def submit(sweep: Sweep, options: Sequence[str], at_once: int | None, flags: Sequence[str]) -> None:
    """Does nothing while the last array is still queued or running."""
    points, record = sweep.waiting()[:_MOST_TASKS], sweep.path / "slurm-job"
    if not points:
        return
    if record.exists() and _is_queued(job := record.read_text()):
        log.info(f"Job {job} has not ended, so nothing is submitted.")
        return
    script = _SCRIPT.format(
        cases="\n".join(f"{i}) set -- {shlex.join(sweep.prepare(p))} ;;" for i, p in enumerate(points)),
        command=shlex.join([*TRAIN, *flags]),
        preempted=Preempted.exit_code,
        diverged=Diverged.exit_code,
    )
    storage.write_atomically(sweep.path / "array.sh", script)
    array = f"--array=0-{len(points) - 1}" + (f"%{at_once}" if at_once else "")
    done = subprocess.run(
        ["sbatch", *_OPTIONS, *options, array], input=script, text=True, stdout=subprocess.PIPE
    )
    if done.returncode:
        raise InputError("--slurm: sbatch refused the job, for the reason above. Mend its options.")
    storage.write_atomically(record, job := done.stdout.strip().partition(";")[0])
    log.info(f"Submitted {len(points)} runs as job {job}. When it has ended, run the same command again.")
