"""Finished groups as rows, and as figures."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.data.batch import Batch, Chunk, pack
from k3train.execution.model import Model
from k3train.objectives.rl import teachers
from k3train.objectives.rl.environment import spread
from k3train.objectives.rl.rollouts import Group, Rollout, Sampler
from k3train.objectives.rl.tasks import Task

Scores = list[list[np.ndarray]]
"""By group and response, a number for each sampled token."""
# Equal rewards less their mean leave less than this.
NO_ADVANTAGE = 1e-9


class Responses(NamedTuple):
    """A `Batch` of one response a row, whose weights mark the targets that the policy sampled."""

    inputs: Any
    targets: Any
    segment_ids: Any
    weights: Any
    old_log_probs: Any
    """Of each target, under the weights that sampled it."""
    signal: Any
    """For RL, the response's advantage. For distillation, the teacher's log-probability of the target."""


def _sampled(rollout: Rollout) -> list[float]:
    return [] if rollout.status == "failed" else [x for x in rollout.log_probs if x is not None]


def _rows(groups: Sequence[Group], seq_len: int) -> Batch:
    """Only what the policy sampled is scored. A failed rollout's row is padding."""

    def runs(group: Group, rollout: Rollout) -> list[Chunk]:
        tokens = np.array(group.prompt + rollout.ids, np.int32)
        scored = np.array([False] * len(group.prompt) + [x is not None for x in rollout.log_probs])
        return [Chunk(tokens, np.zeros(len(tokens), bool), None, scored)] * (rollout.status != "failed")

    return pack([runs(group, rollout) for group in groups for rollout in group.rollouts], seq_len)


def as_batch(groups: Sequence[Group], signals: Sequence[Any], seq_len: int) -> Responses:
    """`signals` has, by group and response, one number or one for each sampled token."""
    batch = _rows(groups, seq_len)
    old_log_probs, signal = np.zeros((2, *batch.weights.shape), np.float32)
    rollouts = (rollout for group in groups for rollout in group.rollouts)
    for row, (rollout, own) in enumerate(zip(rollouts, itertools.chain(*signals), strict=True)):
        sampled = batch.weights[row] > 0
        old_log_probs[row, sampled], signal[row, sampled] = _sampled(rollout), own
    return Responses(*batch, old_log_probs, signal)


def not_finite(rows: int, seq_len: int) -> Responses:
    """In place of rollouts that could not be sampled: a batch that makes a bad step, for recovery."""
    ones = np.ones((rows, seq_len), np.int32)
    return Responses(ones, ones, ones, *(np.full(ones.shape, x, np.float32) for x in (1, np.nan, np.nan)))


def teacher_scores(
    groups: Sequence[Group], fetch: Callable[[str], Model], seq_len: int, at_once: int
) -> Scores:
    """Each group's own teacher's log-probabilities. A teacher is not told the effort: it has only one."""
    scores: dict[int, list[np.ndarray]] = {}
    for teacher in dict.fromkeys(str(group.task.teacher) for group in groups):
        own = {
            index: Group(dataclasses.replace(group.task, effort=None), group.problem, group.rollouts)
            for index, group in enumerate(groups)
            if group.task.teacher == teacher
        }
        batch = _rows(list(own.values()), seq_len)
        found = teachers.log_probs(fetch(teacher), batch, at_once)
        rows = (row[weights > 0] for row, weights in zip(found, batch.weights, strict=True))
        scores |= {index: [next(rows) for _ in group.rollouts] for index, group in own.items()}
    return [scores[index] for index in range(len(groups))]


def figures(groups: Sequence[Group]) -> dict[str, Any]:
    """Failed rollouts are counted, and left out of the means."""
    everything = [(group, rollout) for group in groups for rollout in group.rollouts]
    kept = [rollout for _, rollout in everything if rollout.status != "failed"]
    verified = [
        x.score for group, x in everything if x.status != "failed" and group.task.environment.verifies
    ]
    means: dict[str, Sequence[float]] = {
        "reward": verified,
        "response_length": [rollout.length for rollout in kept],
        "unanswered": [rollout.status != "answered" for rollout in kept],
    }
    found = {name: statistics.fmean(x) if x else None for name, x in means.items()}
    return found | {"failed_rollouts": len(everything) - len(kept)}


def try_out(
    sampler: Sampler,
    model: Model,
    task: Task,
    limit: int | None,
    samples: int = 1,
    temperature: float = 1.0,
    seed: int = 0,
) -> list[Group]:
    """Verified responses to at most `limit` held-out problems, spread evenly over them."""
    problems = task.environment.held_out
    chosen = spread(len(problems), limit)
    groups = [Group.begin(task, problems[index], samples, "test", seed, index) for index in chosen]
    sampler.sample(model, groups, len(groups), temperature)
    sampler.verify(groups)
    return groups


def kl_to_teacher(groups: Sequence[Group], scores: Scores) -> float:
    """A token's mean, estimated from samples at temperature 1."""
    ours = [x for group in groups for rollout in group.rollouts for x in _sampled(rollout)]
    return float(np.mean(np.array(ours) - np.concatenate([x for own in scores for x in own])))
