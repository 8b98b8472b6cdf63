"""Train a model, or go on from the newest checkpoint in the workdir.

Exit codes: 0 done, 2 bad config or input, 3 diverged, 75 preempted and saved (run it again).
"""

import argparse
import logging
import pathlib

from k3train.cli import arguments
from k3train.errors import InputError

EXAMPLE = "k3train train --config tiny --workdir runs/tiny --config.train.steps=200"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    add = parser.add_argument
    add("--workdir", metavar="W", help="for checkpoints and metrics (default: runs/ and the config's name)")
    add(
        "--init-from",
        metavar="SRC",
        help="start from the weights and model section of a workdir, a step or a Hugging Face directory",
    )
    add(
        "--branch-from",
        metavar="SRC",
        help="go on from another workdir or one of its steps, with its optimiser and data position; "
        "--config.cooldown.steps=N then cools it down",
    )
    add("--check", action="store_true", help="check the config and the data, touch nothing, and exit")
    add("--devices", type=arguments.positive, metavar="N", help="with --check: fit the mesh to N devices")
    arguments.add_devices(parser)
    arguments.add_json(parser)
    arguments.add_processes(parser)


def _check(args: argparse.Namespace) -> None:
    from k3train.trainer.inputs import check

    check(arguments.read_config(args), args.init_from, args.devices, args.workdir, args.branch_from)
    if args.json:
        arguments.print_json({"valid": True})


def run(args: argparse.Namespace) -> None:
    from k3train.trainer.preemption import catching_signals

    arguments.check_processes(args)
    if args.check:
        return _check(args)
    if args.devices:
        raise InputError("--devices goes with --check. To train on several CPU devices, use --cpu-devices.")
    workdir = f"runs/{pathlib.Path(args.config).stem}" if args.workdir is None else args.workdir
    # Before the slow imports, so that an early signal also ends in exit code 75.
    with catching_signals():
        config = arguments.read_config(args)

        from k3train.trainer.cluster import joined
        from k3train.trainer.loop import train
        from k3train.trainer.runtime import configure_runtime

        configure_runtime(args.cpu_devices)
        # Orbax logs a failed write with long tracebacks, and the trainer reports its cause.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        with joined(args.coordinator, args.num_processes, args.process_id, detect=args.distributed):
            summary = train(config, workdir, init_from=args.init_from, branch_from=args.branch_from)
    if args.json:
        arguments.print_json(summary)
