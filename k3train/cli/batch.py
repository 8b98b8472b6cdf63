"""Print the batch that a step trains on, as text.

The batch follows from the config. For a run that has rolled back, or gone on under changed data settings,
give its workdir too.
"""

import argparse
import dataclasses
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from k3train.cli.arguments import add_config, add_json, print_json, read_config
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.config.schema import Config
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


def _decode(stream: "Stream", tokenizer: "Tokenizer", n: int, rows: slice) -> list[dict[str, Any]]:
    numbers = range(stream.batch_size)[rows]
    if not numbers:
        raise InputError(f"--rows: the batch has rows 0 to {stream.batch_size - 1}.")
    batch = stream.batch(n, rows)
    return [
        {"row": row, "source": source, "text": tokenizer.decode(ids), "ids": ids.tolist()}
        for row, source, ids in zip(numbers, stream.row_sources(n, rows), batch.inputs, strict=True)
    ]


def _tokenizer(config: "Config", workdir: str, position: dict[str, Any] | None) -> "Tokenizer":
    """The config's, unless the run took its own from `--init-from`, with or without the chat tokens."""
    from k3train.checkpoint.source import open_source
    from k3train.data.loader import own_tokenizer

    tokenizer = own_tokenizer(config)
    if position and not tokenizer.reads(position.get("tokenizer", tokenizer.identity)):
        theirs = open_source(workdir).tokenizer()
        if theirs and (config.data.tokenizer == "auto" or theirs.reads(tokenizer.identity)):
            return theirs
    return tokenizer


def _printable(text: str) -> str:
    # Control codes in a corpus would drive the terminal.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def run(args: argparse.Namespace) -> None:
    from k3train.data.loader import Loader
    from k3train.trainer.replay import locate_batch, position_beside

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
        n, saved = locate_batch(args.workdir, args.step, n)
    if saved["data"] and n < saved["data"]["next_batch"]:
        # The step has been taken, so only the settings that it had can give its batch.
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, allow_change=False))
    position = saved["data"] or position_beside(args.config)
    tokenizer = _tokenizer(config, args.workdir or os.path.dirname(args.config) or ".", position)
    if tokenizer.extends and config.model.vocab_size < tokenizer.vocab_size:  # Training adds their rows.
        model = dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size)
        config = dataclasses.replace(config, model=model)
    data = Loader(config, tokenizer, position)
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
