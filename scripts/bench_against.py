"""Times this checkout and another revision in turns, and prints each figure's median and their ratio.

    python scripts/bench_against.py main                  # what has my change done?
    python scripts/bench_against.py main --parts decode --rounds 5 --config tiny

`train` is `k3train bench`, from an empty compile cache and again from the one that it left. `decode` is one
row of 512 tokens, after one training step. `demo` trains `tiny` from an empty cache, as scripts/demo.sh does.
`h100` compiles the step for an absent H100, with the `cuda` extra, and counts its kernels' traffic.
Both checkouts use this Python, and get any `--config.KEY=VALUE`.
"""

import argparse
import collections
import json
import math
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

ROOT = pathlib.Path(__file__).resolve().parent.parent
# Runs Python in one of the checkouts, and gives its output.
Run = Callable[..., str]

_DECODE = """
import time, k3train
model, seconds = k3train.load("../model"), []
for _ in range(4):
    start = time.perf_counter()
    k3train.generate(model, [list(range(64))], max_tokens=512)
    seconds.append(time.perf_counter() - start)
print(seconds[0], sorted(seconds[1:])[1])
"""
_PRINTING_THE_PROGRAM = """
import sys, jax
from k3train.cli.main import main
as_text = jax.stages.Compiled.as_text
jax.stages.Compiled.as_text = lambda self: (print(as_text(self)), sys.exit())
sys.exit(main() or "no step was compiled")
"""


def train(run: Run, config: str, flags: list[str]) -> dict[str, float]:
    cold, warm = (
        json.loads(run("-m", "k3train", "bench", f"--config={config}", "--json", f"--steps={steps}", *flags))
        for steps in (7, 1)
    )
    return {
        "Tokens a second": cold["tokens_per_second"],
        "Share of the matmul peak, %": 100 * cold["mfu"],
        "Peak memory, GiB": cold["peak_memory_bytes"] / 2**30,
        "Seconds to step 1, cold": cold["first_step_seconds"],
        "Seconds to step 1, warm": warm["first_step_seconds"],
    }


def decode(run: Run, config: str, flags: list[str]) -> dict[str, float]:
    first, later = map(float, run("-c", _DECODE).split())
    return {"Decoded tokens a second": 512 / later, "Seconds to compile decoding": first - later}


def demo(run: Run, config: str, flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as workdir:
        start = time.perf_counter()
        run("-m", "k3train", "train", "--config=tiny", f"--workdir={workdir}", *flags)
        seconds = time.perf_counter() - start
        last = json.loads(pathlib.Path(workdir, "metrics.jsonl").read_text().splitlines()[-1])
    return {"The demo's seconds": seconds, "The demo's bits per byte": last["eval_bits_per_byte"]}


def h100(run: Run, config: str, flags: list[str]) -> dict[str, float]:
    from k3train.checks.timeline import time_step
    from k3train.core.hardware import HARDWARE

    words = "plan", f"--config={config}", "--hardware=h100", "--devices=1", "--compile", *flags
    amounts = time_step(run("-c", _PRINTING_THE_PROGRAM, *words), HARDWARE["h100"].rates, 1).amounts
    return {
        "GB that kernels read and write": amounts["all_memory"] / 1e9,
        "TFLOP with a float32 operand": amounts["wide_operands"] / 1e12,
    }


PARTS = {"train": train, "decode": decode, "demo": demo, "h100": h100}


def runner(checkout: pathlib.Path, folder: pathlib.Path) -> Run:
    """Its commands share a new compile cache."""
    own = tempfile.mkdtemp(dir=folder)
    variables = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": f"{own}/cache"}

    def run(*words: str) -> str:
        done = subprocess.run(
            [sys.executable, *words], cwd=own, env=variables, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{done.stderr}\nThat failed in {checkout}.")
        return done.stdout

    return run


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("revision", help="anything that git names a commit by")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["train", "decode"])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--config", default="bench", help="a preset that both have, or a file")
    args, flags = parser.parse_known_args()
    if unknown := [flag for flag in flags if not flag.startswith("--config.")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    config = os.path.abspath(args.config) if os.path.isfile(args.config) else args.config
    archive = subprocess.run(
        ["git", "archive", "--end-of-options", args.revision], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        parser.error(archive.stderr.decode().strip())
    found: dict[str, tuple[list[float], list[float]]] = collections.defaultdict(lambda: ([], []))
    with tempfile.TemporaryDirectory() as name:
        (other := (folder := pathlib.Path(name)) / "other").mkdir()
        subprocess.run(["tar", "-x", "-C", other], input=archive.stdout, check=True)
        (other / "k3train" / "presets").symlink_to("../configs")  # Else it would get this checkout's.
        if "decode" in args.parts:  # This checkout opens what an older one wrote, but not the reverse.
            one_step = (f"--config={config}", "--workdir=../model", *flags, "--config.train.steps=1")
            runner(other, folder)("-m", "k3train", "train", *one_step)
        for number in range(args.rounds):
            for part in args.parts:
                for side in (number % 2, 1 - number % 2):  # Each goes first as often.
                    figures = PARTS[part](runner((other, ROOT)[side], folder), config, flags)
                    print((args.revision, "here")[side], json.dumps(figures), file=sys.stderr, flush=True)
                    for figure, value in figures.items():
                        found[figure][side].append(value)
    print(f"| Median of {args.rounds} | {args.revision} | Here | Ratio |\n|---|--:|--:|--:|")
    for figure, sides in found.items():
        before, after = map(statistics.median, sides)
        print(f"| {figure} | {before:,.4g} | {after:,.4g} | {after / before if before else math.nan:.2f} |")


if __name__ == "__main__":
    main()
