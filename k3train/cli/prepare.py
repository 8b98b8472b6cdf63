"""Turn documents, conversations or preference pairs into a token store.

Reads text, JSON, JSON Lines, Parquet, Arrow, CSV, TSV and WebDataset, plain or compressed, with any images
that the records have. A data set's validation split is kept apart, and its test split left out. If it is
stopped, the same command goes on from where it was.
"""

import argparse
import math
import os
from typing import TYPE_CHECKING, Any

from k3train.cli.arguments import TOKENIZERS, add_json, print_json, read_config, shard
from k3train.console import log
from k3train.errors import InputError, K3Error

if TYPE_CHECKING:
    from k3train.data.images.rows import ImagePacking
    from k3train.data.prepare.curation_plan import Curation

EXAMPLE = "k3train prepare 'corpus/*.jsonl.zst' --out stores/web --tokenizer openai-community/gpt2"

_RULES = ("repetition", "prose", "exact", "minhash")


def _stages(text: str) -> tuple[str, ...]:
    names = _RULES if text == "all" else tuple(name.strip() for name in text.split(","))
    if not set(names) <= set(_RULES):
        raise argparse.ArgumentTypeError(f"{text!r} is not `all` or a list of {', '.join(_RULES)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or hf://datasets/OWNER/NAME")
    add("--out", required=True, metavar="DIR", help="the store: a new or empty folder")
    add("--tokenizer", default="bytes", metavar="T", help=TOKENIZERS)
    add(
        "--format",
        choices=("auto", "text", "chat", "pairs"),
        default="auto",
        help="documents, conversations or preference pairs (default: by the first record's fields)",
    )
    add("--text-field", default="text", metavar="F", help="the field or column with the text (default: text)")
    add("--skip-bad", action="store_true", help="leave out and count what cannot be read, and do not stop")
    add(
        "--shard",
        type=shard,
        default=(0, 1),
        metavar="I/N",
        help="do part I of N, counted from 0, of the files",
    )
    add("--curate", type=_stages, default=(), metavar="LIST", help=f"`all`, or some of {','.join(_RULES)}")
    add(
        "--classifier",
        metavar="FILE.py:FUNCTION",
        help="curate with a function from a list of texts to scores",
    )
    add("--min-score", type=float, metavar="S", help="the lowest score that is kept (default: 0.5)")
    add("--text-only", action="store_true", help="leave out the records' images and videos")
    add(
        "--config",
        metavar="C",
        help="with images: also pack the rows that this config trains on; INPUT may be the store itself",
    )
    add_json(parser)


def _curation(args: argparse.Namespace) -> "Curation | None":
    from k3train.data.prepare.curation import check_installed
    from k3train.data.prepare.curation_plan import Curation

    if args.min_score is not None and (not args.classifier or math.isnan(args.min_score)):
        raise InputError("--min-score needs a number and a --classifier.")
    if not args.curate and not args.classifier:
        return None
    if args.shard[1] > 1 and {"exact", "minhash"} & set(args.curate):
        raise InputError(
            "--curate: deduplication compares all the documents, so it cannot be split by --shard."
        )
    if args.classifier and not os.path.isfile(args.classifier.rpartition(":")[0]):
        raise InputError(f"--classifier: {args.classifier} is not FILE.py:FUNCTION with a file that exists.")
    check_installed()
    stages = (*args.curate, "classifier") if args.classifier else args.curate
    return Curation(stages, args.classifier, 0.5 if args.min_score is None else args.min_score)


def _show(result: dict[str, Any], out: str) -> None:
    from rich.table import Column, Table

    from k3train.console import console

    if result["curation"]:
        headings = (Column(text, justify="right") for text in ("documents", "removed", "share"))
        table = Table("stage", *headings, box=None, pad_edge=False)
        for row in result["curation"]:
            share = row["removed"] / max(row["documents"], 1)
            table.add_row(row["stage"], f"{row['documents']:,}", f"{row['removed']:,}", f"{share:.1%}")
        console.print(table)
    images = f", {result['images']:,} images" if result.get("images") else ""
    holds = result.get("holds", "documents")
    equal = f", {result['equal']:,} with equal sides" if holds == "pairs" else ""
    console.print(
        f"{out if result['complete'] else 'This shard'}: {result['documents']:,} {holds}, "
        f"{result['tokens']:,} tokens{images}. Left out: {result['skipped']:,} bad, "
        f"{result['empty']:,} empty{equal}.",
        soft_wrap=True,
    )
    if own := result.get("validation"):
        console.print(f"Kept apart for validation: {own['documents']:,} {holds}, {own['tokens']:,} tokens.")


def _packings(args: argparse.Namespace) -> list["ImagePacking"]:
    from k3train.data.images.rows import ImagePacking

    if not args.config:
        if args.overrides:
            raise InputError(f"--config.{next(iter(args.overrides))} needs a --config.")
        return []
    config = read_config(args)
    if not (vision := config.model.vision):
        raise InputError(f"--config: {args.config} has no model.vision, and text needs no packing.")
    lengths = (config.stage(index).train.seq_len for index in range(len(config.spans)))
    return [ImagePacking(vision, length, config.data.held_out) for length in lengths]


def run(args: argparse.Namespace) -> None:
    from k3train.data.formats.interleaved import FIELDS
    from k3train.data.images.store import write_indexes
    from k3train.data.prepare.job import Job, prepare
    from k3train.data.sources.store import read_manifest
    from k3train.storage import as_path, fault

    packings, (part, parts) = _packings(args), args.shard
    how = args.tokenizer, args.text_field, args.skip_bad, part, parts, _curation(args), args.text_only
    try:
        is_store = packings and args.out and list(map(as_path, args.inputs)) == [as_path(args.out)]
        result = read_manifest(as_path(args.out)) if is_store else None
        if not (result and result["complete"]):
            result = prepare(Job(args.inputs, args.out, *how, format=args.format))
        if packings and result["complete"]:
            write_indexes(as_path(args.out), result, packings)
    except K3Error:
        raise
    except OSError as error:
        raise fault(args.out, error) or K3Error(
            f"{args.out} could not be written: {error}. The same command goes on from here."
        ) from error
    _show(result, args.out)
    if packings and result["complete"] and not (result.get("images") or args.text_only):
        log.warning(f"The store has no images. They are read from the fields {', '.join(FIELDS)}.")
    if args.json:
        keys = "documents", "tokens", "skipped", "empty", "complete", "curation"
        if_any = "images", "validation", "holds", "longest", "equal"
        print_json({key: result[key] for key in (*keys, *filter(result.get, if_any))})
