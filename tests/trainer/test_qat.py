"""Quantisation-aware training: the layer against a dense loop, every mesh, and when it starts."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import k3train
from k3train.checks.equivalence import compare, run_steps
from k3train.config.execution import MeshConfig
from k3train.config.qat import QatConfig
from k3train.core.mesh import device_count
from k3train.core.params import fill, values
from k3train.errors import InputError
from k3train.execution.model import Model, on_shards, stored_specs
from k3train.model.moe import MoE
from k3train.model.setup import Setup, Tokens
from k3train.parallel.weights import quantize_weights
from k3train.trainer.program import Program
from tests.toys import config, random_batch, random_state, random_weights
from tests.trainer import runs
from tests.vectors import error

pytest_plugins = ["tests.trainer.fixtures"]

EXPERTS = ("w1", "w3", "w2")


def rounded(x, kind, rule, axis=-1):
    """By the formulas of the OCP report, with logarithms and the casts of ml_dtypes."""
    x, largest = np.moveaxis(np.float64(x), axis, -1), float(ml_dtypes.finfo(kind).max)
    groups = x.reshape(*x.shape[:-1], -1, 32)
    peak = np.abs(groups).max(-1, keepdims=True)
    exponent = np.floor(np.log2(peak)) - np.floor(np.log2(largest))
    exponent += (rule == "even") * (peak >= 1.75 * 2 ** np.floor(np.log2(peak)))
    scale = 2 ** (np.ceil(np.log2(peak / largest)) if rule == "rceil" else exponent)
    elements = np.float32(np.clip(groups / scale, -largest, largest)).astype(kind)
    return np.float32(np.moveaxis((elements.astype(float) * scale).reshape(x.shape), -1, axis))


def straight_through(x, *how):
    still = jax.lax.stop_gradient(x)
    return x - still + jax.pure_callback(lambda x: rounded(x, *how), still, still)


@pytest.mark.parametrize("qat", [QatConfig(1), QatConfig(1, "even", "floor")])
def test_the_layer_matches_a_dense_loop(qat):
    cfg = config(model__moe_intermediate_size=64, model__num_shared_experts=0).model
    layer, rng = MoE(cfg), np.random.default_rng(0)
    weights, (x, probe) = random_weights(layer), rng.standard_normal((2, 1, 12, 32), np.float32)

    def ours(weights, x):
        working = quantize_weights(fill(layer, weights), MeshConfig(data=1), qat)
        return (working(x, Tokens(jnp.ones((1, 12), int), Setup(qat=qat)))[0] * probe).sum()

    def dense(w, x):
        def narrow(x):
            return straight_through(x, ml_dtypes.float8_e4m3fn, qat.activation_rule)

        w1, w3, w2 = (straight_through(w[n], ml_dtypes.float4_e2m1fn, qat.weight_rule, -2) for n in EXPERTS)
        scores = jax.nn.sigmoid(x[0] @ w["gate"])
        biased = jax.lax.stop_gradient(scores + w["bias"])
        shares = scores * (biased >= jnp.sort(biased)[:, -2:-1])
        latent = narrow(x[0] @ w["routed_expert_down_proj"])
        gate, up, a, b = latent @ w1, latent @ w3, cfg.activation_situ_beta, cfg.activation_situ_linear_beta
        outputs = narrow(a * jnp.tanh(gate / a) * jax.nn.sigmoid(gate) * b * jnp.tanh(up / b)) @ w2
        y = jnp.einsum("se,esl->sl", cfg.routed_scaling_factor * shares / shares.sum(1)[:, None], outputs)
        y *= w["routed_expert_norm"] / jnp.sqrt((y * y).mean(-1, keepdims=True) + cfg.rms_norm_eps)
        return (y @ w["routed_expert_up_proj"] * probe).sum()

    got, want = (jax.jit(jax.value_and_grad(f, (0, 1)))(weights, x) for f in (ours, dense))
    assert all(np.abs(want[1][0][name]).max() > 0 for name in EXPERTS)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert error(a, b) < 1e-5 if np.any(b) else not np.any(a)


def program(**overrides):
    cfg = config(model__num_hidden_layers=3, qat__start_step=1, **overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


@pytest.mark.parametrize(
    ("rule", "overrides"),
    [
        ("floor", {"mesh__data": 8, "mesh__context": 2}),
        ("even", {"mesh__stage": 2, "mesh__expert": 2, "mesh__data": 2, "mesh__context": 2}),
        # A shard of 24 holds the end of one group and the start of the next.
        ("rceil", {"mesh__data": 4, "model__routed_expert_hidden_size": 96, "model__num_experts": 3}),
    ],
)
def test_shards_are_rounded_as_the_whole_is(rule, overrides):
    sharded = program(qat__weight_rule=rule, **overrides)
    state = random_state(sharded)
    model = fill(sharded.model, state.params | state.biases)
    got = values(jax.jit(on_shards(Model.quantized, model, (), stored_specs(model)))(model))
    assert any(state.params[f"stack.moe.{n}"].addressable_shards[0].data.shape[-2] % 32 for n in EXPERTS)
    for path, x in state.params.items():
        routed = path.removeprefix("stack.moe.") in EXPERTS
        want = rounded(x, ml_dtypes.float4_e2m1fn, rule, -2) if routed else x
        np.testing.assert_array_equal(got[path], want, path)


def test_weights_are_rounded_once_a_step():
    def maxima(jaxpr, looped=False):
        """Of groups along a weight's input axis, and whether each is inside a loop."""
        for equation in jaxpr.eqns:
            if equation.primitive.name == "reduce_max" and equation.invars[0].aval.dtype == jnp.int32:
                yield from [looped] * (equation.invars[0].aval.shape[-3:] == (1, 32, 32))
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from maxima(inner, looped or equation.primitive.name in ("scan", "while"))

    assert list(maxima(program(train__microbatches=4).trace().jaxpr.jaxpr)) == [False] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        {"mesh__stage": 2, "mesh__data": 2, "mesh__expert": 2, "mesh__context": 2, "train__microbatches": 2},
        {"mesh__replica": 2, "mesh__expert": 2, "mesh__dispatch": "plain", "compute__remat": "none"},
        {"mesh__data": 2, "mesh__expert": 2, "mesh__domain": 1, "mesh__keep_weights": False},
    ],
)
def test_a_mesh_takes_the_same_first_step(overrides):
    """Later steps are not compared: a weight that differs by rounding may get another 4-bit code."""
    batches = [random_batch(8, 64, 288)]
    got, want = (run_steps(each, random_state(each), batches) for each in (program(**overrides), program()))
    assert [check for check in compare(got, want) if not check.passed] == []


