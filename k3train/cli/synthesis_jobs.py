"""The flags and the output that `rephrase` and `synthesize` share. A flag that is not given is None."""

import argparse
import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from k3train.cli import arguments
from k3train.console import console, log
from k3train.errors import InputError, Preempted

if TYPE_CHECKING:
    from k3train.synthesis.jobs import Endpoint, Job


def within(least: float, most: float = math.inf, kind: type = float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        wanted = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {'an integer' if kind is int else 'a number'} {wanted}"
        )

    return parse


def add_arguments(parser: argparse.ArgumentParser, judge: str) -> None:
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a new folder, or this job's own to go on"
    )
    parser.add_argument("--text-field", metavar="F", help="of the documents (default: text)")
    parser.add_argument("--skip-bad", action="store_true", help="leave out documents that cannot be read")
    parser.add_argument(
        "--shard", type=arguments.shard, default=(0, 1), metavar="I/N", help="do part I of N, from 0"
    )
    arguments.add_json(parser)
    add, count = parser.add_argument_group("the endpoint").add_argument, arguments.positive
    add(
        "--endpoint",
        required=True,
        metavar="URL",
        help="as OpenAI's client takes it; any key is in OPENAI_API_KEY",
    )
    add("--model", required=True, metavar="NAME", help="at that endpoint")
    add("--judge-model", metavar="NAME", help=judge)
    add("--judge-endpoint", metavar="URL", help="if it is not at --endpoint; any key is in JUDGE_API_KEY")
    add("--concurrency", type=within(1, 1000, int), metavar="N", help="requests at a time (default: 16)")
    add("--budget", type=count, metavar="TOKENS", help="in and out, over all runs into DIR (default: none)")
    add("--max-tokens", type=count, metavar="N", help="of a reply (default: 2048)")
    add("--temperature", type=within(0, 2), metavar="T", help="default: 0.8")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--timeout", type=within(0.01, 86400), metavar="S", help="seconds to wait for a reply (default: 300)")
    add("--retries", type=within(0, 100, int), metavar="N", help="of a request, with back-off (default: 5)")
    add("--dry-run", action="store_true", help="estimate the whole job, and send nothing")
    add("--price", type=within(0), nargs=2, metavar=("IN", "OUT"), help="dollars a million tokens, for that")


def endpoint(args: argparse.Namespace, role: str = "") -> "Endpoint | None":
    from k3train.synthesis import Endpoint

    url, model = (getattr(args, f"{role}_{name}".lstrip("_")) for name in ("endpoint", "model"))
    if url is not None and not model:
        raise InputError(f"--{role}-endpoint: needs --{role}-model NAME" if role else "--model: is empty")
    return Endpoint(args.endpoint if url is None else url, model) if model else None


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """The first lets the replies that are on their way be kept, and a second ends the process."""

    def stop(number: int, _: Any) -> None:
        for each in before:
            signal.signal(each, signal.SIG_DFL)
        log.warning("Stopping, once the replies that are on their way have come.")
        raise Preempted("Stopped on a signal. The same command goes on.")

    before = {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def given(kind: Any, args: argparse.Namespace, **more: Any) -> Any:
    """The dataclass, from the flags that have its fields' names."""
    values = {x.name: getattr(args, x.name, None) for x in dataclasses.fields(kind)} | more
    return kind(**{name: x for name, x in values.items() if x is not None})


def run(job: "Job", args: argparse.Namespace, summary: str) -> None:
    """`summary` is filled from the figures."""
    from rich.table import Column, Table

    if args.price and not args.dry_run:
        raise InputError("--price: needs --dry-run")
    if args.dry_run:
        found: dict[str, Any] = job.estimate()
        if args.price:
            found["cost"] = (
                found["prompt_tokens"] * args.price[0] + found["reply_tokens"] * args.price[1]
            ) / 1e6
        rows = [
            (name.replace("_", " "), f"${x:,.2f}" if name == "cost" else f"{x:,}")
            for name, x in found.items()
        ]
        return arguments.print_json(found) if args.json else arguments.print_table(("estimate", ""), rows)
    with _stopping_on_signals():
        found = job.run(*args.shard)
    table = Table(
        "check", *(Column(x, justify="right") for x in ("removed", "share")), box=None, pad_edge=False
    )
    for name, count in found["removed"].items():
        table.add_row(name, f"{count:,}", f"{count / (found['kept'] + found['rejected']):.1%}")
    if table.rows:
        console.print(table)
    console.print(f"{job.out}: {summary.format(**found)}, for {found['tokens']:,} tokens.", soft_wrap=True)
    return arguments.print_json(found) if args.json else None
