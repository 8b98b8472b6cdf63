"""Samples responses, turn by turn with their tools, and has them scored."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from k3train.chat import xtml
from k3train.config.posttrain import RlConfig
from k3train.errors import NotFinite
from k3train.execution.model import Model
from k3train.inference.engine import Engine
from k3train.inference.request import Image, Request, SamplingParams
from k3train.inference.sizes import rollout_sizes
from k3train.objectives.rl.calls import Calls, Pending
from k3train.objectives.rl.rollouts import Group, Rollout
from k3train.objectives.rl.turns import Turns
from k3train.objectives.rl.workers import Call
from k3train.tokenizers.base import Tokenizer

Member = tuple[Group, Rollout]
Pair = tuple[int, int]
# Results join at multiples of this many steps, so that they share passes of prefill.
_JOIN_EVERY = 8


class _Wave(NamedTuple):
    """Calls that were started together."""

    due: int
    members: list[tuple[Member, int]]
    """With how many of the calls are each one's."""
    pending: Pending


class Sampler:
    """Decoding goes on while tools run.

    Their results join after `rl.tool_steps` steps, or once nothing else decodes, however long they took. So
    all hosts, and a resumed run, sample alike.
    """

    def __init__(
        self,
        cfg: RlConfig,
        tokenizer: Tokenizer,
        rows: int,
        seq_len: int,
        start_calls: Callable[[Sequence[Call]], Pending],
    ) -> None:
        self.cfg, self._tokenizer, self._seq_len = cfg, tokenizer, seq_len
        self.engine = Engine(rollout_sizes(cfg, rows, seq_len, tokenizer.vocab_size))
        self.calls = Calls(start_calls)
        self._turns, self._stop_ids = Turns(cfg, seq_len, self.calls), [xtml.marks_of(tokenizer).end]
        self._waves: collections.deque[_Wave] = collections.deque()
        self._running: dict[Request, Member] = {}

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
        self._running, clock = {}, 0
        ready = [(group, x) for group in groups for x in group.rollouts if x.status == "running"]
        self._call([member for member in ready if not member[1].contexts], clock)
        self._submit([member for member in ready if member[1].contexts], temperature)
        try:
            while sum(group.done for group in groups) < needed:
                if self._waves and (not self._running or self._waves[0].due <= clock):
                    clock = max(clock, self._waves[0].due)
                    self._submit(self._join(clock), temperature)
                    continue
                ended: dict[Request, Member] = {}
                while not ended and not (self._waves and self._waves[0].due <= clock):
                    ended = {x: self._running.pop(x) for x in self.engine.step() if x.done}
                    clock += 1
                replied = [member for request, member in ended.items() if self._reply(request, *member)]
                self._call(replied, _JOIN_EVERY * math.ceil((clock + self.cfg.tool_steps) / _JOIN_EVERY))
        except NotFinite:
            self._join(math.inf)
            raise
        self._join(math.inf)
        for request, (_, rollout) in self._running.items():
            rollout.contexts[rollout.at].extend(request.ids, request.log_probs)
        self.engine.unload()

    def _call(self, members: Sequence[Member], due: int) -> None:
        wanted = [(member, calls) for member in members if (calls := self._turns.calls_for(*member))]
        if wanted:
            pending = self.calls.start([call for _, calls in wanted for call in calls])
            self._waves.append(_Wave(due, [(member, len(calls)) for member, calls in wanted], pending))

    def _join(self, clock: float) -> list[Member]:
        joined = []
        while self._waves and self._waves[0].due <= clock:
            wave = self._waves.popleft()
            results = iter(wave.pending())
            for member, count in wave.members:
                self._turns.take(*member, list(itertools.islice(results, count)))
                joined.append(member)
        return joined

    def _submit(self, members: Iterable[Member], temperature: float) -> None:
        for group, rollout in (member for member in members if member[1].status == "running"):
            room = self._seq_len - rollout.size
            if self.cfg.max_tokens:
                room = min(room, self.cfg.max_tokens - rollout.length)
            if room <= 0:
                rollout.status = "unfinished"
                continue
            # Positions recur in other contexts, which must not repeat the draws that were made there.
            params = SamplingParams(room, temperature, 1.0, rollout.key, self._stop_ids, index=rollout.at - 1)
            context = rollout.contexts[rollout.at]
            images = list(map(Image.of, context.pictures(group.task.images)))
            self._running[self.engine.submit(context.ids, params, images)] = group, rollout

    def _reply(self, request: Request, group: Group, rollout: Rollout) -> bool:
        """Returns whether what was sampled is a whole reply."""
        (context := rollout.contexts[rollout.at]).extend(request.ids, request.log_probs)
        turn, thinking = context.ids[context.turn_start :], group.task.thinking
        rollout.thinking += xtml.thinking_tokens(self._tokenizer, turn) if thinking else 0
        try:
            rollout.replies.append(xtml.parse_reply(self._tokenizer, turn, thinking=thinking))
        except xtml.Malformed:
            rollout.status = "malformed" if request.stopped else "unfinished"
        return rollout.status == "running"

    def judge(
        self, groups: Sequence[Group], pairs: Sequence[Sequence[Pair]]
    ) -> list[dict[Pair, float | None]]:
        """Each group's verdicts, with None for one that failed. It comes before `verify`."""
        verdicts: list[dict[Pair, float | None]] = [{} for _ in groups]
        left = [(at, pair) for at, own in enumerate(pairs) for pair in own]
        while left:
            now, busy = [], set[tuple[int, int]]()
            for at, pair in left:  # A sandbox can be in one worker at a time.
                if busy.isdisjoint(used := {(at, x) for x in pair if groups[at].harness}):
                    now.append((at, pair))
                    busy |= used
            sides = [[groups[at].rollouts[x] for x in pair] for at, pair in now]
            calls = [_judgement(groups[at], own) for (at, _), own in zip(now, sides, strict=True)]
            for (at, pair), own, (found, *_) in zip(now, sides, self.calls.run(calls), strict=True):
                if groups[at].harness and found:
                    found, own[0].episode, own[1].episode = found
                verdicts[at][pair] = found
            left = [(at, pair) for at, pair in left if pair not in verdicts[at]]
        return verdicts

    def verify(self, groups: Sequence[Group], scoring: bool = True) -> None:
        """Scores the answers of finished groups, and ends their episodes. Without `scoring`, only that."""
        wanted = [
            (x, call) for group in groups for x in group.rollouts if (call := ending(group, x, scoring))
        ]
        for (rollout, _), result in zip(wanted, self.calls.run([call for _, call in wanted]), strict=True):
            rollout.episode, rollout.score = None, result.value or 0.0
            if result.error:
                rollout.status = "failed"


def ending(group: Group, rollout: Rollout, scoring: bool) -> Call | None:
    if not (scoring and rollout.status == "answered" and group.task.environment.verifies):
        return group.call("episode.close", rollout.episode) if rollout.episode else None
    if group.harness:
        return group.call("episode.finish", rollout.episode, rollout.answer)
    return group.call("verify", rollout.replies)


def _judgement(group: Group, sides: Sequence[Rollout]) -> Call:
    if group.harness:
        return group.call("episode.judge", *([x.episode, x.answer] for x in sides))
    return group.call("judge", *(x.replies for x in sides))
