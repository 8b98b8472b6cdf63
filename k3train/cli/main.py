"""Finds the command, runs it, and turns failures into exit codes."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from k3train import __version__
from k3train.console import log, show_logs
from k3train.errors import K3Error

# Each is a module of this package with a docstring, `EXAMPLE`, `add_arguments(parser)` and `run(args)`.
# They import what is heavy inside `run`, so that `--help` answers at once.
COMMANDS = (
    "train",
    "launch",
    "prepare",
    "rephrase",
    "synthesize",
    "batch",
    "export",
    "report",
    "sweep",
    "generate",
    "serve",
    "fleet",
    "rollout",
    "plan",
    "verify",
    "converge",
    "bench",
    "eval",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="k3train",
        description="Train the Kimi K3 architecture in JAX.",
        epilog="example:\n  k3train train --config tiny --workdir runs/tiny",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"k3train {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"k3train.cli.{name}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE` out of the arguments."""
    rest: list[str] = []
    overrides: dict[str, str] = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--config."):
            rest.append(word)
            continue
        name, equals, value = word.removeprefix("--config.").partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        overrides[name] = value
    return rest, overrides


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # A launcher reads its own options, and hands the trainer's on unchanged.
    own = 2 if words[:1] == ["launch"] else len(words)
    rest, overrides = split_overrides(words[:own])
    parser = build_parser()
    args = parser.parse_args(rest)
    if overrides and not hasattr(args, "config"):
        parser.error(f"{args.command} takes no config, so --config.{next(iter(overrides))} has no meaning")
    args.overrides, args.words = overrides, words[own:]

    from k3train.config.trust import trusting

    show_logs()
    try:
        with trusting(getattr(args, "trust_code", False)):
            return args.run(args) or 0
    except K3Error as error:
        print(f"k3train {args.command}: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        log.warning("Interrupted.")
        return 1
