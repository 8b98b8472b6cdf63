"""The choice of runs and of the best point, on made-up scores."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from k3train.errors import InputError
from k3train.sweep.grid import Arm, Grid
from k3train.sweep.results import welch
from k3train.sweep.tuning import tune


def tuned(axes, score, **fields):
    return tune(Arm("a", {}, {}, axes), Grid(**{"seeds": [0], **fields}), score)


def bowl(bottom):
    return lambda values, seed: abs(math.log(values["x"] / bottom))


@given(st.lists(st.integers(0, 1000), min_size=12, max_size=12), st.sampled_from(["all", "best"]))
def test_the_best_point_is_a_plain_searchs(numbers, repeat):
    points = [{"x": x, "y": y} for x in (1, 2, 3) for y in "ab"]

    def score(values, seed):
        return numbers[2 * points.index(values) + seed]

    found = tuned({"x": [1, 2, 3], "y": ["a", "b"]}, score, seeds=[0, 1], repeat=repeat)
    assert found.best == min(points, key=lambda p: score(p, 0) + score(p, 1) * (repeat == "all"))
    assert len(found.runs) == (12 if repeat == "all" else 7) and (found.best, 1) in found.runs
    assert [key for key, *_ in found.edges()] == ([] if found.best["x"] == 2 else ["x"])


def test_no_winner_is_named_or_repeated_while_a_point_is_unfinished():
    found = tuned(
        {"x": [1, 2]}, lambda v, _: 0 if v["x"] == 1 else None, seeds=[5, 6], repeat="best", widen=1
    )
    assert found.best is None and found.runs == [({"x": 1}, 5), ({"x": 2}, 5)]


def test_a_point_that_diverges_on_one_seed_loses():
    scores = {(1, 0): 2.0, (1, 1): 2.0, (2, 0): 1.0, (2, 1): math.inf}
    assert tuned({"x": [1, 2]}, lambda v, seed: scores[v["x"], seed], seeds=[0, 1]).best == {"x": 1}


@pytest.mark.parametrize(
    "values, bottom, widen, added, on_edge",
    [
        ([0.1, 0.2, 0.4], 0.2, 3, [], False),
        ([0.4, 0.1, 0.2], 0.8, 3, [0.8, 1.6], False),
        ([0.1, 0.2, 0.4], 0.001, 2, [0.05, 0.025], True),
        ([4, 8], 1, 9, [2, 1], True),
    ],
)
def test_widening_follows_the_slope(values, bottom, widen, added, on_edge):
    def score(values, seed):
        if not values["x"]:
            raise InputError("x: must be above 0")
        return bowl(bottom)(values, seed)

    found = tuned({"x": values}, score, widen=widen)
    assert found.axes["x"] == values + added and bool(list(found.edges())) == on_edge


def test_zero_and_names_are_no_edge():
    found = tuned({"x": [0, 1], "y": [False, True]}, lambda v, _: v["x"] - v["y"], widen=1)
    assert found.best == {"x": 0, "y": True} and not list(found.edges())


def test_welchs_interval_is_scipys():
    ours, theirs = [2.31, 2.35, 2.28], [2.2, 2.41, 2.33, 2.05, 2.3]
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert welch(ours, theirs)[1:] == pytest.approx(tuple(expected))
    assert welch([2, 2], [1, 1]) == (1, 1, 1)
