import jax
import numpy as np
import pytest

from k3train.core.params import fill, specs
from k3train.execution.model import Model
from k3train.model.setup import Tokens
from k3train.optim.recipe import build_optimizer, next_biases, qk_clip
from k3train.optim.schedules import learning_rate
from tests.toys import config, random_weights


def test_qk_clip_shrinks_only_the_hot_head_and_to_the_threshold():
    model = Model(config(model__num_attention_heads=3).model)
    weights, x = random_weights(model), np.random.default_rng(0).standard_normal((1, 1, 32), np.float32)

    @jax.jit
    def max_logit(weights):
        mla = jax.tree.map(lambda x: x[0], fill(model, weights).stack["mla"])
        return mla(x, Tokens(np.ones((1, 1), int), model.setup))[1]["max_logit"].value

    # With one token, scaling a head's queries sets its only logit.
    weights["stack.mla.q_b_proj"] *= (np.float32([400, -400, 50]) / np.asarray(max_logit(weights)))[:, None]
    np.testing.assert_allclose(max_logit(weights), [400, -400, 50], rtol=1e-4)
    clipped = qk_clip(weights, specs(model), {"stack.mla.max_logit": max_logit(weights)[None]}, 100.0)
    np.testing.assert_allclose(max_logit(clipped), [100, -400, 50], rtol=1e-4)
    factors = {"stack.mla.q_b_proj": [0.5] * 16 + [0.25] * 8, "stack.mla.k_b_proj": 0.5}
    for path, before in weights.items():
        expected = before.copy()
        if path in factors:
            expected[:, :, 0] *= factors[path]
        np.testing.assert_allclose(clipped[path], expected, rtol=1e-4, err_msg=path)


def test_a_missing_statistic_is_an_error():
    model = Model(config().model)
    with pytest.raises(KeyError, match="stack.mla.max_logit"):
        qk_clip(random_weights(model), specs(model), {}, 100.0)


def test_the_sign_step_moves_each_layers_biases_towards_its_own_mean_load():
    cfg = config(optimizer__balancing="sign", optimizer__balance_step=0.25).optimizer
    load = np.int32([[0, 4, 5, 7], [50, 51, 50, 50], [0, 0, 0, 0]])
    bias = np.random.default_rng(0).standard_normal(load.shape, np.float32)
    (got,) = next_biases(cfg, {"stack.moe.bias": bias}, {"stack.moe.load": load}, 2).values()
    np.testing.assert_allclose((got - bias) / 0.25, [[1, 0, -1, -1], [1, -1, 1, 1], [0, 0, 0, 0]], atol=1e-5)


def plain_muon_direction(gradient):
    """Newton-Schulz acts on each singular value alone."""
    u, s, vt = np.linalg.svd(np.float64(gradient), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return 0.2 * max(gradient.shape) ** 0.5 * (u * s) @ vt


@pytest.mark.parametrize("per_head", [True, False])
def test_muon_takes_heads_apart_or_together_and_experts_always_apart(per_head):
    cfg = config(optimizer__per_head=per_head, optimizer__weight_decay=0)
    heads, experts = paths = "stack.kda.q_proj", "stack.moe.w1"
    model = Model(cfg.model)
    gradients, own = ({path: x[path] for path in paths} for x in (random_weights(model), specs(model)))
    optimizer = build_optimizer(cfg.optimizer, own, 1.0, np.float32)
    got, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)
    for ours, g_DHK in zip(got[heads], gradients[heads], strict=True):
        blocks = g_DHK.swapaxes(0, 1) if per_head else [g_DHK.reshape(len(g_DHK), -1)]
        want = np.concatenate([plain_muon_direction(block) for block in blocks], axis=1)
        np.testing.assert_allclose(-ours, want.reshape(g_DHK.shape), atol=1e-4)
    want = [plain_muon_direction(block) for block in gradients[experts][-1]]
    np.testing.assert_allclose(-got[experts][-1], want, atol=1e-4)


def test_each_parameter_gets_the_recipes_treatment():
    found = specs(Model(config().model))
    by_name = {path.split(".", 2)[-1]: spec for path, spec in found.items()}
    per_head = {name for name, spec in by_name.items() if spec.matrix == (-3, -1)}
    adamw = {name.rpartition(".")[2] for name, spec in by_name.items() if spec.matrix is None}
    assert per_head == {"q_proj", "k_proj", "v_proj", "q_b_proj", "k_b_proj", "v_b_proj"}
    assert {name for name in adamw if "norm" not in name} == {
        *("embed_tokens", "lm_head", "A_log", "dt_bias", "res_proj", "q_conv1d", "k_conv1d", "v_conv1d")
    }
    assert all(spec.matrix is None for name, spec in by_name.items() if "norm" in name)
    assert {name for name, spec in by_name.items() if not spec.decay} == {"A_log", "dt_bias"}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.1, 10: 1.0, 340: 0.775, 505: 0.55, 1000: 0.1}),
        ("wsd", {1: 0.1, 10: 1.0, 800: 1.0, 900: 0.55, 1000: 0.1}),
    ],
)
def test_schedules(schedule, rates):
    long, short = (
        config(optimizer__peak_lr=2.0, optimizer__schedule=schedule, train__steps=steps)
        for steps in (1000, 1)
    )
    assert {step: learning_rate(long, step) / 2 for step in rates} == pytest.approx(rates)
    assert learning_rate(short, 1) == 2.0
