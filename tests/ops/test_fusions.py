"""Hard cases for the ops that fuse a layer's elementwise work. `test_backends.py` has the ordinary ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.ops.backends import backend
from k3train.ops.convolution.trial import Convolution
from k3train.ops.depth_mix.trial import Mix
from k3train.ops.grouped_matmul.network import run_network
from k3train.ops.grouped_matmul.trial import ExpertsNetwork
from k3train.ops.situ import SituGlu
from k3train.ops.trials import make_inputs
from tests.ops.test_backends import as_a_layer, assert_close, normal

pytest.importorskip("triton")


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, inputs, *fixed):
    outputs, pull_back = jax.vjp(as_a_layer(lambda inputs: function(*inputs, *fixed)), inputs)
    return outputs, pull_back(jax.tree.map(lambda x: normal(x.shape)[0], outputs))


@pytest.mark.parametrize("impl", ["xla", "triton"])
@pytest.mark.parametrize("length", [270, 48])
def test_the_convolution_stays_within_documents_of_any_length(impl, length):
    trial = Convolution(2, length, 1, 16, 4)
    inputs, _ = make_inputs(trial, "float32")
    ids = np.int32(np.cumsum(np.random.default_rng(0).random((2, length + 3)) < 0.3, axis=1))
    ids[0, :3], ids[1, :6], ids[:, -5:] = 0, 1, 0
    got, want = (with_gradients(backend(trial.backends, name), inputs, ids) for name in (impl, "reference"))
    assert_close(got, want, 1e-5)


@pytest.mark.parametrize("impl", ["xla", "triton"])
def test_a_mix_of_one_slot_is_that_slot_and_teaches_its_query_nothing(impl):
    trial = Mix(3, 1, 5, 40)
    (bank, partial, query), _ = make_inputs(trial, "float32")
    mix = functools.partial(trial.apply, backend(trial.backends, impl))
    found = with_gradients(lambda *inputs: mix(inputs, jnp.arange(4) == 0), (bank, partial, 300 * query))
    (mixed, _), ((d_bank, d_partial, d_query),) = found
    np.testing.assert_array_equal(mixed, bank[0])
    assert not (d_query.any() or d_partial.any() or d_bank[1:].any())


def by(impl):
    return functools.partial(run_network, SituGlu(4, 25), impl=impl)


FUSED, PLAIN = by("triton"), by("reference")


@pytest.mark.parametrize("size", [1e-3, 1, 20])
def test_the_fused_experts_from_tiny_to_capped_values_whatever_empty_tiles_hold(size):
    (x, weights, scales), tiles = make_inputs(ExpertsNetwork(70, 5, 16, 24, 80), "float32")
    empty = np.arange(len(x))[:, None, None] >= tiles.used
    assert empty.any()
    want = with_gradients(PLAIN, (size * x, weights, scales), tiles)
    spoilt = jnp.where(empty, jnp.nan, size * x), weights, jnp.where(empty, jnp.nan, scales)
    assert_close(with_gradients(FUSED, spoilt, tiles), want, 2e-5)
