import dataclasses
import functools

import jax
import numpy as np
import pytest

from k3train.checks.equivalence import compare, run_steps
from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.core.mesh import device_count
from k3train.core.params import fill
from k3train.trainer.program import Program
from k3train.trainer.step import gradients
from tests.toys import config, random_batch, random_state, random_weights

# KDA with a dense feed-forward, then MLA with experts.
SMALL = {"model__num_hidden_layers": 2, "train__seq_len": 24}
BATCHES = [random_batch(8, 24, 288, seed) for seed in range(3)]


@functools.cache
def program(preset="smoke", **overrides):
    cfg = config(preset, **(SMALL if preset == "smoke" else {}) | overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


def run(program, steps=3):
    return run_steps(program, random_state(program), BATCHES[:steps])


def test_accumulation_weighs_by_tokens_and_advances_momentum_once():
    got, want = run(program(train__microbatches=4, compute__remat="none")), run(program())
    assert len({batch.sum() for batch in BATCHES[0].weights.reshape(4, -1)}) > 1
    assert [check for check in compare(got, want) if not check.passed] == []
    assert max(check.error for check in compare(got, want)[:4]) < 1e-3


@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize(("microbatches", "dtype"), [(1, "float32"), (4, "bfloat16")])
def test_each_histogram_totals_the_real_tokens(remat, microbatches, dtype):
    ours = program(compute__remat=remat, train__microbatches=microbatches, compute__dtype=dtype)
    model = fill(ours.model, random_weights(ours.model))
    histogram = jax.jit(lambda *args: gradients(ours.objective, *args)[1]["stack.moe.histogram"])(
        model, ours.put(BATCHES[0])
    )
    assert histogram.dtype == np.int32
    np.testing.assert_array_equal(histogram.sum(-1), np.full((1, 8), (BATCHES[0].segment_ids != 0).sum()))


@pytest.mark.long
def test_bfloat16_follows_float32_with_float32_state():
    narrow = program(compute__dtype="bfloat16")
    got, want = run(narrow), run(program())
    assert {x.dtype for x in (*got.changes.values(), *got.biases.values())} == {np.dtype("float32")}
    assert 0 < np.abs(got.losses - want.losses).max() < 0.03
    a, b = (np.concatenate([x.ravel() for x in each.first_gradients.values()]) for each in (got, want))
    assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.99


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted():
    ours = program()
    state, _ = ours.train_step(random_state(ours), ours.put(BATCHES[0]), np.float32(1e-2))
    before = jax.tree.map(np.array, state)
    state, report = ours.train_step(
        state, ours.put(BATCHES[1]._replace(weights=BATCHES[1].weights * np.nan)), np.float32(1e-2)
    )
    assert not report["finite"] and report["skipped"] == 1
    jax.tree.map(np.testing.assert_array_equal, state, before._replace(skipped=1))


def test_the_bias_set_by_a_step_balances_the_next():
    ours = program()
    state, loads = random_state(ours), []
    for _ in range(4):
        state, report = ours.train_step(state, ours.put(BATCHES[0]), np.float32(0))
        loads.append(report["stack.moe.load"].max() / report["stack.moe.load"].mean())
    assert loads[0] > 1.3 and loads[-1] < 1.15
    assert abs(state.biases["stack.moe.bias"].mean()) < 1e-6


def test_the_batch_hash_sees_order_and_every_token():
    ours, batch = program(), BATCHES[0]
    swapped = type(batch)(*(x[::-1] for x in batch))
    changed = batch._replace(inputs=batch.inputs ^ (np.arange(8 * 24).reshape(8, 24) == 100))
    hashes = [
        run_steps(ours, random_state(ours), [each]).reports[0]["batch_hash"]
        for each in (batch, swapped, changed)
    ]
    assert len({tuple(each) for each in hashes}) == 3


def test_fresh_weights_follow_the_recipe_on_any_mesh():
    got, want = (program(**mesh).initial_state() for mesh in ({"mesh__data": 2, "mesh__expert": 2}, {}))
    jax.tree.map(np.testing.assert_array_equal, got, want)
    params = jax.device_get(want.params)
    assert params["lm_head"].std() == pytest.approx(0.02, rel=0.05)
    assert 0.45 < np.abs(params["stack.kda.q_conv1d"]).max() <= 0.5
    assert 0.9 < np.abs(params["stack.moe.gate"]).max() * 32**0.5 <= 1
    assert not np.array_equal(params["stack.kda.q_proj"], params["stack.kda.k_proj"])
    step = np.logaddexp(0, params["stack.kda.dt_bias"])
    assert 0.001 <= step.min() < 0.01 < step.max() <= 0.1
    assert not params["stack.kda.A_log"].any() and not params["read.res_proj"].any()
    assert (params["read.norm"] == 1).all()


@pytest.mark.long
def test_every_model_key_changes_the_logits_or_the_first_weights():
    base = program()
    special = {"full_attn_layers": "[1]", "full_attn_interval": 1, "attention_residuals": False}
    for field in dataclasses.fields(ModelConfig):
        value = getattr(base.config.model, field.name)
        if field.name in ("mtp_layers", "draft", "vision", "sublayers"):  # Parts with tests of their own.
            continue
        changed = (
            special[field.name]
            if field.name in special
            else value - 1
            if isinstance(value, int)
            else value * 0.9
        )
        other = program(**{f"model__{field.name}": changed})
        if field.name == "initializer_range":
            a, b = (each.initial_state().params["lm_head"] for each in (other, base))
            np.testing.assert_allclose(a, b * 0.9, rtol=1e-5)
        else:
            a, b = (fill(each.model, random_weights(each.model)) for each in (other, base))
            a, b = (model(BATCHES[0].inputs[:1] % 200)[..., :200] for model in (a, b))
            assert np.abs(a - b).max() > 1e-7, field.name


OPTIMIZER_CHANGES = {
    "name": {"name": "adamw"},
    "per_head": {"per_head": False},
    "warmup_tokens": {"warmup_tokens": 500},
    "decay_tokens": {"schedule": "wsd", "decay_tokens": 700},
    "balancing": {"balancing": "none"},
    "balance_step": {"balancing": "sign", "balance_step": 0.01},
    "peak_lr": {"peak_lr": 1e-2},
    "schedule": {"schedule": "wsd"},
    "warmup_fraction": {"warmup_fraction": 0.5},
    "decay_fraction": {"schedule": "wsd", "decay_fraction": 0.75},
    "final_lr_fraction": {"final_lr_fraction": 1},
    "weight_decay": {"weight_decay": 0},
    "momentum": {"momentum": 0.5},
    "adam_b1": {"adam_b1": 0.5},
    "adam_b2": {"adam_b2": 0.5},
    "adam_eps": {"adam_eps": 1e-3},
    "clip_norm": {"clip_norm": None},
    "qk_clip": {"qk_clip": 1},
    "balance_bins": {"balance_bins": 10},
}


@functools.cache
def two_steps(**changes):
    one_layer = {"model__num_hidden_layers": 1, "model__first_k_dense_replace": 0, "train__steps": 4}
    overrides = {f"optimizer__{name}": value for name, value in changes.items()}
    result = run(program(**one_layer | overrides), steps=2)
    return np.concatenate([x.ravel() for x in (*result.changes.values(), *result.biases.values())])


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(field.name, marks=[pytest.mark.long] * (field.name != "name"))
        for field in dataclasses.fields(OptimizerConfig)
        if field.name != "options"  # They are a user's optimiser's, and tests/examples has one.
    ],
)
def test_every_optimiser_key_changes_two_steps(key):
    changes = OPTIMIZER_CHANGES[key]
    before = two_steps(**{name: value for name, value in changes.items() if name != key})
    assert np.abs(two_steps(**changes) - before).max() > 1e-5
