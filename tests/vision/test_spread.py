"""The queue of patches, with work whose result a plain loop gives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.config.execution import MeshConfig
from k3train.core.mesh import build_mesh, device_count
from k3train.parallel.spread import Spread, sums_by_token

ROWS, LENGTH, SLOTS, LARGEST = 8, 16, 2, 14
MESHES = [
    MeshConfig(data=1),
    MeshConfig(stage=2, data=2, context=2),
    MeshConfig(replica=2, data=1, context=4),
]
SPLIT = jax.P(("replica", "stage", "data", "expert"), "context")


@functools.cache
def spread_out(layout, smaller=()):
    """Each unit's result is its value times the sum of its item's. Also gives each device's load."""
    spread = Spread.of(layout, ROWS * LENGTH // device_count(layout), LARGEST)
    spread = dataclasses.replace(spread, smaller=smaller)

    def work(_, values, _labels, _slots, items):
        here = (items[:, None] > 0) * (spread.rank() == jnp.arange(8))
        return jnp.column_stack([values * ((items[:, None] == items) @ values), here])

    def local(values, shapes):
        def run(values):
            sums, passes = sums_by_token(spread, work, (), values[..., None], shapes, shapes)
            return sums[..., 0].sum(), (sums, jnp.full(shapes.shape[:2], passes))

        return jax.grad(run, has_aux=True)(values)

    mesh = build_mesh(layout, jax.devices()[: device_count(layout)])
    step = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False))
    return lambda *inputs: jax.device_get(step(*jax.device_put(inputs, jax.NamedSharding(mesh, SPLIT))))


def laid_out(rows):
    """`rows` has each row's (gap, tokens, units a token). Returns the inputs, the sums and the gradient."""
    values = np.random.default_rng(0).integers(1, 9, (ROWS, LENGTH, SLOTS)).astype(np.float32)
    shapes = np.zeros((ROWS, LENGTH, 3), np.int32)
    sums, gradient = np.zeros((ROWS, LENGTH)), np.zeros_like(values)
    for row, items in enumerate(rows):
        stop = 0
        for gap, tokens, each in items:
            if (stop := stop + gap + tokens) <= LENGTH:
                at = row, slice(stop - tokens, stop)
                shapes[at], own = [(each, tokens, number) for number in range(tokens)], values[at][:, :each]
                sums[at], gradient[at][:, :each] = own.sum(1) * own.sum(), 2 * own.sum()
    return (values, shapes), sums, gradient


ITEMS = st.tuples(st.integers(0, 3), st.integers(1, LARGEST // SLOTS), st.integers(1, SLOTS))


@pytest.mark.parametrize("layout", [*MESHES[:2], pytest.param(MESHES[2], marks=pytest.mark.long)])
@given(rows=st.lists(st.lists(ITEMS, max_size=6), min_size=ROWS, max_size=ROWS))
def test_every_unit_meets_its_whole_item_and_no_other(layout, rows):
    inputs, sums, gradient = laid_out(rows)
    got_gradient, (got, _) = spread_out(layout)(*inputs)
    np.testing.assert_array_equal(got[..., 0], sums)
    np.testing.assert_array_equal(got_gradient, gradient)
    if layout.replica == 1:
        assert got[..., 1:].sum((0, 1)).max() < inputs[1][..., 0].sum() / device_count(layout) + LARGEST


@pytest.mark.parametrize(
    ("rows", "passes"),
    [([[(0, 2, 2)] * 8] * 2, 1), ([[(0, 2, 2)] * 2] * 8, 1), ([[(0, 2, 2)] * 8] * 8, 2), ([], 0)],
    ids=["in one pair of devices", "everywhere", "full", "none"],
)
def test_the_work_is_even_wherever_the_items_fall(rows, passes):
    _, (got, counted) = spread_out(MESHES[1])(*laid_out(rows)[0])
    assert got[..., 1:].sum((0, 1)).tolist() == [4 * sum(map(len, rows)) / 8] * 8
    assert (counted == passes).all()


@given(rows=st.lists(st.lists(ITEMS, max_size=6), min_size=ROWS, max_size=ROWS))
def test_smaller_passes_change_no_result(rows):
    inputs, sums, gradient = laid_out(rows)
    got_gradient, (got, _) = spread_out(MESHES[0], (8, 4))(*inputs)
    np.testing.assert_array_equal(got[..., 0], sums)
    np.testing.assert_array_equal(got_gradient, gradient)


@pytest.mark.parametrize(("first", "passes"), [(2, 16), (4, 1 + 15), (7, 1 + 11)])
def test_a_larger_pass_is_taken_only_for_an_item_that_needs_it(first, passes):
    """After the first item come 15 of 4 units. Passes hold 32, 8 or 4."""
    rows = [[(0, first, 2)], [(0, 2, 2)] * 8, [(0, 2, 2)] * 7]
    assert (spread_out(MESHES[0], (8, 4))(*laid_out(rows)[0])[1][1] == passes).all()
