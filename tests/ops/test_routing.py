import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from k3train.core.stats import Sum, all_reduce, merge, merge_along
from k3train.ops import routing
from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from tests.vectors import vectors


def histogram(scores, bias, k, real=None):
    _, cutoff = routing.choose_experts(scores, bias, k)
    return routing.bias_histogram(
        scores, cutoff, bias, np.ones(len(scores), bool) if real is None else real, 1000
    )


def test_balancing_matches_the_reference_vectors():
    want = vectors("qb.")
    scores, bias = want["scores"], want["bias"]
    got = routing.balanced_bias(histogram(scores, bias, 3), bias, 3)
    assert np.abs(got - want["next_bias_histogram"]).max() < 1e-5
    # The exact rule is not used in training, but it checks the cutoffs that the histogram is made from.
    exact = np.sort(routing.choose_experts(scores, bias, 3)[1][:, None] - scores, axis=0)[512 * 3 // 16]
    assert np.abs(exact - exact.mean() - want["next_bias_exact"]).max() < 1e-6


def test_balancing_evens_out_skewed_scores():
    rng = np.random.default_rng(0)
    scores = jax.nn.sigmoid(rng.standard_normal((4099, 16), np.float32) + np.linspace(-2, 2, 16, dtype="f4"))
    bias, busiest = jnp.zeros(16), []
    for _ in range(8):
        load = np.bincount(routing.choose_experts(scores, bias, 2)[0].ravel(), minlength=16)
        busiest.append(load.max() / load.mean())
        bias = routing.balanced_bias(histogram(scores, bias, 2), bias, 2)
    assert busiest[0] > 3 and busiest[-1] < 1.1


def test_padding_is_left_out_and_an_empty_step_keeps_the_bias():
    want = vectors("qb.")
    scores, bias = want["scores"], want["bias"]
    np.testing.assert_array_equal(
        histogram(scores, bias, 3, np.arange(512) < 99), histogram(scores[:99], bias, 3)
    )
    np.testing.assert_array_equal(routing.balanced_bias(jnp.zeros((16, 1000), int), bias, 3), bias)


def test_counts_stay_exact_when_large():
    counts = np.int32([40840, 40960, 2**24 + 1])
    total = merge(merge_along(Sum(jnp.stack([counts - 2, counts * 0 + 1]))), Sum(jnp.ones(3, jnp.int32)))
    np.testing.assert_array_equal(total.value, counts)
    shares = jnp.stack([counts // 2, counts - counts // 2])
    total = jax.pmap(lambda x: all_reduce(Sum(x), ("devices",)), "devices")(shares)
    np.testing.assert_array_equal(np.asarray(total.value)[0], counts, strict=True)
    load = routing.count_by_expert(jnp.zeros((40841, 1), int), 2, jnp.ones((40841, 1), bool))
    np.testing.assert_array_equal(load, [40841, 0])
    # Here tokens * k passes 2**31.
    want = vectors("qb.")
    small = histogram(want["scores"], want["bias"], 3)
    biases = [routing.balanced_bias(small * times, want["bias"], 3) for times in (1, 2**21 + 1)]
    np.testing.assert_allclose(*biases, atol=1e-6)


@given(st.lists(st.integers(0, 5), min_size=24, max_size=24), st.sampled_from([1, 4, 32]))
def test_every_row_gets_one_slot_in_a_tile_of_its_expert(ids, tile):
    ids = np.int32(ids)
    tiles = jax.tree.map(
        np.asarray, jax.jit(sort_into_tiles, static_argnums=(1, 2))(ids.reshape(8, 3), 5, tile)
    )
    rows, slots = np.flatnonzero(ids < 5), tiles.slot_SK.ravel()[ids < 5]
    np.testing.assert_array_equal(tiles.row_of_slot_NT.ravel()[slots], rows)
    np.testing.assert_array_equal(tiles.expert_N[slots // tile], ids[rows])
    assert (tiles.row_of_slot_NT < 24).sum() == len(rows)
    assert (tiles.row_of_slot_NT < 24).any(1).sum() == tiles.used
    assert (tiles.slot_SK.ravel()[ids == 5] >= tiles.row_of_slot_NT.size).all()


def test_the_weights_of_tiny_scores_have_the_gradient_of_float64():
    logits = np.array([[0.3, -1.0], [-44.0, -45.0], [-50.0, -60.0], [-120.0, -130.0]])
    scores = 1 / (1 + np.exp(-logits))
    total = scores.sum(1, keepdims=True) + 1e-20
    want = scores * (1 - scores) * (np.array([1, 0]) - scores[:, :1] / total) / total

    def first(x):
        return routing.routing_weights(jax.nn.sigmoid(x), 1.0)[:, 0].sum()

    np.testing.assert_allclose(jax.jit(jax.grad(first))(jnp.float32(logits)), want, rtol=1e-3, atol=1e-12)