@pytest.mark.long
def test_bfloat16_is_close_to_float32():
    """Both experts are always chosen, so that no route can flip."""
    programs = (program(model__num_experts=2, compute__dtype=dtype) for dtype in ("bfloat16", "float32"))
    got, want = (run_steps(each, random_state(each), [random_batch(8, 64, 288)]) for each in programs)
    assert abs(got.losses[0] - want.losses[0]) < 0.03
    for name in EXPERTS:
        a, b = (run.first_gradients[f"stack.moe.{name}"].ravel() for run in (got, want))
        assert a @ b > 0.9 * np.linalg.norm(a) * np.linalg.norm(b)


@pytest.mark.long
def test_it_starts_at_its_step_however_the_run_got_there(corpus, tmp_path):
    def train(name, init_from=None, **changes):
        runs.train(runs.toy(corpus, **changes), tmp_path / name, init_from=init_from)
        return runs.column(tmp_path / name, "loss")

    six, late = {"stop_step": 6}, {"start_step": 4}
    plain, planned = train("plain", train=six), train("planned", train=six, qat=late)
    assert plain[:3] == planned[:3] and plain[3] != planned[3]
    for stop in (2, 3):  # Switched on before the step that it starts at, and right at it.
        train(f"resumed-{stop}", train={"stop_step": stop})
        train(f"resumed-{stop}", train={"stop_step": 5, "allow_change": True}, qat=late)
        train(f"resumed-{stop}", train=six, qat=late)
        runs.assert_same_run(tmp_path / f"resumed-{stop}", tmp_path / "planned")

    assert k3train.load(tmp_path / "planned").setup.qat and not k3train.load(tmp_path / "plain").setup.qat
    source, two = tmp_path / "plain", {"stop_step": 2}
    full, second = train("full", source, train=two), train("second", source, train=two, qat={"start_step": 2})
    first = train("first", source, train=two, qat={"start_step": 1})
    assert first[0] != full[0] == second[0] and full[1] != second[1]
    # A quantised source stays so, when the run starts and when the same command resumes it.
    train("kept", tmp_path / "planned", train={"stop_step": 1})
    asked = train("asked", tmp_path / "planned", train=two, qat={"start_step": 0})
    assert (
        train("kept", tmp_path / "planned", train=two) == asked and k3train.load(tmp_path / "kept").setup.qat
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__moe_intermediate_size": 48}, "model.moe_intermediate_size: 48 must be a multiple of 32"),
        ({"model__routed_expert_hidden_size": 16}, "model.routed_expert_hidden_size: 16 must be a multiple"),
        ({"model__first_k_dense_replace": 4}, "leaves no routed experts"),
        ({"qat__activation_rule": "even"}, "qat.activation_rule"),
    ],
)
def test_what_cannot_be_quantised_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        config(qat__start_step=5, **changes)
