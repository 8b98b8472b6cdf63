"""The queue of patches, with work whose result a plain loop gives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.config.execution import MeshConfig
from k3train.mesh import AXES, build_mesh, device_count
from k3train.parallel.spread import Job, Spread, line_up, sums_by_token

ROWS, LENGTH, SLOTS, LARGEST = 8, 16, 2, 14
MESHES = [
    MeshConfig(data=1),
    MeshConfig(stage=2, data=2, context=2),
    MeshConfig(replica=2, data=1, context=4),
]
SPLIT = jax.P(AXES[:-1], "context")


@functools.cache
def spread_out(layout):
    """Each unit's result is its value times the sum of its item's. Also gives each device's load."""
    spread = Spread.of(layout, "cpu", ROWS * LENGTH // device_count(layout), LARGEST)

    def work(weight, values, _labels, _slots, items):
        together = items[:, None] == spread.with_neighbours(items)
        here = (items[:, None] > 0) * (spread.rank() == jnp.arange(8))
        return jnp.column_stack([weight * values * (together @ spread.with_neighbours(values)), here])

    def local(values, units, left):
        def run(values):
            inputs = values.reshape(-1, 1), units.reshape(-1, 1), line_up(spread, units, left, SLOTS)
            sums, passes = sums_by_token(Job(spread, work, 9), jnp.ones(()), *inputs)
            return sums[:, 0].sum(), (sums.reshape(*units.shape, -1), jnp.full_like(units, passes))

        return jax.grad(run, has_aux=True)(values)

    mesh = build_mesh(layout, jax.devices()[: device_count(layout)])
    step = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False))
    return spread, lambda *inputs: jax.device_get(
        step(*jax.device_put(inputs, jax.NamedSharding(mesh, SPLIT)))
    )


def laid_out(rows):
    """`rows` has each row's (gap, tokens, units a token). Returns the inputs, the sums and the gradient."""
    values = np.random.default_rng(0).integers(1, 9, (ROWS, LENGTH, SLOTS)).astype(np.float32)
    units, left = np.zeros((2, ROWS, LENGTH), np.int32)
    sums, gradient = np.zeros((ROWS, LENGTH)), np.zeros_like(values)
    for row, items in enumerate(rows):
        stop = 0
        for gap, tokens, each in items:
            if (stop := stop + gap + tokens) <= LENGTH:
                at = row, slice(stop - tokens, stop)
                units[at], left[at], own = each, each * np.arange(tokens, 0, -1), values[at][:, :each]
                sums[at], gradient[at][:, :each] = own.sum(1) * own.sum(), 2 * own.sum()
    return (values, units, left), sums, gradient


ITEMS = st.tuples(st.integers(0, 3), st.integers(1, LARGEST // SLOTS), st.integers(1, SLOTS))


@pytest.mark.parametrize("layout", MESHES)
@given(rows=st.lists(st.lists(ITEMS, max_size=6), min_size=ROWS, max_size=ROWS))
def test_every_unit_meets_its_whole_item_and_no_other(layout, rows):
    inputs, sums, gradient = laid_out(rows)
    got_gradient, (got, _) = spread_out(layout)[1](*inputs)
    np.testing.assert_array_equal(got[..., 0], sums)
    np.testing.assert_array_equal(got_gradient, gradient)


def test_the_work_is_even_wherever_the_items_fall():
    spread, run = spread_out(MESHES[1])
    item, room = (0, 4, 2), spread.devices * spread.share
    one_device = [[item] * 2] * 2 + [[]] * 6
    for rows, passes in ((one_device, 1), ([[item]] * 4 + [[]] * 4, 1), ([[item] * 4] * 8, 8), ([], 0)):
        _, (got, counted) = run(*laid_out(rows)[0])
        assert 8 * len(list(itertools.chain(*rows))) == passes * room
        assert (counted == passes).all()
        assert got[..., 1:].sum((0, 1)).tolist() == [passes * spread.share] * 8
