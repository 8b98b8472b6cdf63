"""Print the batch that a step trains on, as text.

The batch follows from the config. For a run that has rolled back, or gone on under changed data settings,
give its workdir too.
"""

import argparse
import dataclasses
import json
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from k3train.cli.arguments import add_config, add_json, print_json, read_config
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.data.loader.stream import Stream
    from k3train.tokenizers.base import Tokenizer

EXAMPLE = "k3train batch --config runs/tiny/config.yaml --step 120 --rows 0:2"

_MOST_STEPS = 10**12


def _row_range(text: str) -> slice:
    if not (found := re.fullmatch(r"(\d+)(?::(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a row, such as 3, or a range, such as 0:4")
    return slice(int(found[1]), int(found[2] or int(found[1]) + 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument
    which = parser.add_mutually_exclusive_group(required=True).add_argument
    which("--step", type=int, metavar="N", help="counted from 1, as in metrics.jsonl")
    which("--batch", type=int, metavar="N", help="counted from 0 with the skipped ones, as rollbacks count")
    add(
        "--rows", type=_row_range, default=slice(None), metavar="A[:B]", help="only row A, or rows A to B - 1"
    )
    add("--workdir", metavar="W", help="follow this run's skipped batches and changes of data")
    add_json(parser)


def _follow_run(workdir: str, step: int | None, batch: int) -> tuple[int, dict[str, Any]]:
    """The batch's number (the step's, if given), and the progress of a checkpoint with its settings."""
    from k3train import storage
    from k3train.checkpoint.metadata import read_metadata
    from k3train.checkpoint.steps import whole_steps
    from k3train.trainer.resume import ROLLBACKS

    root = storage.as_path(workdir)
    folder = root / "checkpoints"
    if not (steps := whole_steps(folder)):
        raise InputError(f"--workdir: {workdir} holds no checkpoint.")
    if step is None:
        saved = [read_metadata(folder / str(s)).progress for s in steps]
        progress = next((p for p in saved if p["data"]["next_batch"] > batch), saved[-1])
        if batch < progress["data"]["first_batch"]:
            raise InputError("--batch: the data settings changed after it, and their checkpoints are gone.")
        return batch, progress
    progress = read_metadata(folder / str(next((s for s in steps if s >= step), steps[-1]))).progress
    path = root / ROLLBACKS
    try:
        detours = json.loads(storage.read_bytes(path)) if storage.exists(path) else progress["detours"]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to use the checkpoint's copy.") from error
    n = step - 1
    for skipped in sorted(detours["skipped_batches"]):
        n += skipped <= n
    if n < progress["data"]["first_batch"]:
        raise InputError(
            f"--step: the data settings changed after step {step}, and their checkpoints are gone."
        )
    return n, progress


def position_beside(config: str) -> dict[str, Any] | None:
    """If the config is a workdir's own, that run's data position, which settles what is held out."""
    from k3train import storage
    from k3train.checkpoint.metadata import read_metadata
    from k3train.checkpoint.steps import whole_steps

    path = storage.as_path(config)
    steps = whole_steps(path.parent / "checkpoints") if path.name == "config.yaml" else []
    return read_metadata(path.parent / "checkpoints" / str(steps[-1])).progress["data"] if steps else None


def _decode(stream: "Stream", tokenizer: "Tokenizer", n: int, rows: slice) -> list[dict[str, Any]]:
    numbers = range(stream.batch_size)[rows]
    if not numbers:
        raise InputError(f"--rows: the batch has rows 0 to {stream.batch_size - 1}.")
    batch = stream.batch(n, rows)
    return [
        {"row": row, "source": source, "text": tokenizer.decode(ids), "ids": ids.tolist()}
        for row, source, ids in zip(numbers, stream.row_sources(n, rows), batch.inputs, strict=True)
    ]


def _printable(text: str) -> str:
    # Control codes in a corpus would drive the terminal.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def run(args: argparse.Namespace) -> None:
    from k3train.data.loader import Loader

    unit, number, first = ("batch", args.batch, 0) if args.step is None else ("step", args.step, 1)
    if not first <= number <= _MOST_STEPS:
        raise InputError(f"--{unit} must be from {first} to {_MOST_STEPS:,}.")
    config, n = read_config(args), number - first
    if config.samples:
        raise InputError(
            f"The objective {config.objective} trains on its own rollouts, which are not kept. "
            "`k3train rollout --show N` prints a checkpoint's responses."
        )
    saved: dict[str, Any] = {"step": 0, "data": None}
    if args.workdir:
        n, saved = _follow_run(args.workdir, args.step, n)
    if saved["data"] and n < saved["data"]["next_batch"]:
        # The step has been taken, so only the settings that it had can give its batch.
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, allow_change=False))
    data = Loader(config, None, saved["data"] or position_beside(args.config))
    rows = _decode(data.stream(saved["step"], saved["data"], n), data.tokenizer, n, args.rows)
    if args.json:
        print_json({unit: number, "rows": rows})
        return
    try:
        for row in rows:
            heading = f"--- {unit} {number}, row {row['row']}, from {row['source']} ---"
            print(_printable(f"{heading}\n{row['text']}"), flush=True)
    except BrokenPipeError:
        # A pager was closed. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
