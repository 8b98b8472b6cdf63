"""`generate --chat`: the thinking goes to standard error, and the answer and its calls to standard output."""

import argparse
import io
import json
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.tokenizers.base import Tokenizer

# From prompts' ids to their new ids a step at a time, as `inference.generation.stream` gives them.
Sampler = Callable[[list[list[int]]], Iterable[list[int | None]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--chat", action="store_true", help="answer --prompt as a user's turn, or else each line of input")
    add("--system", metavar="TEXT", help="the system message")
    add("--effort", choices=("low", "medium", "high", "max"), help="how much to think")
    add("--no-thinking", action="store_true", help="answer at once")
    add("--messages", metavar="FILE", help="the conversation so far, with any tools, as one JSON record")


def check_arguments(args: argparse.Namespace) -> None:
    given = [name for name in ("system", "effort", "no_thinking", "messages") if getattr(args, name)]
    if given and not args.chat:
        raise InputError(f"--{given[0].replace('_', '-')}: needs --chat")
    if not args.chat and not args.prompt:
        raise InputError("give --prompt TEXT, or --chat to talk turn by turn")
    if args.effort and args.no_thinking:
        raise InputError("give either --effort or --no-thinking")


def show(text: str, aside: bool = False) -> None:
    file = sys.stderr if aside else sys.stdout
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


def _read_record(path: str) -> Any:
    from k3train.data.formats.chat_records import read_records
    from k3train.data.formats.files import find_files
    from k3train.data.formats.records import BadRecord

    values = []
    for file in find_files([path]):
        for record in read_records(file):
            if isinstance(record, BadRecord):
                raise InputError(f"--messages: {record.message(file.path)}")
            values.append(record.value)
    if values and all(isinstance(value, dict) and value.keys() & {"role", "from"} for value in values):
        return {"messages": values}
    if len(values) != 1:
        raise InputError(f"--messages: {path} holds {len(values)} records. Give one conversation.")
    return values[0]


def read_opening(args: argparse.Namespace, tokenizer: "Tokenizer") -> dict[str, Any]:
    """What precedes the first prompt, as arguments of `xtml.render`. Flags override the file."""
    from k3train.chat import xtml
    from k3train.data.formats.chat_records import read_conversation

    try:
        opening = read_conversation(
            {"messages": []} if args.messages is None else _read_record(args.messages)
        )
        xtml.render(tokenizer, **opening)
    except xtml.Malformed as error:
        raise InputError(f"--messages: {args.messages}: {error}.") from None
    if args.system is not None:
        rest = [message for i, message in enumerate(opening["messages"]) if i or message["role"] != "system"]
        opening["messages"] = [{"role": "system", "content": args.system}, *rest]
    if args.effort or args.no_thinking:
        opening |= {"thinking": not args.no_thinking, "effort": args.effort}
    return opening


def _reply(
    tokenizer: "Tokenizer", ids: Iterable[int], thinking: bool, most: int, shown: bool
) -> dict[str, Any]:
    """Shows a reply as its ids come, and returns its fields for --json."""
    from k3train.chat.reply_stream import ReplyStream

    reply, line_is_open = ReplyStream(tokenizer, thinking), False
    for part, text, ends in reply.read(ids):
        if shown and (text or line_is_open):
            label = "thinking: " * (part == "think" and not line_is_open)
            show(label + text + "\n" * ends, aside=part == "think")
            line_is_open = not ends
    message, error = reply.message()
    problem = error and (
        f"cut off at --max-tokens {most}" if len(reply.ids) == most else f"malformed: {error}"
    )
    if shown:
        for call in message["tool_calls"]:
            show(f"call: {json.dumps(call['function'], ensure_ascii=False)}\n")
        if problem:
            log.warning(f"The reply is {problem}. --json gives all its tokens.")
    return {"text": tokenizer.decode(reply.ids), "ids": reply.ids, "message": message, "problem": problem}


def _ask(label: str) -> str | None:
    """The next line that is not blank, which process 0 reads for all. None at the end of the input."""
    from k3train.runtime import hosts

    line = "\n" * hosts.is_leader()
    while line.isspace():
        if sys.stdin.isatty():
            show(f"{label}> ", aside=True)
        line = sys.stdin.readline()
    return hosts.gather(line)[0].rstrip("\r\n") or None


def _next_turns(messages: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """A result for each call that waits for one, or else the user's turn."""
    calls = messages[-1].get("tool_calls", []) if messages else []
    turns = [{"role": "tool", "name": call["function"]["name"]} for call in calls] or [{"role": "user"}]
    for turn in turns:
        if (line := _ask(turn.get("name", "you"))) is None:
            return None
        turn["content"] = line
    return turns


def talk(args: argparse.Namespace, tokenizer: "Tokenizer", opening: dict[str, Any], sampler: Sampler) -> None:
    from k3train.chat.xtml import render
    from k3train.runtime import hosts

    shown, samples, options = hosts.is_leader() and not args.json, [], dict(opening)
    messages = list(options.pop("messages"))

    def answer(histories: list[list[dict[str, Any]]]) -> None:
        prompts = [render(tokenizer, each, prefix=True, **options).ids for each in histories]
        steps = sampler([ids.tolist() for ids in prompts])
        steps = list(steps) if len(histories) > 1 else steps
        for row, history in enumerate(histories):
            show("---\n" * (shown and row > 0))
            ids = (token for step in steps if (token := step[row]) is not None)
            reply = _reply(tokenizer, ids, opening["thinking"], args.max_tokens, shown)
            samples.append({"prompt": history[-1]["content"], **reply})

    if args.prompt:
        answer([[*messages, {"role": "user", "content": text}] for text in args.prompt])
    elif messages and messages[-1]["role"] in ("user", "tool"):
        answer([messages])
    else:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        while turns := _next_turns(messages):
            answer([messages + turns])
            messages += [*turns, samples[-1]["message"]]
    if args.json and hosts.is_leader():
        arguments.print_json({"samples": samples})
