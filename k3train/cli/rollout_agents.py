"""`rollout --endpoint` and `--solver`: episodes under a harness, with no model of this process's own."""

import argparse
import concurrent.futures
import contextlib
import json
import pathlib
import statistics
from typing import TYPE_CHECKING, Any

from k3train.cli import arguments
from k3train.config.posttrain import RlConfig
from k3train.console import console, log
from k3train.errors import InputError, K3Error

if TYPE_CHECKING:
    from k3train.agents.playing import Player, Trajectory
    from k3train.objectives.rl.environment import Environment

_OWN = ("model", "split", "out", "min_score", "max_tokens")
_OF_SRC = (
    "teacher",
    "tokenizer",
    "mesh",
    "cpu_devices",
    "coordinator",
    "distributed",
    "seq_len",
    "batch_size",
)
_ON_THE_PAGE, _FAILURES_SHOWN = 200, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = arguments.positive
    parser.add_argument(
        "--harness",
        action="append",
        metavar="H",
        help="a shipped one or a YAML file; repeat it to draw from several",
    )
    parser.add_argument("--sandbox", choices=("bubblewrap", "e2b"), help="default: bubblewrap")
    parser.add_argument("--workers", type=count, metavar="N", help="processes for tools (default: 2)")
    add = parser.add_argument_group("in place of SRC").add_argument
    add("--endpoint", metavar="URL", help="as OpenAI's client takes it; any key is in OPENAI_API_KEY")
    add("--model", metavar="NAME", help="at that endpoint")
    add("--solver", action="store_true", help="the environment's own scripted solver")
    add("--split", choices=("train", "test"), help="default: test, or with --out train")
    add("--out", metavar="FILE", help="JSON Lines to fine-tune on; a page goes beside it, as .html")
    add("--min-score", type=float, metavar="X", help="of an episode that is written to --out")
    add("--max-tokens", type=count, metavar="N", help="of each reply (default: the endpoint's)")


def check_arguments(args: argparse.Namespace) -> None:
    if [args.src is not None, args.endpoint is not None, args.solver].count(True) != 1:
        raise InputError("give one of SRC, --endpoint URL and --solver")
    idle = (
        _OWN
        if args.src is not None
        else _OF_SRC + ("model", "max_tokens", "effort", "no_thinking") * args.solver
    )
    if given := [name for name in idle if getattr(args, name) not in (None, False, {})]:
        way = "SRC" if args.src is not None else "--solver" if args.solver else "--endpoint"
        raise InputError(f"--{given[0].replace('_', '-')}: has no effect with {way}")
    if args.endpoint is not None and not (args.model and args.endpoint.startswith(("http://", "https://"))):
        raise InputError("--endpoint: must be a URL such as http://127.0.0.1:8000/v1, and needs --model NAME")
    if args.min_score is not None and not (args.out and 0 <= args.min_score <= 1):
        raise InputError("--min-score: must be from 0 to 1, and needs --out")
    if args.out and (path := pathlib.Path(args.out)).suffix != ".jsonl":
        raise InputError("--out: must end in .jsonl")
    if args.out and (taken := [x for x in (path, path.with_suffix(".html")) if x.exists()]):
        raise InputError(f"--out: {taken[0]} is there already. Choose another name.")


def _player(args: argparse.Namespace, environment: "Environment") -> "Player":
    from k3train.agents.harness.assembly import VARIED, read_harness
    from k3train.agents.playing import Player
    from k3train.objectives.rl.workers import Workers

    policy, names = None, args.harness or (VARIED if environment.has_world else ["plain"])
    if not environment.verifies:
        raise InputError(f"{environment.path} has only a judge, so an episode by itself has no score.")
    if args.endpoint:
        from k3train.agents.endpoint import Endpoint

        how = {"temperature": args.temperature, "max_completion_tokens": args.max_tokens}
        policy = Endpoint(
            args.endpoint, args.model, reasoning_effort="none" if args.no_thinking else args.effort, **how
        )
    harnesses, workers = (
        {name: read_harness(name) for name in names},
        Workers(args.workers or 2, args.timeout),
    )
    turns = args.max_turns or environment.max_turns or RlConfig.max_turns
    backend, seconds = args.sandbox or RlConfig.sandbox, environment.sandbox_seconds
    return Player(workers, str(environment.path), harnesses, backend, turns, policy, seconds)


