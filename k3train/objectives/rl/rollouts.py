"""A response and its group, as far as they have got."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, Literal

from k3train.chat import xtml
from k3train.data.batch import Picture, Placed
from k3train.data.images.chat import ChatImages
from k3train.objectives.rl.environment import Problem
from k3train.objectives.rl.tasks import Shown, Task
from k3train.objectives.rl.workers import Call


@dataclasses.dataclass
class Context:
    """What the model sees at once. It only grows, so each token is trained on as it was sampled."""

    ids: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float | None] = dataclasses.field(default_factory=list)
    """Of each id when it was sampled; None for those that the model was shown."""
    turn_start: int = 0
    images: list[Placed] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.images, self._pictures = [Placed(*x) for x in self.images], list[Picture]()

    @property
    def first_sampled(self) -> int:
        return next((at for at, x in enumerate(self.log_probs) if x is not None), len(self.ids))

    def show(self, shown: Shown) -> None:
        self.images += [Placed(len(self.ids) + start, url) for start, url in shown.images]
        self.extend(shown.ids, [None] * len(shown.ids))
        self.turn_start = len(self.ids)

    def extend(self, ids: list[int], log_probs: Sequence[float | None]) -> None:
        self.ids += ids
        self.log_probs += log_probs

    def pictures(self, reader: ChatImages | None) -> list[Picture]:
        """Each is decoded once."""
        if reader:
            self._pictures += map(reader.picture, self.images[len(self._pictures) :])
        return self._pictures


@dataclasses.dataclass
class Rollout:
    """One response. All of it is JSON, as a checkpoint holds those that are not yet trained on."""

    key: int
    """Fixes its random draws."""
    contexts: list[Context] = dataclasses.field(default_factory=list)
    """They share one row. There are none until it has begun."""
    at: int = 0
    """The context of the next reply."""
    replies: list[xtml.Message] = dataclasses.field(default_factory=list)
    """The assistant's messages so far; and with no harness, the tools' results."""
    thinking: int = 0
    status: Literal["running", "answered", "unfinished", "malformed", "stopped", "failed"] = "running"
    score: float = 0.0
    """The verifier's. A response that gives no answer keeps 0."""
    episode: dict[str, Any] | None = None
    """Under a harness, its state with the world's and the sandbox, until it has been scored."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Rollout":
        return dataclasses.replace(cls(**saved), contexts=[Context(**x) for x in saved["contexts"]])

    @property
    def size(self) -> int:
        return sum(len(context.ids) for context in self.contexts)

    @property
    def length(self) -> int:
        return self.size - sum(context.log_probs.count(None) for context in self.contexts)

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.replies)

    @property
    def answer(self) -> str | None:
        return self.replies[-1]["content"] if self.status == "answered" else None


@dataclasses.dataclass
class Group:
    """The responses to one prompt."""

    task: Task
    problem: Problem
    rollouts: list[Rollout]
    harness: str | None = None

    @classmethod
    def begin(cls, task: Task, problem: Problem, size: int, purpose: str, *seed: object) -> "Group":
        """The harness follows from `seed` alone, so the reference model has the policy's."""
        keys = (zlib.crc32(repr((purpose, *seed, i)).encode()) for i in range(size))
        return cls(task, problem, list(map(Rollout, keys)), task.draw_harness(*seed))

    @functools.cached_property
    def prompt(self) -> Shown:
        """With no harness."""
        return self.task.prompt(self.problem)

    @property
    def done(self) -> bool:
        return all(rollout.status != "running" for rollout in self.rollouts)

    def call(self, function: str, *arguments: Any) -> Call:
        own = self.task.environment
        return Call(str(own.path), function, [self.problem, *arguments], own.sandbox_seconds)
