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
    from k3train.trainer.request import Request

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
    arguments.add_trust(parser)
    arguments.add_devices(parser)
    arguments.add_json(parser)
    arguments.add_processes(parser)


def _request(args: argparse.Namespace) -> "Request":
    """With no `--config`, the saved one, and the saved sources too."""
    from k3train.config.files import load_config, with_implied
    from k3train.config.trust import require_trusted_run, trusting
    from k3train.trainer.inputs import workdir_path
    from k3train.trainer.request import Request
    from k3train.trainer.start import as_saved

    sources, named = (args.init_from, args.branch_from), with_implied(args.overrides)
    if args.config:
        config = arguments.read_config(args)
    else:
        start = as_saved(workdir_path(args.workdir), args.branch_from)
        config = load_config(start.config, args.overrides)
        with trusting(args.trust_code, named):
            require_trusted_run(config, "The saved run")
        if not any(sources):
            sources = None if start.branch_from else start.init_from, start.branch_from
    return Request(config, args.workdir, *sources, named=named)


def run(args: argparse.Namespace) -> None:
    from k3train.config.trust import trusting
    from k3train.runtime.signals import catching_signals

    arguments.check_processes(args)
    if args.workdir is None and not args.config:
        raise InputError("Give --config to start a run, or --workdir to resume one as it was saved.")
    if args.workdir is None:
        args.workdir = f"runs/{pathlib.Path(args.config).stem}"
    if args.check:
        with trusting(args.trust_code, (request := _request(args)).config.user_code):
            request.check(args.devices)
        return arguments.print_json({"valid": True}) if args.json else None
    if args.devices:
        raise InputError("--devices goes with --check. To train on several CPU devices, use --cpu-devices.")
    # Before the slow imports, so that an early signal also ends in exit code 75.
    with catching_signals(), trusting(args.trust_code, (request := _request(args)).config.user_code):
        # Bad input is refused before JAX is imported. But several processes must connect first, to fail
        # together; and a user's file may start JAX, which must wait for its settings.
        if (alone := not (args.coordinator or args.distributed)) and not request.config.user_code:
            request.open()

        from k3train.runtime.devices import configure_runtime
        from k3train.runtime.processes import joined
        from k3train.trainer.devices import start_for
        from k3train.trainer.run import run_request

        configure_runtime(args.cpu_devices, request.config if alone else None)
        # Orbax logs a failed write with long tracebacks, and the trainer reports its cause.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        place = args.coordinator, args.num_processes, args.process_id
        start = functools.partial(start_for, request.config, request.init_from)
        with joined(*place, detect=args.distributed, cluster=request.config.cluster, start=start):
            summary = run_request(request)
    if args.json:
        arguments.print_json(summary)
