"""Collectives in two hops, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.config.execution import MeshConfig
from k3train.core.mesh import AXES, build_mesh, near_sizes
from k3train.parallel.links import hops


def on_eight(function, layout, x):
    mesh = build_mesh(layout, jax.devices()[:8])
    run = jax.shard_map(function, mesh=mesh, in_specs=jax.P(AXES), out_specs=jax.P(AXES), check_vma=False)
    return np.asarray(jax.jit(run)(jax.device_put(x, jax.NamedSharding(mesh, jax.P(AXES)))))


def test_the_expert_axis_gets_the_fastest_links():
    sizes = near_sizes(MeshConfig(data=16, context=4, expert=4, domain=8))
    assert sizes == {"expert": 4, "context": 2, "data": 1, "stage": 1, "replica": 1}
    assert near_sizes(MeshConfig(data=2, expert=12, domain=8))["expert"] == 4


@pytest.mark.parametrize("domain", [1, 2, 4, 8])
def test_gathering_and_scattering(domain):
    layout = MeshConfig(data=2, expert=4, domain=domain)
    both, x = hops(layout, ("data", "expert")), np.arange(8.0, dtype=np.float32)

    def run(own):
        pieces = both.gather(own)
        return jnp.concatenate([pieces.swapaxes(0, 1).ravel(), both.scatter(pieces * own)])[None]

    np.testing.assert_array_equal(
        on_eight(run, layout, x), np.column_stack([np.tile(x, (8, 1)), x * x.sum()])
    )
    assert both.sent(1) == {"far": 8 // domain - 1, "near": 8 - 8 // domain}


def test_gradients_that_travel_in_bfloat16_are_summed_in_float32():
    """In bfloat16, 256 + 1 is 256."""
    layout, x = MeshConfig(data=8, domain=1), np.float32([256, 1, 1, 1, 1, 1, 1, 1])
    both = hops(layout, ("data",))
    summed = on_eight(lambda own: both.scatter_as(jnp.tile(own, (1, 8, 1)), jnp.bfloat16), layout, x)
    assert summed.tolist() == [263] * 8
