import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from optax.contrib import MuonDimensionNumbers

from k3train.checks.costs import matmul_flops
from k3train.optim import per_head_muon
from k3train.optim.newton_schulz import newton_schulz
from tests.vectors import error, vectors


def train(optimizer, params, gradients):
    """The parameters after each step."""
    state, history, update = optimizer.init(params), [], jax.jit(optimizer.update)
    for gradient in gradients:
        updates, state = update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        history.append(params)
    return history


def random_trees(shapes, count):
    rng = np.random.default_rng(0)
    return [
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)
    ]


@pytest.mark.parametrize("case", ["wide", "tall"])
def test_newton_schulz_matches_moonlight(case):
    want = vectors(f"ns.{case}.")
    assert error(newton_schulz(want["x"][None])[0], want["y"]) < 1e-4
    assert error(newton_schulz(want["x"][None], jnp.bfloat16)[0], want["y"]) < 0.06


@pytest.mark.parametrize(("case", "shape"), [("full", (48, 20)), ("per_head", (4, 12, 20))])
def test_steps_match_moonlight(case, shape):
    want = vectors("muon.")
    optimizer = per_head_muon(0.02, dimension_numbers=MuonDimensionNumbers(-1, -2))
    got = train(optimizer, want["w0"].reshape(shape), want["grads"].reshape(3, *shape))
    for ours, theirs in zip(got, want[f"{case}.w"], strict=True):
        assert error(ours.reshape(48, 20), theirs) < 1e-5


def test_agrees_with_optax_muon_and_adamw():
    params, *gradients = random_trees({"heads": (12, 3, 5), "out": (3, 5, 12), "gain": (7,)}, 4)
    numbers = {"heads": MuonDimensionNumbers(0, 2), "out": MuonDimensionNumbers((0, 1), 2), "gain": None}
    schedule = optax.linear_schedule(0.02, 0.01, 3)
    ours = per_head_muon(schedule, dimension_numbers=numbers, momentum=0.0)
    muon = optax.contrib.muon(
        schedule, beta=0.0, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=numbers
    )
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1)
    got, by_muon, by_adamw = (train(each, params, gradients)[-1] for each in (ours, muon, adamw))
    for name, want in {**by_muon, "gain": by_adamw["gain"]}.items():
        assert error(got[name] - params[name], want - params[name]) < 1e-4, name


@pytest.mark.parametrize("as_tree", [False, True])
def test_works_with_an_nnx_optimizer(as_tree):
    def numbers(params):
        return jax.tree.map(lambda x: MuonDimensionNumbers() if x.ndim == 2 else None, params)

    model = nnx.Linear(6, 4, rngs=nnx.Rngs(0))
    params, before = nnx.state(model, nnx.Param), np.array(model.kernel[...])
    muon = per_head_muon(0.1, dimension_numbers=numbers(params) if as_tree else numbers, weight_decay=0)
    nnx.Optimizer(model, muon, wrt=nnx.Param).update(model, jax.tree.map(jnp.ones_like, params))
    np.testing.assert_allclose(model.bias[...], -0.1, rtol=1e-4)
    want = -0.1 * 0.2 * 6**0.5 * newton_schulz(np.ones((1, 6, 4), np.float32))[0]
    assert error(model.kernel[...] - before, want) < 1e-3


def test_hyperparameters_can_be_injected():
    params, *gradients = random_trees({"w": (6, 4)}, 3)
    makers = per_head_muon, optax.inject_hyperparams(per_head_muon)
    a, b = (train(make(0.1, dimension_numbers=MuonDimensionNumbers()), params, gradients) for make in makers)
    assert error(a[-1]["w"], b[-1]["w"]) < 1e-5


SHAPES = {"heads": (3, 8, 4, 6), "experts": (3, 4, 8, 6), "twin": (3, 4, 6, 8), "one": (8, 12)}
NUMBERS = {name: MuonDimensionNumbers(-3 if name == "heads" else -2, -1) for name in SHAPES}


def test_no_block_feels_anothers_gradient():
    params, gradient = random_trees(SHAPES, 2)
    loud = jax.tree.map(np.copy, gradient)
    loud["heads"][:, :, 1] *= 1000
    loud["experts"][:, 2] *= 1000
    loud["twin"][0] *= 1000
    optimizer = per_head_muon(0.02, dimension_numbers=NUMBERS)
    quiet, loud = (train(optimizer, params, [each])[0] for each in (gradient, loud))
    for name in SHAPES:
        assert error(loud[name] - params[name], quiet[name] - params[name]) < 1e-3


def test_sharded_blocks_are_orthogonalised_whole_and_only_once():
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices()[:4])
    layout = {"heads": (None, "a", "b"), "experts": (None, None, ("b", "a")), "one": ("a", "b")}
    layout["twin"] = (None, None, None, ("b", "a"))
    where = {name: NamedSharding(mesh, PartitionSpec(*spec)) for name, spec in layout.items()}
    trees, optimizer = random_trees(SHAPES, 4), per_head_muon(0.02, dimension_numbers=NUMBERS)
    sharded = [jax.device_put(tree, where) for tree in trees]
    got, want = (train(optimizer, each[0], each[1:])[-1] for each in (sharded, trees))
    for name in SHAPES:
        assert got[name].sharding.is_equivalent_to(where[name], got[name].ndim)
        assert error(got[name] - trees[0][name], want[name] - trees[0][name]) < 1e-4, name

    each, whole = (
        matmul_flops(jax.make_jaxpr(optimizer.update)(x, optimizer.init(x), x))
        for x in (sharded[0], trees[0])
    )
    lone = 5 * 2 * 8 * 8 * (12 + 8 + 12)  # A lone block cannot be shared out.
    assert each == (whole - lone) / 4 + lone


def test_bad_dimension_numbers_are_named():
    with pytest.raises(ValueError, match=r"\['w'\].*distinct axes"):
        per_head_muon(0.1, dimension_numbers={"w": MuonDimensionNumbers(0, 2)}).init({"w": np.ones((2, 2))})