def _write(path: pathlib.Path, number: int, found: "Trajectory") -> None:
    about = {"episode": number, "score": found.score, "status": found.status, "harness": found.harness}
    records = [record | about for context in found.contexts if (record := context.record())]
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def _play_all(args: argparse.Namespace, player: "Player", problems: dict[int, Any]) -> tuple[dict, list]:
    """The figures, and the first trajectories. Each is written as soon as those before it are."""
    from rich.progress import track

    plays = [(x, f"{args.seed} {at}", sample) for at, x in problems.items() for sample in range(args.samples)]
    threads = concurrent.futures.ThreadPoolExecutor(4 * (args.workers or 2))
    kept, failures, outcomes = list["Trajectory"](), list[str](), list[tuple[float, int, bool]]()
    with contextlib.closing(player.workers), contextlib.ExitStack() as stack:
        stack.callback(threads.shutdown, cancel_futures=True)
        stack.callback(player.stop.set)
        played = threads.map(lambda play: player.play(*play), plays)
        for number, found in enumerate(track(played, "Episodes", len(plays), console=console), 1):
            kept += [found] * (len(kept) < max(_ON_THE_PAGE, args.show or 0))
            if found.status == "failed":
                failures.append(found.cause)
                if len(failures) <= _FAILURES_SHOWN:
                    log.warning(f"Episode {number} failed: {found.cause}")
                continue
            outcomes.append((found.score, found.tokens, found.status != "answered"))
            if args.out and found.score >= (args.min_score or 0):
                _write(pathlib.Path(args.out), number, found)
    if not outcomes:
        raise K3Error(f"Every episode failed. The last: {failures[-1]}")
    means = map(statistics.fmean, zip(*outcomes, strict=True))
    figures = dict(zip(("reward", "response_length", "unanswered"), means, strict=True))
    return {"responses": len(plays), **figures, "failed_rollouts": len(failures)}, kept


def try_out(args: argparse.Namespace) -> dict[str, Any]:
    from k3train.agents import page
    from k3train.agents.harness.context import transcript
    from k3train.objectives.rl.environment import open_environment, spread

    environment, split = open_environment(args.environment), args.split or ("train" if args.out else "test")
    if not (problems := environment.held_out if split == "test" else environment.problems["train"]):
        raise InputError(f"{environment.path}: problems('test') gives none.")
    player = _player(args, environment)
    if args.out:
        try:
            pathlib.Path(args.out).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(args.out).touch()
        except OSError as error:
            raise InputError(f"--out: {args.out} cannot be written: {error.strerror}") from error
    try:
        figures, kept = _play_all(
            args, player, {at: problems[at] for at in spread(len(problems), args.limit)}
        )
    except BaseException:
        if args.out and not pathlib.Path(args.out).stat().st_size:
            pathlib.Path(args.out).unlink()
        raise
    if args.out:
        title = f"{args.model or 'The solver'} in {args.environment}, {split} split"
        (drawn := pathlib.Path(args.out).with_suffix(".html")).write_text(
            page.draw(title, figures, kept), "utf-8", "replace"
        )
        log.info(
            f"Episodes of the {split} split are in {args.out}, and the first {len(kept)} are drawn in "
            f"{drawn}."
        )
    texts = ("\n".join(transcript(x.messages[x.opening :]) for x in each.contexts) for each in kept)
    shown = [
        {"prompt": each.problem.get("prompt"), "text": text, "status": each.status, "score": each.score}
        for each, text in zip(kept[: args.show or 0], texts, strict=False)
    ]
    return figures | {"shown": shown}
