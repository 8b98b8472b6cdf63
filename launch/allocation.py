"""What a Slurm job asks for: its tasks, and the GPUs and cores of each."""

import argparse
import dataclasses
import re
from collections.abc import Sequence

from k3train.errors import InputError
from k3train.launch.common import count

CORES_PER_GPU = 8
FOR_CPUS = "The job asks for GPUs. On a cluster that has none, give the trainer --cpu-devices=1."


@dataclasses.dataclass(frozen=True)
class Allocation:
    nodes: int
    tasks_per_node: int
    gpus_per_task: int
    """0 for a job on CPUs."""
    options: list[str]
    """For sbatch."""

    def __str__(self) -> str:
        gpus = self.tasks_per_node * self.gpus_per_task
        return f"nodes: {self.nodes}, tasks on each: {self.tasks_per_node}, GPUs on each: {gpus}"


def _gpus(text: str) -> tuple[str, int]:
    kind, colon, number = text.rpartition(":")
    return kind + colon, count(number)


def add_options(parser: argparse.ArgumentParser) -> None:
    """sbatch's own. Those without help are its other ways to say the same."""
    add, hidden = parser.add_argument, argparse.SUPPRESS
    add("-N", "--nodes", type=count, default=1, metavar="N", help="default: 1")
    add("--gpus-per-node", type=_gpus, metavar="[TYPE:]N", help="default: one for each task")
    add("--ntasks-per-node", type=count, metavar="N", help="they share a node's GPUs (default: one a GPU)")
    add("-c", "--cpus-per-task", type=count, metavar="N", help=f"default: {CORES_PER_GPU} for each GPU")
    add("-n", "--ntasks", type=count, help=hidden)
    add("-G", "--gpus", type=_gpus, help=hidden)
    add("--gpus-per-task", type=_gpus, help=hidden)
    add("--gres", default="", help=hidden)


def _each(flag: str, total: int, parts: int, noun: str) -> int:
    if total % parts:
        raise InputError(f"{flag}: {total} cannot be shared evenly among {parts} {noun}. Change one of them.")
    return total // parts


def _gpus_of_a_node(args: argparse.Namespace, tasks: int) -> tuple[str, int] | None:
    """However they were asked for."""
    asked = [args.gpus_per_node] if args.gpus_per_node else []
    if args.gpus:
        asked.append((args.gpus[0], _each("--gpus", args.gpus[1], args.nodes, "nodes")))
    if args.gpus_per_task:
        asked.append((args.gpus_per_task[0], args.gpus_per_task[1] * tasks))
    if found := re.findall(r"(?:^|,)(?:gres[:/])?gpu(?::[^,]*?)??(?::(\d+))?(?=,|$)", args.gres):
        asked.append(("", sum(int(number or 1) for number in found)))
    if len({number for _, number in asked}) > 1:
        raise InputError("The options ask for different numbers of GPUs. Give --gpus-per-node alone.")
    return asked[0] if asked else None


def allocate(args: argparse.Namespace, extra: Sequence[str], *, on_cpu: bool, one_task: bool) -> Allocation:
    """With no word on tasks, a node has one for each GPU, or with `one_task`, one for all its GPUs."""
    others = {word.partition("=")[0] for word in extra}
    for flag in sorted(others & {"--gpu-bind", "--gpus-per-socket", "--ntasks-per-gpu", "--tres-per-task"}):
        raise InputError(f"{flag}: the launcher shares out the GPUs. Ask for them with --gpus-per-node.")
    tasks = args.ntasks_per_node or (args.ntasks and _each("--ntasks", args.ntasks, args.nodes, "nodes"))
    if args.ntasks and args.ntasks != tasks * args.nodes:
        raise InputError(f"--ntasks: {args.ntasks} is not --nodes times --ntasks-per-node. Leave it out.")
    if args.gpus_per_task or one_task:
        tasks = tasks or 1
    asked = _gpus_of_a_node(args, tasks)
    if on_cpu and asked:
        raise InputError("--cpu-devices trains on CPUs, and would leave the GPUs idle. Leave one out.")
    if "--exclusive" in others and not (on_cpu or asked) and (tasks or 1) == 1:
        raise InputError("--exclusive takes whole nodes. Say how many GPUs each has, with --gpus-per-node.")
    kind, gpus = asked or ("", 0 if on_cpu else tasks or 1)
    tasks = tasks or gpus or 1
    share = _each("--gpus-per-node", gpus, tasks, "tasks")

    options = [f"--nodes={args.nodes}", f"--ntasks-per-node={tasks}"]
    if args.gres:
        options.append(f"--gres={args.gres}")
    if gpus and not re.search(r"\bgpu\b", args.gres):
        # By node: Slurm hides a task's GPU from the others if it is bound, and NCCL then cannot use NVLink.
        options.append(f"--gpus-per-node={kind}{gpus}")
    if cores := args.cpus_per_task or ("--cpus-per-gpu" not in others and CORES_PER_GPU * share):
        options.append(f"--cpus-per-task={cores}")
    return Allocation(args.nodes, tasks, share, [*options, *extra])
