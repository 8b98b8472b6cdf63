import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from k3train.config.execution import MeshConfig
from k3train.ops.backends import why_not
from k3train.ops.situ import SituGlu
from k3train.parallel import exchange, expert, gathered, moonep
from k3train.parallel.exchange import emulated_ragged_all_to_all
from tests.vectors import error, vectors

RANKS, EXPERTS, TOKENS, K = 4, 12, 10, 2
SPLIT = P("expert")


def on_ranks(function):
    mesh = jax.make_mesh((RANKS,), ("expert",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:RANKS])
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False))


def test_planner_matches_the_reference_vectors():
    want = vectors("moonep.")
    np.testing.assert_array_equal(jax.vmap(moonep.allocate)(want["counts"]), want["alloc"])


@st.composite
def routings(draw):
    ranks, own = draw(st.sampled_from([(2, 1), (4, 3), (8, 2), (5, 7)]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    popularity = rng.dirichlet(np.full(ranks * own, draw(st.sampled_from([0.02, 0.3, 10]))))
    return rng.multinomial(draw(st.integers(1, 5000)), popularity, size=ranks)


@given(routings())
@example(np.tile(np.eye(12, dtype=int)[7] * 120, (4, 1)))
def test_every_rank_gets_equal_work_and_borrows_little(counts):
    ranks, own = len(counts), counts.shape[1] // len(counts)
    alloc = np.asarray(jax.jit(moonep.allocate)(np.int32(counts)))
    assert (alloc >= 0).all()
    np.testing.assert_array_equal(alloc.sum(1), counts.sum(0))
    np.testing.assert_array_equal(alloc.sum(0), counts.sum(1))
    home = np.arange(ranks * own) // own
    borrowed, slots = (
        (alloc > 0) & (home[:, None] != np.arange(ranks)),
        np.asarray(moonep.weight_slots(alloc)),
    )
    for rank in range(ranks):
        assert borrowed[:, rank].sum() <= own
        assert len(set(home[borrowed[:, rank]])) <= 1
        assert borrowed[home == rank].sum() <= moonep.most_loans(own, ranks)
        assert sorted(slots[borrowed[:, rank], rank]) == list(range(own, own + borrowed[:, rank].sum()))


@given(routings(), st.integers(1, 3))
def test_loans_level_a_domain_as_far_as_any_dealing_could(counts, loans):
    counts = np.int32(counts.sum(0).reshape(len(counts), -1))
    loans = min(loans, counts.shape[1])
    lent, edges = map(np.asarray, jax.jit(gathered.deal, static_argnums=1)(counts, loans))
    pooled = np.take_along_axis(counts, lent, 1)
    np.testing.assert_array_equal(pooled, -np.sort(-counts)[:, :loans])
    assert edges[0] == 0 and edges[-1] == pooled.sum() and (np.diff(edges) >= 0).all()
    fixed = counts.sum(1) - pooled.sum(1)
    assert (fixed + np.diff(edges)).max() == max(fixed.max(), -(-counts.sum() // len(counts)))


def with_gradients(function, x, scales, experts, weights, cotangent):
    y, pull_back = jax.vjp(lambda x, scales, w: function(x, scales, experts, w), x, scales, weights)
    return y, pull_back(cotangent)


@functools.cache
def program(dispatch, impl="xla", domain=None, loans=1):
    def dense(x, scales, experts, weights):
        gate, up = (jnp.einsum("sl,skli->ski", x, w[experts]) for w in weights[:2])
        inner = 2 * jnp.tanh(gate / 2) * jax.nn.sigmoid(gate) * 3 * jnp.tanh(up / 3)
        y = jnp.einsum("ski,skil->skl", inner, weights[2][experts])
        return (scales[..., None] * y).sum(1)

    def ours(x, scales, experts, weights):
        mesh = MeshConfig(expert=RANKS, dispatch=dispatch, domain=domain, loans=loans)
        mesh, real = MeshConfig() if dispatch == "local" else mesh, jnp.ones(len(x), bool)
        return expert.run_experts(x, scales, experts, real, weights, SituGlu(2.0, 3.0), mesh, "cpu", impl)

    function = functools.partial(with_gradients, dense if dispatch == "dense" else ours)
    return jax.jit(function) if dispatch in ("dense", "local") else on_ranks(function)


ROUTINGS = {
    "even": lambda rng: np.argsort(rng.random((RANKS * TOKENS, EXPERTS)))[:, :K],
    "all on one rank": lambda rng: np.tile([3, 5], (RANKS * TOKENS, 1)),
    "one expert lent to three ranks": lambda rng: np.full((RANKS * TOKENS, K), 7),
    "a giver that then borrows": lambda rng: rng.choice([0, 1, 4], (RANKS * TOKENS, K), p=[0.35, 0.3, 0.35]),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(
    "dispatch",
    [
        ("local", "xla"),
        ("plain", "xla"),
        ("moonep", "xla"),
        ("moonep", "pallas_interpret"),
        ("moonep", "triton"),
        ("gather", "xla", 2),
        ("gather", "xla", 1),
        ("gather", "triton", 4, 2),
    ],
    ids=str,
)
def test_dispatch_equals_a_dense_reference(dispatch, routing, monkeypatch):
    if problem := why_not(dispatch[1], jax.default_backend(), "float32"):
        pytest.skip(problem)

    def garbage(x, shape, dtype):
        return x, jnp.full(shape, jnp.nan, dtype)

    monkeypatch.setattr(exchange, "zeros_with", garbage)
    rng = np.random.default_rng(0)
    shapes = (RANKS * TOKENS, 5), (RANKS * TOKENS, K), (EXPERTS, 5, 6), (EXPERTS, 5, 6), (EXPERTS, 6, 5)
    x, scales, *weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    experts = np.int32(ROUTINGS[routing](rng))
    got, want = (
        program(*name)(x, scales, experts, tuple(weights), x[::-1]) for name in (dispatch, ["dense"])
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert error(a, b) < 1e-5
    idle = np.setdiff1d(np.arange(EXPERTS), experts)
    assert not any(np.asarray(gradient)[idle].any() for gradient in got[1][2])


def test_the_emulated_exchange_follows_the_real_ops_contract_and_rejects_overlap():
    swap = on_ranks(functools.partial(emulated_ragged_all_to_all, axis_name="expert"))
    sizes = np.int32([[1, 0, 2, 1], [0, 0, 0, 0], [2, 2, 1, 0], [1, 1, 1, 2]])
    starts, landings = np.cumsum(sizes, 1) - sizes, np.cumsum(sizes + 1, 0) - sizes
    rows, want = np.arange(20.0).reshape(4, 5), np.full((4, 9), -1.0)
    for (source, target), size in np.ndenumerate(sizes):
        want[target, landings[source, target] :][:size] = rows[source, starts[source, target] :][:size]
    arguments = [rows, np.full((4, 9), -1.0), starts, sizes, landings, sizes.T]
    np.testing.assert_array_equal(swap(*(x.ravel() for x in arguments)), want.ravel())
    starts[2, 1] -= 1
    assert np.isnan(swap(*(x.ravel() for x in arguments))).all()
