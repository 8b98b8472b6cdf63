"""Show that a config's mesh matches one device, and that a resumed run matches an unbroken one.

It trains five steps in float32 on packed rows, and exits 1 if a figure is past its bound. A sub-layer of
your own must also be causal, keep documents apart, and decode as in its full pass.
"""

import argparse

from k3train.cli import arguments

EXAMPLE = "k3train verify --config smoke --cpu-devices 4 --config.mesh.expert=2 --config.mesh.context=2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_stage(parser)
    arguments.add_devices(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    config = arguments.read_stage(args)

    from k3train.checks.verify import verify
    from k3train.runtime.devices import configure_runtime
    from k3train.trainer.journal import strict

    configure_runtime(args.cpu_devices)
    checks, flips = verify(config)
    passed = all(check.passed for check in checks)
    if args.json:
        rows = [check._asdict() | {"passed": check.passed} for check in checks]
        arguments.print_json(strict({"passed": passed, "checks": rows, "routing_flips": flips}))
    else:
        words = {True: "pass", False: "FAIL"}
        cells = [(c.name, f"{c.error:.2g}", f"{c.bound:g}", words[c.passed], c.worst) for c in checks]
        arguments.print_table(("Check", "Error", "Bound", "Result", "Worst tensor"), cells)
        print(f"Routing flips by step, at least: {', '.join(map(str, flips))}")
        if any(flips) and not passed:
            print("A near-tie that rounding flips moves an expert's gradient: try another train.seed.")
        print("Verified." if passed else "NOT verified.")
    return 0 if passed else 1
