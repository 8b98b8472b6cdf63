"""Write a model in the released Hugging Face layout, then compare its logits with the source's."""

import argparse
import dataclasses
import re
import resource
import sys
import time
from typing import Any

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

EXAMPLE = "k3train export runs/tiny --out exports/tiny --format mxfp4"

_RUNS = {"export": "Loaded by k3train", "plain": "Run without QAT's rounding"}


def _size(text: str) -> int:
    size = 0
    if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.upper()):
        number, prefix, binary = found.groups()
        size = int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 4GiB")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help="a workdir, one of its steps or a Hugging Face directory")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=("bf16", "f32", "mxfp4"),
        default="bf16",
        help="mxfp4 packs the routed experts, as the release does (default: bf16)",
    )
    parser.add_argument(
        "--layout",
        choices=("released", "vllm"),
        default="released",
        help="vllm: the names that vLLM needs for a model with no vision tower (default: released)",
    )
    parser.add_argument(
        "--shard-size", type=_size, default="5GB", metavar="SIZE", help="of one file at most (default: 5GB)"
    )
    parser.add_argument(
        "--no-parity", action="store_true", help="do not compare logits, which needs the model in memory"
    )
    parser.add_argument(
        "--num-processes", type=int, metavar="N", help="share the shards among N commands, on any machines"
    )
    parser.add_argument("--process-id", type=int, metavar="I", help="which of those this is, from 0")
    arguments.add_trust(parser)
    arguments.add_json(parser)


def _print(result: dict[str, Any]) -> None:
    arguments.print_table(
        (f"Export of {result['source']}", ""),
        [
            ("Written to", result["out"]),
            ("Format", result["format"] + ", runs as QAT runs it" * result["quantized"]),
            ("Tensors", f"{result['tensors']:,}"),
            ("Size", f"{result['bytes'] / 1e6:,.1f} MB"),
            ("Shards", str(result["shards"]) + ", not all written yet" * (not result["complete"])),
            ("Time", f"{result['seconds']:.1f} s"),
            ("Peak memory", f"{result['peak_memory_bytes'] / 2**30:.2f} GiB"),
        ],
    )
    if "skipped" in (report := result["parity"]):
        return
    title = f"{report['tokens']} tokens, logits up to {report['max_logit']:.3g}"
    arguments.print_table(
        (title, "Largest difference", "Mean KL", "Same top token"),
        [
            (label, f"{row['max_difference']:.2g}", f"{row['mean_kl']:.2g}", f"{row['same_top_token']:.1%}")
            for name, label in _RUNS.items()
            if (row := report.get(name))
        ],
    )


def run(args: argparse.Namespace) -> None:
    import jax

    from k3train.checkpoint.export.parity import parity
    from k3train.checkpoint.export.write import export

    jax.config.update("jax_platforms", "cpu")  # A trainer may be using the accelerators.
    share = {name: x for name in ("process_id", "num_processes") if (x := getattr(args, name)) is not None}
    if len(share) == 1:
        raise InputError("--num-processes and --process-id go together")
    started = time.perf_counter()
    exported = export(args.src, args.out, args.format, args.shard_size, layout=args.layout, **share)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result: dict[str, Any] = dataclasses.asdict(exported) | {
        "seconds": time.perf_counter() - started,
        "peak_memory_bytes": peak,
        "parity": {"skipped": "--no-parity was given" if exported.complete else "the export is not complete"},
    }
    if exported.complete:
        log.info(f"{exported.out} is complete.")
    else:
        log.info(f"This process has done its part. The last one to finish completes {exported.out}.")
    if exported.complete and not args.no_parity:
        result["parity"] = parity(exported)
        if reason := result["parity"].get("skipped"):
            log.warning(f"The logits were not compared: {reason}.")
    (arguments.print_json if args.json else _print)(result)
