"""Plays an episode with any policy, or with the world's solver, and keeps its contexts."""

import dataclasses
import random
import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from k3train.errors import K3Error
from k3train.objectives.rl.workers import Call, Workers

Json = dict[str, Any]


class NoReply(Exception):
    """It ends the episode, as `unfinished`, `malformed` or `failed`."""

    def __init__(self, status: str, cause: str, tokens: int = 0) -> None:
        super().__init__(cause)
        self.status, self.tokens = status, tokens


class Reply(NamedTuple):
    message: Json
    tokens: int = 0


@dataclasses.dataclass
class Context:
    tools: list[Json]
    messages: list[Json]
    opening: int
    """How many of the messages it began with. Replies among those were sampled in another."""

    def record(self) -> Json | None:
        """A conversation to fine-tune on, up to its last reply."""
        replies = [
            at for at, x in enumerate(self.messages) if x["role"] == "assistant" and at >= self.opening
        ]
        if not replies:
            return None
        messages = [
            x | {"weight": 0} if x["role"] == "assistant" and at < self.opening else x
            for at, x in enumerate(self.messages[: replies[-1] + 1])
        ]
        return {
            "messages": messages,
            "tools": self.tools,
            "thinking": any(x.get("reasoning_content") for x in messages),
        }


Policy = Callable[[Context, int], Reply]
"""From a context and a seed."""


@dataclasses.dataclass
class Trajectory:
    problem: Json
    harness: str
    contexts: list[Context] = dataclasses.field(default_factory=list)
    status: str = "unfinished"
    cause: str = "It ran out of turns."
    answer: str | None = None
    score: float = 0.0
    tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Player:
    """With no `policy`, the solver plays."""

    workers: Workers
    path: str
    """The environment's file."""
    harnesses: dict[str, list[Json]]
    backend: str
    max_turns: int
    policy: Policy | None = None
    sandbox_seconds: float = 0.0
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    """Ends every episode after its present turn."""

    def _step(self, name: str, *arguments: Any) -> Any:
        result = self.workers.call(Call(self.path, f"episode.{name}", list(arguments), self.sandbox_seconds))
        if result.is_fatal:
            raise K3Error(str(result.error))
        if result.error:
            raise NoReply("failed", result.error)
        return result.value

    def _turns(self, found: Trajectory, step: Json, seed: str) -> None:
        """`step` is kept up to date."""
        results: list[Any] = []
        for number in range(self.max_turns):
            if self.stop.is_set():
                return
            if "tools" in (turn := step["turn"]):
                found.contexts.append(Context(turn["tools"], [], len(turn["messages"])))
            (context := found.contexts[turn["context"]]).messages.extend(turn["messages"])
            if self.policy:
                reply = self.policy(context, zlib.crc32(f"{seed} {number}".encode()) >> 1)
            else:
                reply = Reply(self._step("solve", found.problem, step["state"], results))
            context.messages.append(reply.message)
            found.tokens += reply.tokens
            step |= self._step("advance", found.problem, step["state"], reply.message)
            if step["status"] != "running":
                found.status, found.cause = step["status"], step.get("cause", "")
                found.answer = reply.message["content"] if found.status == "answered" else None
                return
            results += step["results"]

    def play(self, problem: Json, group: str, sample: int = 0) -> Trajectory:
        """The samples of a `group` have one harness, which its name draws."""
        names, step = list(self.harnesses), None
        found = Trajectory(problem, names[random.Random(group).randrange(len(names))])
        try:
            step = self._step("begin", problem, self.harnesses[found.harness], self.backend)
            self._turns(found, step, f"{group} {sample}")
        except NoReply as error:
            found.status, found.cause, found.tokens = error.status, str(error), found.tokens + error.tokens
        finally:
            try:
                found.score = self._step("finish", problem, step["state"], found.answer) if step else 0.0
            except NoReply as error:
                found.status, found.cause = "failed", str(error)
        return found
