"""Start `k3train train` in many processes, and start it again after a crash.

  local    processes on this machine
  slurm    a Slurm job
  tpu-vm   every worker of a Cloud TPU VM slice
  jobset   a Kubernetes JobSet

`k3train launch slurm --help` lists that launcher's options.
"""

import argparse
import importlib

EXAMPLE = (
    "k3train launch slurm --nodes 4 --gpus-per-node 8 --time=24:00:00 \\\n"
    "      -- --config run.py --workdir /shared/runs/a"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "k3train launch {local,slurm,tpu-vm,jobset} [OPTIONS] -- TRAIN_ARGUMENTS"
    parser.add_argument("launcher", choices=("local", "slurm", "tpu-vm", "jobset"))


def run(args: argparse.Namespace) -> int:
    launcher = importlib.import_module(f"k3train.launch.{args.launcher.replace('-', '_')}")
    return launcher.main(args.words, f"k3train launch {args.launcher}")
