"""What every launcher shares: its command line, the check of the config, and the command that it starts."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import NoReturn

from k3train.errors import InputError, K3Error
from k3train.launch.restarts import MAX_RESTARTS, say

_SET_BY_LAUNCHERS = ("--distributed", "--coordinator", "--num-processes", "--process-id", "--check")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _count_or_zero(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def make_parser(prog: str | None, description: str | None, python: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s [OPTIONS] -- --workdir W [--config C] [other arguments of k3train train]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--print", action="store_true", help="check the config, print what would run, and start nothing")
    add("--no-check", action="store_true", help="skip the check here, for files that only the cluster has")
    add(
        "--devices", type=count, metavar="N", help="devices over all hosts, which the mesh is checked against"
    )
    add("--python", default=python, metavar="PATH", help="the Python that trains (default: %(default)s)")
    add(
        "--max-restarts",
        type=_count_or_zero,
        default=MAX_RESTARTS,
        metavar="N",
        help="restarts in a row, after crashes, with no new checkpoint (default: %(default)s)",
    )
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str], pass_on: bool = False) -> argparse.Namespace:
    """Adds `train`, the words after `--`, and with `pass_on`, `extra`: the unknown ones before it."""
    split = words.index("--") if "--" in words else len(words)
    args, extra = parser.parse_known_args(words[:split])
    args.extra, args.train = extra, list(words[split + 1 :])
    if not args.train:
        parser.error("end with -- and the arguments of k3train train, such as: -- --config C --workdir W")
    if extra and not pass_on:
        parser.error(f"unknown option {extra[0]}; the arguments of k3train train go after --")
    for word in args.train:
        if word.partition("=")[0] in _SET_BY_LAUNCHERS:
            parser.error(f"leave out {word}: the launcher sets it")

    known = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
    known.add_argument("--workdir", required=True)
    known.add_argument("--config")
    known.add_argument("--cpu-devices", type=count)
    known.parse_known_args(args.train, args)
    return args


def refuse_cpu_devices(args: argparse.Namespace) -> None:
    if args.cpu_devices:
        raise InputError("--cpu-devices trains on CPUs, and would leave the accelerators idle. Leave it out.")


def device_ids(first: int, number: int) -> str:
    """A value for JAX_LOCAL_DEVICE_IDS."""
    return ",".join(map(str, range(first, first + number)))


def listed_gpus() -> list[str]:
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name not in ("", "-1")]


def train_command(args: argparse.Namespace, *flags: str) -> list[str]:
    return [args.python, "-m", "k3train", "train", *flags, *args.train]


def check_flags(args: argparse.Namespace, devices: int | None) -> list[str]:
    devices = args.devices or devices
    return ["--check", "--devices", str(devices)] if devices else ["--check"]


def on_bucket(workdir: str) -> bool:
    return workdir.startswith(("gs://", "s3://"))


def check(args: argparse.Namespace, devices: int | None) -> None:
    """Exits as the trainer would if the config is bad, before anything waits in a queue."""
    if args.no_check:
        return
    command = [sys.executable, *train_command(args, *check_flags(args, devices))[1:]]
    with tempfile.TemporaryDirectory() as empty:
        if args.config and on_bucket(args.workdir):
            # Often the cluster alone has the credentials for it.
            command.append(f"--workdir={empty}")
        if code := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
            sys.exit(code)


def submit(args: argparse.Namespace, command: Sequence[str], document: str = "") -> int:
    """Runs `command` on `document` as its input, or with `--print` prints a shell script that does."""
    if args.print:
        end = "EOF"
        while end in document.split("\n"):
            end += "_"
        print(shlex.join(command) + (f" <<'{end}'\n{document}{end}" if document else ""))
        return 0
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]} is not on PATH. Install it, or use --print.")
    return subprocess.run(command, input=document or None, text=True, errors="surrogateescape").returncode


def run_script(main: Callable[[Sequence[str]], int]) -> NoReturn:
    """For `python launch/NAME.py`."""
    try:
        sys.exit(main(sys.argv[1:]))
    except K3Error as error:
        say(str(error))
        sys.exit(error.exit_code)
