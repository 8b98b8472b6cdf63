"""Gradients that are written by hand, against JAX's own of the plain formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.ops.depth_mix.api import depth_mix
from k3train.ops.elementwise import gated, rms_norm
from k3train.ops.matmul import project
from k3train.ops.situ import SituGlu
from tests.vectors import error

ROWS = 2, 5, 12
CASES = {
    "rms_norm": (
        lambda x, gain: rms_norm(x, gain, 0.1),
        lambda x, gain: gain * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.1),
        (12,),
    ),
    "rms_norm with a gain for each row": (
        lambda x, gain: rms_norm(x, gain=gain, eps=0.1),
        lambda x, gain: gain * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.1),
        (5, 12),
    ),
    "gated": (gated, lambda x, gate: x * jax.nn.sigmoid(gate), ROWS),
    "situ": (
        SituGlu(4.0, 25.0).activate,
        lambda g, u: 4 * jnp.tanh(g / 4) * jax.nn.sigmoid(g) * 25 * jnp.tanh(u / 25),
        ROWS,
    ),
    "project": (project, lambda x, w: jnp.einsum("btd,dhk->bthk", x, w), (12, 3, 7)),
}


@pytest.mark.parametrize("size", [0.01, 1, 300])  # At the last, a sigmoid's exponential overflows.
@pytest.mark.parametrize("name", CASES)
def test_a_gradient_equals_that_of_the_formula(name, size):
    *functions, shape = CASES[name]
    rng = np.random.default_rng(0)
    inputs = [size * rng.standard_normal(each, np.float32) for each in (ROWS, shape)]

    def with_gradients(function):
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    got, want = (jax.jit(with_gradients, static_argnums=0)(function) for function in functions)
    assert max(map(error, got, want)) < 1e-5


def test_a_mix_of_more_slots_than_are_unrolled():
    rng = np.random.default_rng(0)
    inputs = [jnp.float32(rng.standard_normal(shape)) for shape in ((11, 2, 3, 8), (2, 3, 8), (8,))]

    def loss(impl, *inputs):
        return jnp.sin(depth_mix(*inputs, jnp.arange(12) != 10, 1e-5, impl=impl)[0]).sum()

    got, want = (jax.value_and_grad(loss, (1, 2, 3))(impl, *inputs) for impl in ("xla", "reference"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)
