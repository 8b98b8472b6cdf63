"""Samples responses, turn by turn with their tools, and has them scored."""

import collections
import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

from k3train.chat import xtml
from k3train.config.posttrain import RlConfig
from k3train.console import log
from k3train.errors import K3Error
from k3train.execution.model import Model
from k3train.inference.engine import Engine
from k3train.inference.request import Request, SamplingParams
from k3train.inference.sizes import rollout_sizes
from k3train.objectives.rl.environment import Problem
from k3train.objectives.rl.tasks import Task
from k3train.objectives.rl.workers import Call, Result
from k3train.tokenizers.base import Tokenizer

_FAILURES_SHOWN = 10
# Failures in a row after which a function that has worked, or a tool, is taken to be broken.
_BROKEN_AFTER = 32


@dataclasses.dataclass
class Rollout:
    """One response. All of it is JSON, as a checkpoint holds those that are not yet trained on."""

    key: int
    """Fixes its random draws."""
    ids: list[int] = dataclasses.field(default_factory=list)
    """All that follows the prompt."""
    log_probs: list[float | None] = dataclasses.field(default_factory=list)
    """Of each id when it was sampled; None for a tool's result and the markup around it."""
    turn_start: int = 0
    replies: list[xtml.Message] = dataclasses.field(default_factory=list)
    """The assistant's messages and the tools' results, so far."""
    thinking: int = 0
    status: Literal["running", "answered", "unfinished", "malformed", "failed"] = "running"
    score: float = 0.0
    """The verifier's. A response that gives no answer keeps 0."""

    @property
    def length(self) -> int:
        return len(self.log_probs) - self.log_probs.count(None)


@dataclasses.dataclass
class Group:
    """The responses to one prompt."""

    task: Task
    problem: Problem
    rollouts: list[Rollout]

    def __post_init__(self) -> None:
        self.prompt = self.task.prompt(self.problem)

    @classmethod
    def begin(cls, task: Task, problem: Problem, size: int, *seed: object) -> "Group":
        return cls(task, problem, [Rollout(zlib.crc32(repr((*seed, i)).encode())) for i in range(size)])

    @property
    def done(self) -> bool:
        return all(rollout.status != "running" for rollout in self.rollouts)

    def call(self, function: str, *arguments: Any) -> Call:
        return Call(str(self.task.environment.path), function, [self.problem, *arguments])


