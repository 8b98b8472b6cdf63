"""Finished groups as rows, and as figures."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.chat import xtml
from k3train.config.vision import VisionConfig
from k3train.data.batch import Chunk, pack_for
from k3train.errors import InputError, NotFinite
from k3train.execution.model import Model
from k3train.objectives.rl import teachers
from k3train.objectives.rl.environment import spread
from k3train.objectives.rl.rollouts import Context, Group, Rollout
from k3train.objectives.rl.sampler import Sampler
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


class ImageResponses(NamedTuple):
    """`Responses`, with the images of an `ImageBatch`."""

    inputs: Any
    targets: Any
    segment_ids: Any
    weights: Any
    old_log_probs: Any
    signal: Any
    pixels: Any
    grids: Any


def responses_of(batch: Any, old_log_probs: np.ndarray, signal: np.ndarray) -> Any:
    """From a `Batch` or an `ImageBatch`."""
    return (ImageResponses if batch[4:] else Responses)._make((*batch[:4], old_log_probs, signal, *batch[4:]))


def _trained(rollout: Rollout) -> list[Context]:
    return [] if rollout.status == "failed" else rollout.contexts


def _sampled(rollout: Rollout) -> list[float]:
    return [x for context in _trained(rollout) for x in context.log_probs if x is not None]


def _chunk(task: Task, context: Context) -> Chunk:
    """Only what the policy sampled is scored."""
    tokens, scored = np.array(context.ids, np.int32), np.array([x is not None for x in context.log_probs])
    return Chunk(tokens, np.zeros(len(tokens), bool), None, scored, context.pictures(task.images))


def _for_teacher(task: Task, context: Context) -> Chunk:
    """Without the message that tells the effort. No text can pass for that, as it has markup."""
    if context.images:
        raise InputError(f"{task.environment.path} shows images, and a teacher takes only text.")
    ids, log_probs = list(context.ids), list(context.log_probs)
    told = xtml.render(task.tokenizer, [], effort=task.effort).ids.tolist()
    start = next(at for at in range(len(ids)) if ids[at : at + len(told)] == told)
    del ids[start : start + len(told)], log_probs[start : start + len(told)]
    return _chunk(task, Context(ids, log_probs))


def _rows(groups: Sequence[Group], chunk: Callable[[Task, Context], Chunk]) -> list[list[Chunk]]:
    """A rollout's contexts are the documents of its row. That of a failed one is padding."""
    return [[chunk(group.task, x) for x in _trained(each)] for group in groups for each in group.rollouts]


def as_batch(groups: Sequence[Group], signals: Sequence[Any], seq_len: int) -> Any:
    """`signals` has, by group and response, one number or one for each sampled token."""
    images = groups[0].task.images
    batch = pack_for(images.vision if images else None, _rows(groups, _chunk), seq_len)
    old_log_probs, signal = np.zeros((2, *batch.weights.shape), np.float32)
    rollouts = (rollout for group in groups for rollout in group.rollouts)
    for row, (rollout, own) in enumerate(zip(rollouts, itertools.chain(*signals), strict=True)):
        sampled = batch.weights[row] > 0
        old_log_probs[row, sampled], signal[row, sampled] = _sampled(rollout), own
    return responses_of(batch, old_log_probs, signal)


def not_finite(vision: VisionConfig | None, rows: int, seq_len: int) -> Any:
    """In place of rollouts that could not be sampled: a batch that makes a bad step, for recovery."""
    ones = Chunk(np.ones(seq_len, np.int32), np.zeros(seq_len, bool), 1)
    batch = pack_for(vision, [[ones]] * rows, seq_len)
    return responses_of(batch, *np.full((2, rows, seq_len), np.nan, np.float32))


def teacher_scores(
    groups: Sequence[Group], fetch: Callable[[str], Model], seq_len: int, at_once: int
) -> Scores:
    """Each group's own teacher's log-probabilities. A teacher is not told the effort: it has only one."""
    scores: dict[int, list[np.ndarray]] = {}
    for teacher in dict.fromkeys(str(group.task.teacher) for group in groups):
        own = {index: group for index, group in enumerate(groups) if group.task.teacher == teacher}
        batch = pack_for(None, _rows(list(own.values()), _for_teacher), seq_len)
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
    try:
        sampler.sample(model, groups, len(groups), temperature)
    except NotFinite:
        sampler.verify(groups, scoring=False)
        raise
    sampler.verify(groups)
    return groups


def kl_to_teacher(groups: Sequence[Group], scores: Scores) -> float:
    """A token's mean, estimated from samples at temperature 1."""
    ours = [x for group in groups for rollout in group.rollouts for x in _sampled(rollout)]
    return float(np.mean(np.array(ours) - np.concatenate([x for own in scores for x in own])))
