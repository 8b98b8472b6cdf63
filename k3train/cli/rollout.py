"""Score a chat model on an environment's held-out problems, sampling as RL does.

The model is SRC, or one behind --endpoint, whose episodes can be kept to fine-tune on.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
from typing import Any, get_args

from k3train.cli import arguments, rollout_agents
from k3train.config.posttrain import Effort, RlConfig
from k3train.errors import InputError, K3Error

EXAMPLE = "k3train rollout runs/posttrain/distill --environment sums --effort low --show 3"
_PLAIN_TOKENS, _WORLD_TOKENS = 1024, 8192


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, is_optional=True)
    add, count = (
        parser.add_argument,
        functools.partial(parser.add_argument, type=arguments.positive, metavar="N"),
    )
    add(
        "--environment",
        required=True,
        metavar="E",
        help="a shipped one, a Python file, or a folder of synthesize",
    )
    add("--effort", choices=get_args(Effort))
    add("--no-thinking", action="store_true", help="instruct mode")
    add("--teacher", metavar="SRC", help="also estimate the KL to this model, a token")
    add("--temperature", type=float, default=1.0, metavar="T", help="default: 1; 0 takes the likeliest token")
    count("--limit", help="most problems (default: all)")
    count("--samples", default=1, help="responses to each problem (default: 1)")
    count(
        "--seq-len",
        help=f"most tokens of an episode (default: {_PLAIN_TOKENS}, or in a world {_WORLD_TOKENS})",
    )
    count("--batch-size", help="responses that decode together (default: 64)")
    count("--max-turns", help=f"replies (default: {RlConfig.max_turns}, or a world's MAX_TURNS)")
    add(
        "--timeout",
        type=_seconds,
        default=RlConfig.timeout,
        metavar="S",
        help="seconds for a tool or verifier (default: %(default)g)",
    )
    add("--seed", type=int, default=0, metavar="N")
    count("--show", help="print this many responses")
    arguments.add_json(parser)
    rollout_agents.add_arguments(parser)
    arguments.add_processes(parser)


def _try_out(args: argparse.Namespace) -> dict[str, Any]:
    from k3train.checkpoint.source import open_source
    from k3train.data.images.chat import ChatImages
    from k3train.objectives.rl import responses
    from k3train.objectives.rl.calls import on_leader
    from k3train.objectives.rl.environment import open_environment
    from k3train.objectives.rl.sampler import Sampler
    from k3train.objectives.rl.tasks import Task, check_frozen_model, read_harnesses
    from k3train.objectives.rl.teachers import FrozenModels
    from k3train.objectives.rl.workers import Workers
    from k3train.runtime import hosts

    cfg = RlConfig(timeout=args.timeout, sandbox=args.sandbox or RlConfig.sandbox)
    with hosts.sync_errors():
        tokenizer, environment = arguments.read_tokenizer(args), open_environment(args.environment)
        environment = dataclasses.replace(environment, max_turns=args.max_turns or environment.max_turns)
        args.seq_len = args.seq_len or (_WORLD_TOKENS if environment.has_world else _PLAIN_TOKENS)
        args.batch_size, vision = args.batch_size or 64, open_source(args.src).model_config().vision
        task = Task(
            environment,
            tokenizer,
            not args.no_thinking,
            args.effort,
            args.teacher,
            harnesses=read_harnesses(environment, args.harness or (), args.timeout),
            images=ChatImages(tokenizer, vision, args.seq_len) if vision else None,
        )
        if not task.environment.problems["test"]:
            raise InputError(f"{task.environment.path}: problems('test') gives none.")
        task.check(args.seq_len, "--seq-len")
        if args.teacher:
            check_frozen_model("--teacher", args.teacher, tokenizer)
    model = arguments.read_weights(args)
    with contextlib.closing(Workers(args.workers or cfg.workers, cfg.timeout)) as workers:
        sampler = Sampler(
            cfg, tokenizer, args.batch_size, args.seq_len, functools.partial(on_leader, workers)
        )
        groups = responses.try_out(
            sampler, model, task, args.limit, args.samples, args.temperature, args.seed
        )
    found = {"responses": len(groups) * args.samples, **responses.figures(groups)}
    if found["failed_rollouts"] == found["responses"]:
        raise K3Error(f"Every rollout failed. The last: {sampler.calls.last_failure}")
    if args.teacher:
        scores = responses.teacher_scores(
            groups, FrozenModels(model, False).fetch, args.seq_len, args.batch_size
        )
        found["teacher_kl"] = responses.kl_to_teacher(groups, scores)
    shown = [(group, rollout) for group in groups for rollout in group.rollouts][: args.show or 0]
    found["shown"] = [
        {
            "prompt": group.problem.get("prompt"),
            "text": "\n".join(
                tokenizer.decode(context.ids[context.first_sampled :]) for context in x.contexts
            ),
            "status": x.status,
            "score": x.score,
        }
        for group, x in shown
    ]
    return found


def run(args: argparse.Namespace) -> None:
    arguments.check_processes(args)
    rollout_agents.check_arguments(args)
    if not 0 <= args.temperature < math.inf:
        raise InputError(f"--temperature: must be finite and at least 0, got {args.temperature}")
    if args.teacher and args.temperature != 1:
        raise InputError(
            "--teacher: the KL is estimated from samples at temperature 1. Leave --temperature out."
        )
    with contextlib.nullcontext(True) if args.src is None else arguments.processes(args) as leader:
        found = rollout_agents.try_out(args) if args.src is None else _try_out(args)
    if not leader:
        return None
    if args.json:
        return arguments.print_json(found)
    for each in found.pop("shown"):
        print(f"--- {each['prompt']!r}: {each['status']}, score {each['score']:g} ---\n{each['text']!r}")
    rows = [(name.replace("_", " "), f"{x:,.4g}") for name, x in found.items() if x is not None]
    return arguments.print_table((args.environment, ""), rows)
