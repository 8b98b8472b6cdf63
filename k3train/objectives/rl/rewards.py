"""From scores, judgements and lengths to each response's advantage. A failed rollout takes no part."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.objectives.rl.rollouts import Group, Rollout


class ReferenceLength(NamedTuple):
    """How long the reference model's responses to a problem are."""

    effort: float
    """In the tokens that a budget counts."""
    length: float


def effort(group: Group, rollout: Rollout) -> int:
    everything = group.task.environment.agentic or not group.task.thinking
    return rollout.length if everything else rollout.thinking


def reference_length(group: Group) -> ReferenceLength:
    """The mean of its best responses: what a wrong guess costs says nothing of what the problem needs."""
    best = max((rollout.status == "answered", rollout.score) for rollout in group.rollouts)
    chosen = [rollout for rollout in group.rollouts if (rollout.status == "answered", rollout.score) == best]
    return ReferenceLength(
        statistics.fmean(effort(group, x) for x in chosen), statistics.fmean(x.length for x in chosen)
    )


def floored(lengths: Sequence[ReferenceLength]) -> list[ReferenceLength]:
    """At least half of the mean: a problem solved by a lucky guess would allow no thinking at all."""
    least = np.mean(lengths, axis=0) / 2
    return [ReferenceLength(*np.maximum(each, least).tolist()) for each in lengths]


def _contending(group: Group, longest: float) -> list[bool]:
    return [rollout.status == "answered" and rollout.length <= longest for rollout in group.rollouts]


def pairs_to_judge(group: Group, longest: float) -> list[tuple[int, int]]:
    """Each pair of answers within the verbosity budget, once. They take turns at coming first."""
    contending = np.flatnonzero(_contending(group, longest)).tolist()
    return [(a, b) if (a + b) % 2 else (b, a) for a, b in itertools.combinations(contending, 2)]


def win_rates(group: Group, longest: float, verdicts: dict[tuple[int, int], float | None]) -> np.ndarray:
    """A response that is too long, or gives no answer, loses outright. None is a judgement that failed."""
    fit = np.array(_contending(group, longest), float)
    wins = (1 + fit[:, None] - fit) / 2
    played = np.array([rollout.status != "failed" for rollout in group.rollouts]) & ~np.eye(
        len(fit), dtype=bool
    )
    for (a, b), verdict in verdicts.items():
        if verdict is None:
            played[a, b] = played[b, a] = False
        else:
            wins[a, b], wins[b, a] = verdict, 1 - verdict
    return np.where(played.any(1), (wins * played).sum(1) / played.sum(1).clip(1), 0.5)


def over_budget(group: Group, most: float) -> list[bool]:
    return [effort(group, rollout) > most for rollout in group.rollouts]


def advantages(group: Group, rewards: Sequence[float] | np.ndarray) -> np.ndarray:
    """The reward less the group's mean, not divided by a deviation."""
    counted = np.array([rollout.status != "failed" for rollout in group.rollouts])
    return (np.asarray(rewards) - np.sum(rewards, where=counted) / max(counted.sum(), 1)) * counted
