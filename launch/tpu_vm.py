"""Start training in the background on every worker of a Cloud TPU VM slice, and again after a crash.

Options that are not listed here go to `gcloud compute tpus tpu-vm ssh`.

example:
  k3train launch tpu-vm --tpu my-slice --devices 64 --zone=us-east5-a \\
      -- --config run.py --workdir gs://bucket/runs/a
"""

import shlex
from collections.abc import Sequence

from k3train.launch import common, supervise

# gcloud runs the command again when a connection drops, so the trainer is detached and holds a lock.
SCRIPT = """\
exec 9>>k3train.lock
flock -n 9 || {{ echo "k3train is already running on $(hostname)." >&2; exit 1; }}
{check} || exit
JAX_PLATFORMS=tpu,cpu nohup {command} >>k3train.log 2>&1 </dev/null &
echo $! >k3train.pid
echo "Started on $(hostname). The log is $PWD/k3train.log."
"""


def main(words: Sequence[str], prog: str | None = None) -> int:
    parser = common.make_parser(prog, __doc__, python="python3")
    parser.add_argument("--tpu", required=True, metavar="NAME", help="a slice that exists")
    args = common.parse(parser, words, pass_on=True)
    common.refuse_cpu_devices(args)
    common.check(args, None)

    supervisor = [*supervise.command(args.python, "worker", args.max_restarts), f"--workdir={args.workdir}"]
    script = SCRIPT.format(
        check=shlex.join(common.train_command(args, *common.check_flags(args, None))),
        command=shlex.join([*supervisor, "--", *common.train_command(args, "--distributed")]),
    )
    ssh = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", args.tpu, "--worker=all", *args.extra]
    return common.submit(args, [*ssh, f"--command={script}"])


if __name__ == "__main__":
    common.run_script(main)
