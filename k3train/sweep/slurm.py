"""Submits the runs that can start as one Slurm array."""

import argparse
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from k3train import storage
from k3train.console import log
from k3train.errors import Diverged, InputError
from k3train.launch.allocation import FOR_CPUS, Allocation, add_options, allocate
from k3train.launch.restarts import MAX_RESTARTS
from k3train.launch.slurm import attempt, sbatch
from k3train.sweep.local import TRAIN
from k3train.sweep.workdir import Sweep

# Slurm's default MaxArraySize is 1,001.
_MOST_TASKS = 1000
# One task has the whole array's id as its SLURM_JOB_ID, so requeueing that would restart them all.
_SCRIPT = """\
#!/bin/sh
job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
case "$SLURM_ARRAY_TASK_ID" in
{cases}
esac
set -- {command} "$@"
{attempt}[ "$code" -eq {diverged} ] || exit "$code"
"""


def require_slurm() -> None:
    for program in ("sbatch", "squeue"):
        if shutil.which(program) is None:
            raise InputError(f"--slurm: {program} is not on PATH. Leave the flag out to run on this machine.")


def read_options(text: str, on_cpu: bool) -> Allocation:
    """What each run asks for: by default one task, with one GPU."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_options(parser)
    try:
        return allocate(*parser.parse_known_args(shlex.split(text)), on_cpu=on_cpu, one_task=True)
    except InputError as error:
        raise InputError(f"--slurm: {error}") from error
    except (ValueError, argparse.ArgumentError) as error:
        raise InputError(f"--slurm: {error}. Write sbatch's options as for a shell.") from error


def _is_queued(job: str) -> bool:
    asked = subprocess.run(["squeue", "--noheader", f"--jobs={job}"], capture_output=True, text=True)
    if asked.returncode and "Invalid job id" not in asked.stderr:
        raise InputError(f"--slurm: squeue cannot tell whether job {job} has ended: {asked.stderr.strip()}")
    return bool(asked.stdout.strip())


def submit(sweep: Sweep, each: Allocation, at_once: int | None, flags: Sequence[str]) -> None:
    """Does nothing while the last array is still queued or running."""
    points, record = sweep.waiting()[:_MOST_TASKS], sweep.path / "slurm-job"
    if not points:
        return
    if storage.exists(record) and _is_queued(job := record.read_text()):
        log.info(f"Job {job} has not ended, so nothing is submitted.")
        return
    cases = (
        f"{i}) workdir={shlex.quote(str(sweep.runs / p.name))}; set -- {shlex.join(sweep.prepare(p))} ;;"
        for i, p in enumerate(points)
    )
    script = _SCRIPT.format(
        cases="\n".join(cases),
        command=shlex.join([*TRAIN, *flags, *["--distributed"] * (each.nodes * each.tasks_per_node > 1)]),
        attempt=attempt(each, sys.executable, MAX_RESTARTS),
        diverged=Diverged.exit_code,
    )
    storage.write_atomically(sweep.path / "array.sh", script)
    array = f"--array=0-{len(points) - 1}" + (f"%{at_once}" if at_once else "")
    command = [*sbatch("k3train-sweep", each), "--parsable", array]
    done = subprocess.run(command, input=script, text=True, stdout=subprocess.PIPE)
    if done.returncode:
        hint = f" {FOR_CPUS}" if each.gpus_per_task else ""
        raise InputError(f"--slurm: sbatch refused the job, for the reason above. Mend its options.{hint}")
    storage.write_atomically(record, job := done.stdout.strip().partition(";")[0])
    log.info(f"Submitted {len(points)} runs as job {job}. When it has ended, run the same command again.")