class Sampler:
    """`run_calls` must give all hosts the same results."""

    def __init__(
        self,
        cfg: RlConfig,
        tokenizer: Tokenizer,
        rows: int,
        seq_len: int,
        run_calls: Callable[[Sequence[Call]], list[Result]],
    ) -> None:
        self.cfg, self._tokenizer, self._seq_len, self._run_calls = cfg, tokenizer, seq_len, run_calls
        self.engine = Engine(rollout_sizes(cfg, rows, seq_len, tokenizer.vocab_size))
        self._stop_ids = [xtml.marks_of(tokenizer).end]
        self.failures, self.last_failure = 0, ""
        self.is_resumed = False
        """Then a verifier or a judge has had its first trial."""
        self._streaks: collections.Counter[tuple[str, str]] = collections.Counter()
        self._working: set[tuple[str, str]] = set()

    def run_calls(self, calls: Sequence[Call]) -> list[Result]:
        results = self._run_calls(calls) if calls else []
        for error in (result.error for result in results if result.error):
            self._count_failure(error)
        self._refuse_broken(calls, results)
        return results

    def _count_failure(self, error: str) -> None:
        self.failures, self.last_failure = self.failures + 1, error
        if self.failures <= _FAILURES_SHOWN:
            log.warning(error + " Further failures are only counted." * (self.failures == _FAILURES_SHOWN))

    def _refuse_broken(self, calls: Sequence[Call], results: Sequence[Result]) -> None:
        """Else the responses that were never scored would be all that is learnt from."""
        errors: dict[tuple[str, str], list[str | None]] = collections.defaultdict(list)
        for call, result in zip(calls, results, strict=True):
            errors[call.path, call.function].append(result.error)
        for name, own in errors.items():
            if not all(own):
                self._streaks[name] = 0
                self._working.add(name)
                continue
            self._streaks[name] += len(own)
            # A tool may rightly raise on all that an untrained model asks of it at first.
            is_untried = not (self.is_resumed or name in self._working or name[1] == "run_tool")
            if is_untried or self._streaks[name] >= _BROKEN_AFTER:
                raise K3Error(
                    f"Every one of {self._streaks[name]} calls of {name[1]} failed. The last: {own[-1]}"
                )

    def sample(
        self,
        model: Model,
        groups: Sequence[Group],
        needed: int,
        temperature: float = 1.0,
        lent_bytes: int = 0,
    ) -> None:
        """Goes on with `groups`, earliest first, until `needed` of them are done. The rest are paused."""
        self.engine.load(model, lent_bytes)
        ready = [(group, x) for group in groups for x in group.rollouts if x.status == "running"]
        running: dict[Request, tuple[Group, Rollout]] = {}
        while True:
            for group, rollout in ready:
                if (room := self._room(group, rollout)) > 0:
                    params = SamplingParams(room, temperature, seed=rollout.key, stop_ids=self._stop_ids)
                    running[self.engine.submit(group.prompt + rollout.ids, params)] = group, rollout
                else:
                    rollout.status = "unfinished"
            if sum(group.done for group in groups) >= needed:
                break
            ended: dict[Request, tuple[Group, Rollout]] = {}
            while running and not ended:
                ended = {request: running.pop(request) for request in self.engine.step() if request.done}
            for request, pair in ended.items():
                self._end_turn(request, *pair)
            self._use_tools([pair for pair in ended.values() if pair[1].status == "running"])
            ready = [pair for pair in ended.values() if pair[1].status == "running"]
        for request, (_, rollout) in running.items():
            _extend(rollout, request.ids, request.log_probs)
        self.engine.unload()

    def _room(self, group: Group, rollout: Rollout) -> int:
        room = self._seq_len - len(group.prompt) - len(rollout.ids)
        return min(room, self.cfg.max_tokens - rollout.length) if self.cfg.max_tokens else room

    def _end_turn(self, request: Request, group: Group, rollout: Rollout) -> None:
        """Leaves the rollout running only if it calls tools."""
        _extend(rollout, request.ids, request.log_probs)
        turn, thinking = rollout.ids[rollout.turn_start :], group.task.thinking
        rollout.thinking += xtml.thinking_tokens(self._tokenizer, turn) if thinking else 0
        try:
            rollout.replies.append(reply := xtml.parse_reply(self._tokenizer, turn, thinking=thinking))
        except xtml.Malformed:
            rollout.status = "malformed" if request.stopped else "unfinished"
            return
        declared = [tool.get("function", tool).get("name") for tool in group.task.environment.tools]
        if not reply["tool_calls"]:
            rollout.status = "answered"
        elif any(call["function"]["name"] not in declared for call in reply["tool_calls"]):
            rollout.status = "malformed"
        elif sum(message["role"] == "assistant" for message in rollout.replies) >= self.cfg.max_turns:
            rollout.status = "unfinished"

    def _use_tools(self, calling: list[tuple[Group, Rollout]]) -> None:
        wanted = [[call["function"] for call in rollout.replies[-1]["tool_calls"]] for _, rollout in calling]
        calls = [
            group.call("run_tool", rollout.replies, function["name"], function["arguments"])
            for (group, rollout), functions in zip(calling, wanted, strict=True)
            for function in functions
        ]
        results = iter(self.run_calls(calls))
        for (group, rollout), functions in zip(calling, wanted, strict=True):
            own = [(function["name"], next(results)) for function in functions]
            if any(result.error for _, result in own):
                rollout.status = "failed"
                continue
            messages = [{"role": "tool", "name": name, "content": result.value} for name, result in own]
            try:
                ids = xtml.render_turns(self._tokenizer, messages, thinking=group.task.thinking).tolist()
            except xtml.Malformed as error:  # It has a character that the tokenizer would drop.
                self._count_failure(f"A tool's result cannot be shown to the model: {error}")
                rollout.status = "failed"
                continue
            if len(group.prompt) + len(rollout.ids) + len(ids) >= self._seq_len:
                rollout.status = "unfinished"
                continue
            _extend(rollout, ids, [None] * len(ids))
            rollout.replies, rollout.turn_start = rollout.replies + messages, len(rollout.ids)

    def verify(self, groups: Sequence[Group]) -> None:
        """Scores the answers of finished groups."""
        answers = [
            (group, rollout)
            for group in groups
            for rollout in group.rollouts
            if rollout.status == "answered" and group.task.environment.verifies
        ]
        results = self.run_calls([group.call("verify", rollout.replies) for group, rollout in answers])
        for (_, rollout), result in zip(answers, results, strict=True):
            rollout.status, rollout.score = ("failed", 0.0) if result.error else ("answered", result.value)


def _extend(rollout: Rollout, ids: list[int], log_probs: Sequence[float | None]) -> None:
    rollout.ids += ids
    rollout.log_probs += log_probs
