"""Run a resumable grid of runs, tune each arm, compare the arms, and fit a scaling law.

Flags add to the grid of --file, or else to the one stored in the workdir. With no grid at all, three
learning rates around the config's are tried.
Exit codes: 0 done or submitted, 2 bad config or input, 75 preempted (run it again), 1 a run failed.
"""

import argparse
import functools
import re
from typing import Any

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

EXAMPLE = (
    "k3train sweep --config smoke --workdir runs/sweep --arm muon --arm adamw:optimizer.name=adamw \\\n"
    "      --tune optimizer.peak_lr=3e-3,1e-2,3e-2 --seeds 0,1,2 --repeat best --jobs 2"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument("--workdir", required=True, metavar="W", help="for the runs, the grid and the plots")
    arguments.add_trust(parser)
    arguments.add_json(parser)

    add = parser.add_argument_group("the grid").add_argument
    add("--file", metavar="YAML", help="a grid file; each field is named as its flag is")
    add_many = functools.partial(add, action="append", metavar="KEY=V,...")
    add_many("--arm", metavar="NAME[:KEY=V,...]", help="named overrides; the first is the baseline")
    add_many("--grid", help="compare these values, as arms")
    add_many("--tune", help="find each arm's best of these values")
    add("--seeds", metavar="S,...", help="default: train.seed")
    add("--repeat", choices=("all", "best"), help="best: tune on the first seed, and repeat only the winner")
    add("--widen", type=int, metavar="N", help="add up to N values where an arm's best is on the edge")
    add("--metric", metavar="NAME", help="a field of metrics.jsonl (default: eval_loss)")
    add("--init-from", metavar="SRC", help="start every run from these weights, as train does")
    add("--fit", action=argparse.BooleanOptionalAction, help="fit a scaling law to the arms")
    add("--hold-out", metavar="ARM,...", help="predict these arms, and leave them out of the fit")
    add("--budgets", metavar="FLOPS,...", help="give the compute-optimal size and tokens for these")

    add = (group := parser.add_argument_group("the runs")).add_argument
    add("--jobs", type=arguments.positive, metavar="N", help="runs at a time, each on cores of its own")
    arguments.add_devices(parser)
    add = group.add_mutually_exclusive_group().add_argument
    add("--slurm", nargs="?", const="", metavar="OPTIONS", help="submit an array: --slurm='--time=60 -p gpu'")
    add("--no-run", action="store_true", help="check every point, show the results so far, and start nothing")


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets."""
    parts, depth = [""], 0
    for char in text:
        depth += (char in "([{") - (char in ")]}")
        parts[-1:] = [parts[-1], ""] if char == "," and not depth else [parts[-1] + char]
    return [part.strip() for part in parts if part.strip()]


def _pairs(flag: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        if not (match := re.fullmatch(r"([\w.]+)=(.*)", text, re.DOTALL)):
            raise InputError(f"{flag}: {text!r} is not KEY=VALUE, such as optimizer.peak_lr=3e-3")
        if match[1] in pairs:
            raise InputError(f"{flag}: {match[1]} is given twice. Give it once.")
        pairs[match[1]] = match[2]
    return pairs


def grid_fields(args: argparse.Namespace) -> dict[str, Any]:
    """The flags, as a grid file would hold them."""
    from k3train.config.files import override_value as read

    fields = {name: getattr(args, name) for name in ("repeat", "widen", "metric", "init_from", "fit")}
    for name in ("seeds", "budgets", "hold_out"):
        if (text := getattr(args, name)) is not None:
            fields[name] = [word if name == "hold_out" else read("", word) for word in _split(text)]
    for name in ("grid", "tune"):
        pairs = _pairs(f"--{name}", getattr(args, name) or [])
        fields[name] = {key: [read(key, word) for word in _split(text)] for key, text in pairs.items()}
    fields["arms"] = {}
    for name, _, text in (arm.partition(":") for arm in args.arm or ()):
        if name in fields["arms"]:
            raise InputError(f"--arm: {name} is given twice. Give all its keys at once.")
        fields["arms"][name] = {key: read(key, x) for key, x in _pairs("--arm", _split(text)).items()}
    return {name: value for name, value in fields.items() if value is not None}


def run(args: argparse.Namespace) -> None:
    from k3train.runtime.signals import catching_signals

    with catching_signals():
        from k3train.sweep.workdir import Sweep

        base = arguments.read_config(args)
        sweep = Sweep(args.workdir, base, args.file, grid_fields(args), args.overrides, args.trust_code)

        from k3train.sweep import command
        from k3train.sweep.tables import tables

        unfinished = None
        try:
            if args.no_run:
                command.check_data(sweep)
            else:
                unfinished = command.run_pending(sweep, args.jobs, args.slurm, args.cpu_devices)
            results = command.write_results(sweep)
        except OSError as error:
            raise InputError(f"--workdir: {error}. Mend that, or use another.") from error
    if args.json:
        arguments.print_json(results)
    for header, rows in () if args.json else tables(results):
        arguments.print_table(header, rows)
    for warning in results["warnings"]:
        log.warning(warning)
    if unfinished:
        raise unfinished
