"""Checks that k3train works on this machine, and writes the figures to one JSON file."""

import argparse
import contextlib
import dataclasses
import datetime
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

from acceptance import PARTS
from acceptance.job import Job

FORMAT, FORMAT_VERSION = "k3train-acceptance", 1


def _arguments(words: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The flags, and the parts that `--out` holds already."""
    parser = argparse.ArgumentParser(
        prog="scripts/accept.sh",
        description=__doc__,
        epilog="Example: scripts/accept.sh train bench --config.train.microbatches=16",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--out", type=pathlib.Path, default="runs/accept.json", metavar="FILE", help="default: %(default)s")
    add("--size", choices=("full", "laptop"), help="default: full on an accelerator")
    add("--timeout", type=float, default=540, metavar="SECONDS", help="of one part (default: %(default)s)")
    add("--scratch", type=pathlib.Path, default="runs", metavar="DIR", help="for checkpoints (default: runs)")
    keys = [word for word in words if word.startswith("--config.") and "=" in word]
    args = parser.parse_intermixed_args([word for word in words if word not in keys])
    args.overrides = dict(word.removeprefix("--config.").split("=", 1) for word in keys)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.scratch.mkdir(parents=True, exist_ok=True)
        if not args.out.exists():
            return args, {}
        with contextlib.suppress(ValueError, LookupError, TypeError):
            earlier = json.loads(args.out.read_bytes())
            if (earlier["format"], earlier["format_version"]) == (FORMAT, FORMAT_VERSION):
                return args, dict(earlier["parts"])
    except OSError as error:
        parser.error(str(error))
    parser.error(f"--out: {args.out} is not a file of this version of the script. Name another.")


def run_part(name: str, job: Job, timeout: float) -> dict[str, Any]:
    """In a process of its own, so that it gives back the device's memory, and a crash ends nothing else."""
    environment = dict(os.environ)
    if name != "rates":  # It times the links between GPUs. Other figures are those of the first.
        environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory(prefix="accept-", dir=job.folder) as folder:
        job, file = dataclasses.replace(job, folder=folder), pathlib.Path(folder, "result.json")
        words = f"acceptance.{name}", json.dumps(dataclasses.asdict(job)), str(file)
        worker = subprocess.Popen(
            [sys.executable, "-m", "acceptance.worker", *words],
            stdin=subprocess.DEVNULL,
            env=environment,
            process_group=0,
        )
        try:
            problem = f"Its process ended with code {worker.wait(timeout)}."
        except subprocess.TimeoutExpired:
            problem = f"It took more than --timeout, {timeout:g} s."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        if not file.exists():
            return {"problems": [problem], "figures": {}}
        return json.loads(file.read_text(), parse_constant=lambda _: None)


def _show(name: str, part: dict[str, Any]) -> None:
    print(f"{name}: {'passed' if part['passed'] else 'FAILED'} in {part['seconds']:.0f} s")
    for key, value in part["figures"].items():
        if isinstance(value, float):
            print(f"  {key}: {value:,.0f}" if value >= 1000 else f"  {key}: {value:.3g}")
        elif isinstance(value, int | str):
            print(f"  {key}: {value}")
    for problem in part["problems"]:
        print(f"  PROBLEM: {problem}")


def main(words: list[str]) -> int:
    args, parts = _arguments(words)
    job = Job(str(args.scratch.resolve()), "", False, args.overrides)
    probe = run_part("machine", job, max(args.timeout, 120))
    if probe["problems"]:
        print(*probe["problems"], sep="\n", file=sys.stderr)
        return 2
    machine, names = probe["figures"], list(dict.fromkeys(args.parts or PARTS))
    size = args.size or ("laptop" if machine["platform"] == "cpu" else "full")
    job = dataclasses.replace(job, platform=machine["platform"], full=size == "full")
    for name in names:
        print(f"== {name}, at {size} size, on {machine['device']}", file=sys.stderr, flush=True)
        started, result = time.monotonic(), run_part(name, job, args.timeout)
        parts[name] = {
            "passed": not result["problems"],
            "seconds": time.monotonic() - started,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "size": size,
            "overrides": args.overrides,
            "machine": machine,
            **result,
        }
        whole = {"format": FORMAT, "format_version": FORMAT_VERSION, "parts": parts}
        partial = args.out.with_name(f".{args.out.name}.partial")
        partial.write_text(json.dumps(whole, indent=2, allow_nan=False) + "\n")
        partial.replace(args.out)
    for name in names:
        _show(name, parts[name])
    print(f"The figures are in {args.out}.")
    return int(not all(parts[name]["passed"] for name in names))
