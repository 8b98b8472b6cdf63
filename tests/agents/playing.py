"""Plays episodes in this process, through JSON as workers do."""

import json

from k3train.agents import steps
from k3train.agents.harness.assembly import read_harness
from k3train.agents.playing import Player, Reply
from k3train.config import code
from k3train.objectives.rl.environment import find
from k3train.objectives.rl.workers import Result


class Here:
    """In place of `Workers`. Errors pass through."""

    def call(self, call):
        step, arguments = (
            getattr(steps, call.function.removeprefix("episode.")),
            json.loads(json.dumps(call.arguments)),
        )
        return Result(json.loads(json.dumps(step(code.import_file(call.path), *arguments))))


def reply(said):
    """From an answer, a call or a list of calls."""
    calls = [] if isinstance(said, str) else [said] if isinstance(said, tuple) else said
    functions = [{"type": "function", "function": {"name": name, "arguments": x}} for name, x in calls]
    return {
        "role": "assistant",
        "reasoning_content": "",
        "content": "" if calls else said,
        "tool_calls": functions,
    }


def play(environment, problem, script=None, harness="plain", backend="bubblewrap"):
    """With no script, the solver plays. What each reply followed is kept in `seen`."""
    seen, lines = [], iter(script or ())

    def policy(context, seed):
        seen.append(json.loads(json.dumps(context.messages)))
        return Reply(reply(next(lines, "Done.")))

    modules = {"it": read_harness(harness) if isinstance(harness, str) else harness}
    found = Player(
        Here(), str(find(str(environment))), modules, backend, 99, None if script is None else policy
    ).play(problem, "")
    found.seen, found.results = (
        seen,
        [x["content"] for c in found.contexts for x in c.messages[c.opening :] if x["role"] == "tool"],
    )
    return found
