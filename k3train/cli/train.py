"""Train a model, or go on from the newest checkpoint in the workdir.

With --workdir and no --config, the run goes on as it was saved.
Exit codes: 0 done, 2 bad config or input, 3 diverged, 75 preempted or storage unreachable (run it again).
"""

import argparse
import functools
import logging
import pathlib
from typing import TYPE_CHECKING

from k3train.cli import arguments
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.config.schema import Config

EXAMPLE = "k3train train --config tiny --workdir runs/tiny --config.train.steps=200"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, default="")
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


def _read_config(args: argparse.Namespace) -> "Config":
    """With no `--config`, the saved one, and `args` takes the saved sources too."""
    if args.config:
        return arguments.read_config(args)

    from k3train.config.files import load_config
    from k3train.trainer.inputs import workdir_path
    from k3train.trainer.start import as_saved

    start = as_saved(workdir_path(args.workdir), args.branch_from)
    if not (args.init_from or args.branch_from):
        args.branch_from = start.branch_from
        args.init_from = None if start.branch_from else start.init_from
    return load_config(start.config, args.overrides)


def _check(args: argparse.Namespace) -> None:
    from k3train.config.files import with_implied
    from k3train.trainer.check import check

    config, named = _read_config(args), with_implied(args.overrides)
    check(config, args.init_from, args.devices, args.workdir, args.branch_from, named)
    if args.json:
        arguments.print_json({"valid": True})


def run(args: argparse.Namespace) -> None:
    from k3train.runtime.signals import catching_signals

    arguments.check_processes(args)
    if args.workdir is None and not args.config:
        raise InputError("Give --config to start a run, or --workdir to resume one as it was saved.")
    if args.workdir is None:
        args.workdir = f"runs/{pathlib.Path(args.config).stem}"
    if args.check:
        return _check(args)
    if args.devices:
        raise InputError("--devices goes with --check. To train on several CPU devices, use --cpu-devices.")
    # Before the slow imports, so that an early signal also ends in exit code 75.
    with catching_signals():
        from k3train.config.files import with_implied
        from k3train.trainer.inputs import open_inputs, workdir_path

        config, named = _read_config(args), with_implied(args.overrides)
        opening = functools.cache(
            lambda: open_inputs(config, args.init_from, workdir_path(args.workdir), args.branch_from, named)
        )
        # Bad input is refused before JAX is imported. Several processes must connect first, to fail together.
        if not (args.coordinator or args.distributed):
            opening()

        from k3train.runtime.devices import configure_runtime
        from k3train.runtime.processes import joined
        from k3train.trainer import loop
        from k3train.trainer.devices import start_for

        configure_runtime(args.cpu_devices)
        # Orbax logs a failed write with long tracebacks, and the trainer reports its cause.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        place = args.coordinator, args.num_processes, args.process_id
        start = functools.partial(start_for, config, args.init_from)
        with joined(*place, detect=args.distributed, cluster=config.cluster, start=start):
            summary = loop.run(opening, args.workdir)
    if args.json:
        arguments.print_json(summary)
