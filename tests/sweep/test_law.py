"""The fit, on points drawn from a known law."""

import numpy as np
import pytest

from k3train.sweep.law import Undetermined, fit_law

TRUE = {"E": 1.7, "A": 400.0, "a": 0.34, "B": 410.0, "b": 0.28}
SIZES, TOKENS = (x.ravel() for x in np.meshgrid(np.geomspace(1e6, 1e8, 4), np.geomspace(1e8, 1e10, 4)))


def loss(sizes, tokens):
    return TRUE["E"] + TRUE["A"] / sizes ** TRUE["a"] + TRUE["B"] / tokens ** TRUE["b"]


def cost(sizes):
    return 20 * sizes**0.95


def searched_optimum(flops):
    sizes = np.geomspace(1e5, 1e12, 200_000)
    size = sizes[loss(sizes, flops / cost(sizes)).argmin()]
    return {"active_params": size, "tokens": flops / cost(size), "loss": loss(size, flops / cost(size))}


def values(estimates):
    return {name: estimate.value for name, estimate in estimates.items()}


def test_exact_points_give_the_law_and_its_optimum():
    law = fit_law(SIZES, TOKENS, loss(SIZES, TOKENS), draws=5)
    assert values(law.parameters()) == pytest.approx(TRUE, rel=1e-3) and law.reason is None
    assert values(law.optimum(1e20, cost(SIZES))) == pytest.approx(searched_optimum(1e20), rel=1e-3)
    assert law.predict(1e9, 1e11).value == pytest.approx(loss(1e9, 1e11), rel=1e-4)


def test_one_wild_point_barely_moves_the_fit():
    losses = loss(SIZES, TOKENS)
    losses[5] *= 1.5
    assert fit_law(SIZES, TOKENS, losses, draws=2).at(SIZES, TOKENS)[0] == pytest.approx(
        loss(SIZES, TOKENS), rel=0.005
    )


@pytest.mark.parametrize("trials, least", [(12, 0.75), pytest.param(200, 0.89, marks=pytest.mark.long)])
def test_intervals_cover_the_truth_about_95_times_in_100(trials, least):
    rng, hits, widths = np.random.default_rng(0), [], []
    truth = TRUE | searched_optimum(1e18)
    for _ in range(trials):
        noise = np.exp(rng.normal(0, 0.005, 17))
        law = fit_law(SIZES, TOKENS, loss(SIZES, TOKENS) * noise[1:], draws=100)
        found = law.parameters() | law.optimum(1e18, cost(SIZES)) | {"new": law.predict(4e8, 1e10)}
        truth["new"] = loss(4e8, 1e10) * noise[0]
        hits.append([found[name].low <= x <= found[name].high for name, x in truth.items()])
        widths.append(found["a"].high - found["a"].low)
    print("Coverage:", dict(zip(truth, np.mean(hits, 0).tolist(), strict=True)))
    assert np.mean(hits, 0).min() >= least and np.median(widths) < 0.1
    assert trials < 100 or np.mean(hits) < 0.99


LADDER = np.geomspace(1e6, 1e8, 6)


@pytest.mark.parametrize(
    "sizes, tokens, formula, reason",
    [
        (LADDER, np.full(6, 1e9), "L = E + A/N^a", "same tokens"),
        (np.full(6, 1e7), 100 * LADDER, "L = E + B/D^b", "same size"),
        (LADDER, 20 * LADDER, "L = E + A/(N D)^a", "grow together"),
    ],
)
def test_a_line_of_points_gets_a_law_for_that_line_alone(sizes, tokens, formula, reason):
    law = fit_law(sizes, tokens, loss(sizes, tokens), draws=5)
    assert law.formula == formula and reason in law.reason
    assert law.predict(sizes[2], tokens[2]).value == pytest.approx(loss(sizes[2], tokens[2]), rel=0.01)
    with pytest.raises(Undetermined, match="says nothing"):
        law.predict(sizes[2] * 3, tokens[2] / 3)
    with pytest.raises(Undetermined, match="both terms"):
        law.optimum(1e18, cost(sizes))


def test_four_points_get_a_pure_power_law():
    law = fit_law(LADDER[:4], np.full(4, 1e9), 30 / LADDER[:4] ** 0.1, draws=2)
    assert law.formula == "L = A/N^a" and "too few to find E" in law.reason
    assert values(law.parameters()) == pytest.approx({"A": 30, "a": 0.1}, rel=1e-3)


@pytest.mark.parametrize(
    "sizes, tokens, message",
    [
        (SIZES[:0], TOKENS[:0], "needs finished arms"),
        (SIZES[:1], TOKENS[:1], "1 sizes and 1 lengths"),
        (SIZES[:3], TOKENS[:3], "3 arms"),
        (SIZES[:8], TOKENS[:8], "4 sizes and 2 lengths"),
        (LADDER, 1e17 / LADDER, "another budget"),
    ],
)
def test_too_few_points_are_refused(sizes, tokens, message):
    with pytest.raises(Undetermined, match=message):
        fit_law(sizes, tokens, loss(sizes, tokens))


def test_there_is_no_optimum_if_size_does_not_help():
    losses = loss(1e7, TOKENS) * np.exp(np.random.default_rng(0).normal(0, 0.005, 16))
    with pytest.raises(Undetermined, match="does not clearly fall with size"):
        fit_law(SIZES, TOKENS, losses, draws=40).optimum(1e18, cost(SIZES))
