"""Measure a model's loss and bits per byte on documents, or run lm-eval's tasks.

Every token but the first of its document is scored once, on any mesh.
"""

import argparse
import dataclasses
import math
from typing import TYPE_CHECKING, Any

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.config.schema import Config

EXAMPLE = (
    "k3train eval runs/tiny --data notes.jsonl\n  k3train eval runs/tiny --tasks piqa,wikitext --limit 100"
)

_SEQ_LEN = 2048
_ONLY_WITH = {
    "max_tokens": ("data", "held_out"),
    "shuffle_images": ("data", "held_out"),
    "text_field": ("data",),
    "task_dir": ("tasks",),
    "limit": ("tasks",),
    "shots": ("tasks",),
}


def _names(text: str) -> list[str]:
    if not all(names := [name.strip() for name in text.split(",")]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of tasks, such as piqa,wikitext")
    return names


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what(
        "--data",
        metavar="PATH",
        help="a file, folder or glob of documents, a token store or a Megatron prefix",
    )
    what(
        "--held-out",
        nargs="?",
        const=True,
        metavar="C",
        help="the text that training evaluates on, by the run's own config or by C",
    )
    what(
        "--tasks", type=_names, metavar="LIST", help="lm-eval's tasks, groups or tags (needs the eval extra)"
    )
    add, positive = parser.add_argument, arguments.positive
    add("--seq-len", type=positive, metavar="N", help=f"tokens in a row (default: as trained, or {_SEQ_LEN})")
    add(
        "--batch-size",
        type=positive,
        metavar="N",
        help="rows over all devices (default: 8, or fewer if long)",
    )
    add = parser.add_argument_group("documents").add_argument
    add(
        "--max-tokens",
        type=positive,
        metavar="N",
        help="at most N from a source, in rows spread evenly over it",
    )
    add("--text-field", metavar="F", help="the field or column with the text (default: text)")
    add("--shuffle-images", action="store_true", default=None, help="put a random one in each image's place")
    add = parser.add_argument_group("tasks").add_argument
    add("--task-dir", metavar="DIR", help="a folder with your own tasks' YAML files")
    add("--limit", type=positive, metavar="N", help="only the first N documents of each task")
    add("--shots", type=_count, metavar="N", help="examples before each question (default: the task's own)")
    arguments.add_model(parser)
    arguments.add_json(parser)
    arguments.add_processes(parser)


def _check_flags(args: argparse.Namespace) -> None:
    for name, modes in _ONLY_WITH.items():
        if getattr(args, name) is not None and all(getattr(args, mode) is None for mode in modes):
            raise InputError(f"--{name} goes with --{' or --'.join(modes)}.".replace("_", "-"))


def _config(args: argparse.Namespace) -> "Config | None":
    """The one that `--held-out` names, in its last stage; or else the run's own, in its present one."""
    from k3train.checkpoint.source import open_source
    from k3train.config.files import load_config
    from k3train.config.parse import parse
    from k3train.config.schema import Config
    from k3train.storage import as_path, exists

    if isinstance(args.held_out, str):
        is_run = exists((workdir := as_path(args.held_out)) / "config.yaml")
        config = load_config(workdir / "config.yaml" if is_run else args.held_out)
        return config.stage(len(config.spans) - 1)
    if (source := open_source(args.src)).has_run():
        config = parse(Config, (metadata := source.metadata()).config)
        return config.stage(config.stage_of(metadata.progress["step"]))
    if args.held_out:
        raise InputError(f"--held-out: {args.src} holds no run's config. Name one: --held-out W/config.yaml.")
    return None


def _position(args: argparse.Namespace) -> dict[str, Any] | None:
    """The data position of the run whose config is used, or else of SRC. It settles what is held out."""
    from k3train.checkpoint.source import open_source
    from k3train.trainer.replay import position_beside

    saved = None
    if isinstance(named := args.held_out, str):
        saved = position_beside(named) or position_beside(f"{named}/config.yaml")
    if not saved and (source := open_source(args.src)).steps:
        saved = source.metadata().progress.get("data")
    return saved if saved and "sources" in saved else None


def _evaluate(args: argparse.Namespace) -> dict[str, Any]:
    from k3train.checkpoint.source import open_source
    from k3train.evaluation.scorer import Scorer
    from k3train.evaluation.tasks import open_tasks, run_tasks
    from k3train.evaluation.texts import (
        check_unchanged,
        held_out_sources,
        score_texts,
        shuffle_images,
        whole_source,
    )
    from k3train.runtime import hosts

    # The weights come last, as they take longest to read.
    with hosts.sync_errors():
        tokenizer, config, texts = arguments.read_tokenizer(args), _config(args), []
        seq_len = args.seq_len or (config.train.seq_len if config else _SEQ_LEN)
        vision, field = open_source(args.src).model_config().vision, args.text_field or "text"
        if args.tasks:
            tasks = open_tasks(args.tasks, args.task_dir, args.shots)
        elif args.data is not None:
            texts = whole_source(args.data, tokenizer, field, seq_len, args.max_tokens, vision)
        elif config and config.samples:
            raise InputError(
                f"The objective {config.objective} holds out problems, not text. Score them with "
                "`k3train rollout`, or give --data."
            )
        elif config and config.objective == "dpo":
            raise InputError(
                "The objective dpo holds out preference pairs, not text: see eval_preference_accuracy in the "
                "run's metrics.jsonl, or give --data."
            )
        elif config:
            config = dataclasses.replace(config, model=dataclasses.replace(config.model, vision=vision))
            texts = held_out_sources(config, tokenizer, seq_len, args.max_tokens, _position(args))
            if args.held_out is True:
                check_unchanged(texts, args.src, config, tokenizer)
        for text in texts:
            if losses := text.source.describe_losses():
                log.warning(f"Of all of {text.name}: {losses}.")
        if args.shuffle_images:
            shuffle_images(texts)
    names = "mesh", "dtype", "batch_size", "tasks", "limit", "shots", "shuffle_images"
    flags = {name: getattr(args, name) for name in names}
    content = [(text.fingerprint, text.rows.rows) for text in texts]
    hosts.require_equal(flags | {"seq_len": seq_len, "tokenizer": tokenizer.identity, "data": content})

    model = arguments.read_weights(args)
    if not args.tasks:
        scorer = Scorer(model, tokenizer, greedy=any(text.source.has_answers for text in texts))
        return score_texts(scorer, texts, seq_len, args.batch_size)
    from k3train.evaluation.harness import HarnessModel

    return run_tasks(
        HarnessModel(model, tokenizer, seq_len=seq_len, batch_size=args.batch_size), tasks, args.limit
    )


def _strict(value: Any) -> Any:
    """With plain numbers, and null for those that JSON cannot hold."""
    if isinstance(value, dict):
        return {name: _strict(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(x) for x in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "" if value in (None, "N/A") else str(value)
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4e}"


def _show_loss(result: dict[str, Any]) -> None:
    def row(name: str, found: dict[str, Any]) -> tuple[str, ...]:
        return name, f"{found['tokens']:,}", _number(found["loss"]), _number(found["bits_per_byte"])

    columns = "Tokens", "Loss", "Bits per byte"
    sources = [row(*source) for source in result["sources"].items()]
    arguments.print_table(("Source", *columns), sources + [row("as mixed", result)] * (len(sources) > 1))
    if rows := [(name, f"{x['accuracy']:.1%}") for name, x in result["sources"].items() if "accuracy" in x]:
        arguments.print_table(("Source", "Right answers"), rows)
    buckets = [row(f"{found['first']:,} to {found['last']:,}", found) for found in result["by_position"]]
    arguments.print_table(("Tokens of context", *columns), buckets)


def _show_tasks(result: dict[str, Any]) -> None:
    rows = []
    for task, found in result["results"].items():
        for key, value in found.items():
            metric, comma, kept = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                name = metric if kept == "none" else f"{metric} ({kept})"
                error = found.get(f"{metric}_stderr,{kept}")
                rows.append((task, str(result["n-shot"].get(task, "")), name, _number(value), _number(error)))
    arguments.print_table(("Task", "Shots", "Metric", "Value", "Standard error"), rows)


def run(args: argparse.Namespace) -> None:
    arguments.check_processes(args)
    _check_flags(args)
    with arguments.processes(args) as leader:
        result = _evaluate(args)
    if args.json:
        arguments.print_json(_strict(result))
    elif leader:
        (_show_tasks if args.tasks else _show_loss)(result)
