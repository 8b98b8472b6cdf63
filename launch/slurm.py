"""Submit a Slurm job that saves before its time limit, and requeues itself after that or a crash.

It asks for GPUs and cores. To train on CPUs, put --cpu-devices N among the arguments of k3train train.
Options that are not listed here go to sbatch.

example:
  k3train launch slurm --nodes 4 --gpus-per-node 8 --time=24:00:00 \\
      -- --config run.py --workdir /shared/runs/a
"""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence

from k3train.errors import InputError
from k3train.launch import common, supervise
from k3train.launch.allocation import FOR_CPUS, Allocation, add_options, allocate
from k3train.launch.restarts import say

SAVE_SECONDS = 300

_SHARE = """
first=$((${{SLURM_LOCALID:-0}} * {share}))
export JAX_LOCAL_DEVICE_IDS="$(seq -s, "$first" $((first + {share} - 1)))\""""

# Killing on a bad exit would turn the 75 of a task that is slower to leave into a 137.
_ATTEMPT = """\
export JAX_PLATFORMS={platforms}

# srun reports the highest code, so 2 and 3 are raised above those of the tasks that then crash.
task='trap : TERM INT{share}
"$@"
code=$?
case $code in 2 | 3) code=$((code + 200)) ;; esac
exit $code'

requeue() {{
    {supervise} --name="slurm-$job" --code="$1" && scontrol requeue "$job"
}}
# SIGTERM comes here when the job is cancelled or requeued, or reaches its time limit without having saved.
trap '[ "$(squeue --noheader --jobs="$job" --format=%r)" = TimeLimit ] && requeue 1; exit 1' TERM

# Some versions of srun do not inherit sbatch's --cpus-per-task.
srun --label --kill-on-bad-exit=0 --wait=120 ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}} \\
    sh -c "$task" k3train "$@" &
wait $!
code=$?
case $code in
0) ;;
202 | 203) code=$((code - 200)) ;;
*) requeue "$code" ;;
esac
"""


def attempt(allocation: Allocation, python: str, max_restarts: int) -> str:
    """Shell that runs "$@" in each task, on `$workdir`, requeues `$job` if need be, and sets `$code`."""
    share = allocation.gpus_per_task
    words = shlex.join(supervise.command(python, "requeue", max_restarts))
    return _ATTEMPT.format(
        platforms="cuda,cpu" if share else "cpu",
        share=_SHARE.format(share=share) if share else "",
        supervise=f'{words} --workdir="$workdir"',
    )


def _time_limit(options: Sequence[str]) -> int:
    """In seconds, from any of sbatch's spellings. 0 if there is none."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-t", "--time", default="")
    text = parser.parse_known_args(options)[0].time
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        return 0
    units = (86400, 3600, 60, 1) if "-" in text else (3600, 60, 1) if text.count(":") == 2 else (60, 1)
    return sum(int(part) * unit for part, unit in zip(re.split("[-:]", text), units, strict=False))


def sbatch(name: str, job: Allocation, save_seconds: int | None = None) -> list[str]:
    if save_seconds and 0 < _time_limit(job.options) <= save_seconds:
        raise InputError(f"--save-seconds: {save_seconds} leaves nothing of --time to train in.")
    # A short job would otherwise be told to stop as soon as it starts, each time.
    save_seconds = save_seconds or min(SAVE_SECONDS, _time_limit(job.options) // 2 or SAVE_SECONDS)
    # Without `B:` the signal goes to the tasks alone. srun would answer it by killing them.
    # With --requeue, Slurm itself requeues a job that loses a node.
    return [
        "sbatch",
        f"--job-name={name}",
        f"--signal=TERM@{save_seconds}",
        "--requeue",
        "--open-mode=append",
        *job.options,
    ]


def main(words: Sequence[str], prog: str | None = None) -> int:
    parser = common.make_parser(prog, __doc__, python=sys.executable)
    add_options(parser)
    parser.add_argument(
        "--save-seconds",
        type=common.count,
        metavar="S",
        help="send SIGTERM this long before the time limit: enough for a step and a save "
        f"(default: {SAVE_SECONDS}, or half of --time if that is less)",
    )
    args = common.parse(parser, words, pass_on=True)
    job = allocate(args, args.extra, on_cpu=bool(args.cpu_devices), one_task=False)
    common.check(args, job.nodes * job.tasks_per_node * (args.cpu_devices or job.gpus_per_task))

    script = (
        "#!/bin/sh\njob=$SLURM_JOB_ID\n"
        f"workdir={shlex.quote(args.workdir)}\n"
        f"set -- {shlex.join(common.train_command(args, '--distributed'))}\n"
        f'{attempt(job, args.python, args.max_restarts)}exit "$code"\n'
    )
    say(f"Asking for {job}.")
    code = common.submit(args, sbatch("k3train", job, args.save_seconds), script)
    if code and job.gpus_per_task:
        say(f"If no node has that, change --gpus-per-node or --cpus-per-task. {FOR_CPUS}")
    return code


if __name__ == "__main__":
    common.run_script(main)
