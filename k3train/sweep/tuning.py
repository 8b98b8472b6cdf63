"""Which runs an arm needs next, and its best values, from the results so far."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from k3train.errors import InputError
from k3train.sweep.grid import Arm, Axes, Grid, Settings, combinations

Score = Callable[[Settings, int], float | None]
"""Of these tuned values and this seed: lower is better, infinity has diverged, and None is unfinished."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    axes: Axes
    """With the values that widening has added."""
    runs: list[tuple[Settings, int]]
    """All that are known to be needed, finished or not."""
    best: Settings | None
    """None until tuning is over, and if every point diverged."""

    def edges(self) -> Iterator[tuple[str, float, float]]:
        """Each key whose best value is its least or greatest, with that value and its neighbour."""
        for key, values in self.axes.items():
            numbers = sorted(x for x in values if type(x) in (int, float))
            # Few keys can go below 0, so it is no edge.
            if self.best and self.best[key] and len(numbers) > 1:
                for edge, neighbour in (numbers[:2], numbers[:-3:-1]):
                    if self.best[key] == edge:
                        yield key, edge, neighbour


def _search(axes: Axes, seeds: list[int], score: Score) -> Tuning:
    points = combinations(axes)
    runs = [(values, seed) for seed in seeds for values in points]
    found = [(values, score(values, seed)) for values, seed in runs]
    if any(x is None for _, x in found):
        return Tuning(axes, runs, None)
    totals = [sum(x or 0 for values, x in found if values is point) for point in points]
    return Tuning(axes, runs, points[totals.index(min(totals))] if min(totals) < math.inf else None)


def _widened(tuning: Tuning, seeds: list[int], score: Score) -> Tuning | None:
    """With one more value past an edge, at the same ratio as the last two."""
    for key, edge, neighbour in tuning.edges():
        if edge * neighbour > 0:
            value = edge * edge / neighbour
            value = float(f"{value:.3g}") if float in (type(edge), type(neighbour)) else round(value)
            try:
                if value not in tuning.axes[key]:
                    return _search(tuning.axes | {key: [*tuning.axes[key], value]}, seeds, score)
            except InputError:  # The config does not allow that value.
                continue
    return None


def tune(arm: Arm, grid: Grid, score: Score) -> Tuning:
    """It keeps no state, so a sweep that resumes comes to the same decisions."""
    seeds = grid.seeds if grid.repeat == "all" or len(combinations(arm.tune)) == 1 else grid.seeds[:1]
    tuning = _search(arm.tune, seeds, score)
    for _ in range(grid.widen):
        tuning = _widened(tuning, seeds, score) or tuning
    if tuning.best is None:
        return tuning
    repeats = [(tuning.best, seed) for seed in grid.seeds[len(seeds) :]]
    return dataclasses.replace(tuning, runs=tuning.runs + repeats)
