"""Show that this code still learns on this hardware: train small models, and judge them by recorded bands.

The tests are quick, recall, palindrome, stack, text, balance, bfloat16 and qat. An override such as
--config.compute.kda=triton, --config.mesh.expert=2 or --config.train.seed=7 applies to every run.
Exit codes: 0 all passed, 1 one failed, 2 bad config or input, 75 preempted (run it again).
"""

import argparse
import math

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

EXAMPLE = "k3train converge --tests recall,stack --config.compute.kda=triton"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(config="recall")
    parser.add_argument(
        "--workdir", default="runs/converge", metavar="W", help="for the runs and the plot (%(default)s)"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tests", metavar="NAME,...", help="default: all")
    add("--quick", dest="tests", action="store_const", const="quick", help="one short run: --tests quick")
    arguments.add_devices(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from k3train.runtime.signals import catching_signals

    with catching_signals():
        from k3train import storage
        from k3train.checks.convergence.bands import Verdict, read_band
        from k3train.checks.convergence.suite import TESTS, checks_of

        if not args.workdir:
            raise InputError("--workdir is empty. Name a folder.")
        checks = checks_of(TESTS if args.tests is None else [name.strip() for name in args.tests.split(",")])
        workdir, bands = storage.as_path(args.workdir), {check: read_band(check) for check in checks}

        from k3train.checks.convergence.plots import draw_bands
        from k3train.checks.convergence.running import measure
        from k3train.runtime.devices import configure_runtime

        configure_runtime(args.cpu_devices)
        curves = measure(checks, workdir, args.overrides)
    verdicts = [Verdict(check, curves[check], bands[check]) for check in checks]
    storage.write_atomically(plot := workdir / "convergence.png", draw_bands(verdicts))
    log.info(f"The curves and their bands are in {plot}.")

    failed = list(dict.fromkeys(verdict.check.test for verdict in verdicts if not verdict.passed))
    if args.json:
        rows = [
            {"test": v.check.test, "field": v.check.field, "passed": v.passed, "band": v.limits}
            | {"value": v.value if math.isfinite(v.value) else None}
            for v in verdicts
        ]
        arguments.print_json({"passed": not failed, "checks": rows, "plot": str(plot)})
    else:
        table = []
        for v in verdicts:
            band = "{:.3f} to {:.3f}".format(*v.limits)
            table.append((v.check.test, v.check.label, f"{v.value:.3f}", band, v.outcome))
        arguments.print_table(("Test", "Figure", "Value", "Band", "Result"), table)
        print(f"Failed: {', '.join(failed)}." if failed else "All passed.")
    return int(bool(failed))
