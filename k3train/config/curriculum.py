"""The `stages` and `cooldown` keys, and the steps that each stage takes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from k3train.config.data import SourceConfig
from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.fields import key
from k3train.config.run import TrainConfig


@dataclasses.dataclass(frozen=True)
class StageConfig:
    """One stage of a curriculum. What it leaves unset is as in the rest of the config."""

    steps: int | None = key(None, "How long it lasts.", least=1)
    tokens: float | None = key(None, "The same in tokens, rounded up to whole steps.", above=0)
    share: float | None = key(
        None,
        "Stages with neither divide the rest of the run in these proportions: of its steps, or of its tokens "
        "if `train.tokens` is set. Unset: 1.",
        above=0,
    )
    seq_len: int | None = key(None, "Replaces `train.seq_len`.", least=2)
    batch_size: int | None = key(None, "Replaces `train.batch_size`.", least=1)
    batch_tokens: int | None = key(None, "Replaces `train.batch_tokens`.", least=2)
    microbatches: int | None = key(None, "Replaces `train.microbatches`.", least=1)
    sources: tuple[SourceConfig, ...] = key((), "Replaces `data.path` and `data.sources`.")
    mesh: MeshConfig | None = key(None, "Replaces the whole `mesh` section.")
    compute: ComputeConfig | None = key(None, "Replaces the whole `compute` section.")

    def applied_to(self, train: TrainConfig) -> TrainConfig:
        given = {name: getattr(self, name) for name in ("seq_len", "batch_size", "microbatches")}
        own = dataclasses.replace(train, **{name: size for name, size in given.items() if size})
        tokens = None if self.batch_size else self.batch_tokens or train.batch_tokens
        return dataclasses.replace(own, batch_tokens=tokens).resolved()


@dataclasses.dataclass(frozen=True)
class CooldownConfig:
    """Leaves the schedule at any step: the rate falls linearly to its final value, and the run ends."""

    steps: int | None = key(None, "How long it lasts. With neither this nor `tokens`, none.", least=1)
    tokens: float | None = key(None, "The same in tokens, rounded up to whole steps.", above=0)
    start_step: int | None = key(None, "The last step before it. Unset: that of `--branch-from`.", least=1)

    @property
    def wanted(self) -> bool:
        return bool(self.steps or self.tokens)

    def problems(self) -> Iterator[str]:
        if self.steps and self.tokens:
            yield "cooldown.tokens: give either this or cooldown.steps, not both"
        if self.start_step and not self.wanted:
            yield "cooldown.start_step: has no effect without cooldown.steps or cooldown.tokens"


class Span(NamedTuple):
    """The steps of one stage, counted from 1."""

    first: int
    last: int
    step_tokens: int
    """Padding included."""


def plan_spans(train: TrainConfig, stages: Sequence[StageConfig]) -> tuple[Span, ...]:
    """One for each stage. It is empty if the run is too short to reach it."""
    sizes = [(own := stage.applied_to(train)).batch_size * own.seq_len for stage in stages]
    units = sizes if train.tokens else [1] * len(stages)
    fixed = [s.steps or math.ceil((s.tokens or 0) / size) for s, size in zip(stages, sizes, strict=True)]
    shares = [0 if steps else stage.share or 1 for stage, steps in zip(stages, fixed, strict=True)]
    left = (train.tokens or train.steps or 0) - sum(n * unit for n, unit in zip(fixed, units, strict=True))
    spans, done = [], 0
    for index, (steps, size, unit) in enumerate(zip(fixed, sizes, units, strict=True)):
        if shares[index]:
            later = sum(shares[index + 1 :])
            exact = left * (shares[index] / (shares[index] + later)) / unit
            steps = max(0, round(exact) if later else math.ceil(exact))
            left -= steps * unit
        spans.append(Span(done + 1, done + steps, size))
        done += steps
    return tuple(spans)


def with_cooldown(spans: tuple[Span, ...], cooldown: CooldownConfig) -> tuple[Span, ...]:
    """The run stays in the stage in which the cooldown starts."""
    if not (start := cooldown.start_step):
        return spans
    *earlier, own = (span for span in spans if span.first <= start)
    steps = cooldown.steps or math.ceil((cooldown.tokens or 0) / own.step_tokens)
    return (*earlier, own._replace(last=start + steps))


def tokens_through(spans: Sequence[Span], step: int) -> int:
    return sum(max(0, min(step, span.last) - span.first + 1) * span.step_tokens for span in spans)


def length_problems(train: TrainConfig, stages: Sequence[StageConfig]) -> Iterator[str]:
    spans = plan_spans(train, stages or [StageConfig()])
    length = "train.tokens" if train.tokens else "train.steps"
    for index, stage in enumerate(stages):
        if sum(given is not None for given in (stage.steps, stage.tokens, stage.share)) > 1:
            yield f"stages[{index}]: give one of steps, tokens and share, not several"
        if stage.batch_size and stage.batch_tokens:
            yield f"stages[{index}]: give either batch_size or batch_tokens, not both"
    if stages and all(stage.steps or stage.tokens for stage in stages):
        if train.tokens or train.steps not in (None, TrainConfig.steps, spans[-1].last):
            yield f"{length}: the stages give the run's length, {spans[-1].last} steps. Set it to None."
    elif not (train.steps or train.tokens):
        yield "train.steps: give either this or train.tokens"
    elif empty := [index for index, span in enumerate(spans) if span.last < span.first]:
        yield f"{length}: is too small to leave a step for stages[{empty[0]}]"
    if spans[-1].last >= 2**31:
        yield f"{length}: makes {spans[-1].last:,} steps, and a run must have fewer than 2**31"
