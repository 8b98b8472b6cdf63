"""Counts the bytes that two real processes exchange in a step, and times the step, over a link of any speed.

It runs in a network of its own, whose only link is loopback, and needs `unshare` and iproute2. With
`--against`, the Python of another checkout takes turns with this one. Other flags go to `k3train train`:

    python scripts/bench_links.py --microbatches 1 16 --config=smoke --config.train.batch_size=32
"""

import argparse
import itertools
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile

_SHORT, _LONG = 2, 8


def sent() -> int:
    line = next(x for x in pathlib.Path("/proc/net/dev").read_text().splitlines() if "lo:" in x)
    return int(line.partition(":")[2].split()[0])


def train(python: str, flags: list[str], steps: int) -> tuple[int, float]:
    """The whole run's bytes, and the median seconds of its steps after the first."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = [
            "eval.every=0",
            "checkpoint.every=0",
            "monitor.tensorboard=False",
            f"train.stop_step={steps}",
        ]
        words = [python, "-m", "k3train", "train", *flags, *(f"--config.{key}" for key in quiet)]
        words += [f"--workdir={folder}/run", "--coordinator=127.0.0.1:7711", "--num-processes=2"]
        before, log = sent(), pathlib.Path(folder, "log")
        with log.open("w") as out:
            pair = [
                subprocess.Popen([*words, f"--process-id={at}"], stdout=out, stderr=out, cwd=folder)
                for at in (0, 1)
            ]
            if any([process.wait() for process in pair]):
                sys.exit(log.read_text())
        rows = [
            json.loads(line) for line in pathlib.Path(folder, "run/metrics.jsonl").read_text().splitlines()
        ]
    seconds = [(b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in itertools.pairwise(rows)]
    return sent() - before, statistics.median(seconds)


def planned(flags: list[str]) -> float:
    words = [sys.executable, "-m", "k3train", "plan", *flags, "--devices=2", "--json"]
    return 2 * json.loads(subprocess.check_output(words))["bytes_by_link"]["far"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--microbatches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rate", help="of the link, as tc takes it, such as 200mbit")
    parser.add_argument("--against", metavar="PYTHON")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args, flags = parser.parse_known_args()
    if not args.inside:
        sys.exit(
            subprocess.call(["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if args.rate:
        limit = ["tbf", "rate", args.rate, "burst", "128kb", "latency", "2s"]
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
    for count in args.microbatches:
        own = [*flags, f"--config.train.microbatches={count}"]
        for python in filter(None, (args.against, sys.executable)):
            # The difference of two runs leaves out what starting and saving send.
            (short, _), (long, seconds) = (train(python, own, steps) for steps in (_SHORT, _LONG))
            row = {"python": python, "microbatches": count, "step_seconds": seconds}
            row["bytes"] = (long - short) / (_LONG - _SHORT)
            print(
                json.dumps(row | ({"planned_bytes": planned(own)} if python == sys.executable else {})),
                flush=True,
            )


if __name__ == "__main__":
    main()
