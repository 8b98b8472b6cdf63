"""What speculative decoding gains: python scripts/bench_draft.py SRC --data FILE [--chat]

Plain decoding and each number of guesses take turns on the same prompts. Times include reading the prompts,
and leave out compiling.
"""

import argparse
import collections
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from k3train.chat import xtml
from k3train.cli import arguments
from k3train.data.formats.chat_records import read_conversation, read_records
from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import find_files
from k3train.data.formats.records import BadRecord
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.inference.draft import check_draft
from k3train.inference.generation import submit_batch
from k3train.tokenizers.base import Tokenizer

PROMPT, STRIDE = 64, 4096


def text_prompts(path: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The start of each document, and of each further stretch of a long one."""
    for batch in read_documents(find_files([path]), "text"):
        for text in batch.texts:
            ids = tokenizer.encode(text).tolist()
            yield from (ids[start : start + PROMPT] for start in range(0, len(ids), STRIDE))


def chat_prompts(path: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each conversation up to its first reply."""
    for file in find_files([path]):
        for record in read_records(file):
            if isinstance(record, BadRecord):
                raise InputError(record.message(file.path))
            try:
                chat = read_conversation(record.value)
                opening = list(itertools.takewhile(lambda x: x["role"] != "assistant", chat["messages"]))
                yield xtml.render(tokenizer, **chat | {"messages": opening}, prefix=True).ids.tolist()
            except xtml.Malformed as error:
                raise InputError(f"{file.path}, {record.place}: {error}.") from None


def measure(
    model: Model, batches: list, guesses: list[int], repeats: int, **how: Any
) -> list[dict[str, Any]]:
    """A row for plain decoding, then one for each of `guesses`. Each batch counts with its best time."""
    seconds = np.zeros((1 + repeats, len(batches), 1 + len(guesses)))
    for times in seconds:
        stats, texts = ([kind() for _ in range(1 + len(guesses))] for kind in (collections.Counter, list))
        for number, way in np.ndindex(times.shape):
            start, count = time.perf_counter(), [None, *guesses][way]
            engine, requests = submit_batch(model, batches[number], seed=number, draft_tokens=count, **how)
            while engine.step():
                pass
            times[number, way] = time.perf_counter() - start
            stats[way] += engine.draft_stats
            texts[way] += [request.ids[: len(request.ids) - request.stopped] for request in requests]
    speeds = [sum(map(len, each)) for each in texts] / seconds[1:].min(0).sum(0)
    if not speeds[0]:
        raise InputError(
            "The model ends every sample at once, so there is nothing to time. Give other prompts."
        )
    return [
        {
            "draft_tokens": count,
            **{name: sums[name] for name in ("rounds", "drafted", "accepted", "tokens")},
            "accepted_length": sums["tokens"] / max(sums["rounds"], 1) if count else 1.0,
            "tokens_per_second": float(speed),
            "speed_up": float(speed / speeds[0]),
            "same_texts": None if how["temperature"] else sum(map(list.__eq__, own, texts[0])),
        }
        for count, sums, speed, own in zip([0, *guesses], stats, speeds, texts, strict=True)
    ]


def run(args: argparse.Namespace) -> None:
    tokenizer = arguments.read_tokenizer(args)
    found = (chat_prompts if args.chat else text_prompts)(args.data, tokenizer)
    if not (prompts := list(itertools.islice(found, args.prompts))):
        raise InputError(f"--data: {args.data} holds no prompts")
    model = arguments.read_weights(args)
    for count in args.draft_tokens:
        check_draft(model.cfg, count)
    batches = [prompts[start : start + args.batch] for start in range(0, len(prompts), args.batch)]
    stops = [tokenizer.eos_id, *([xtml.marks_of(tokenizer).end] if args.chat else [])]
    how = {"max_tokens": args.max_tokens, "temperature": args.temperature, "vocab_size": tokenizer.vocab_size}
    rows = measure(model, batches, args.draft_tokens, args.repeats, stop_ids=stops, **how)
    if args.json:
        return arguments.print_json({"prompts": len(prompts), "rows": rows})
    cells = [
        (
            str(row["draft_tokens"]),
            f"{row['accepted_length']:.2f}",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['speed_up']:.2f}",
            "" if row["same_texts"] is None else f"{row['same_texts']} of {len(prompts)}",
        )
        for row in rows
    ]
    arguments.print_table(("Guesses", "Accepted length", "Tokens/s", "Speed-up", "Same text"), cells)


def main() -> int:
    parser, positive = argparse.ArgumentParser(description=__doc__), arguments.positive
    arguments.add_model(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help="documents, or with --chat conversations")
    add("--chat", action="store_true", help="answer each conversation's opening")
    add("--draft-tokens", type=positive, nargs="+", default=[1, 2, 4], metavar="K", help="default: 1 2 4")
    add("--prompts", type=positive, default=8, metavar="N", help="default: 8")
    add("--batch", type=positive, default=1, metavar="N", help="prompts at a time (default: 1)")
    add("--max-tokens", type=positive, default=128, metavar="N", help="default: 128")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0")
    add("--repeats", type=positive, default=3, metavar="N", help="timed passes (default: 3)")
    arguments.add_json(parser)
    try:
        run(parser.parse_args())
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
