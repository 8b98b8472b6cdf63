"""Users' sub-layers, which the stack, the cache, the planner and the metrics know only by asking."""

import dataclasses
import json
import pathlib

import jax
import numpy as np
import pytest

import k3train
from k3train.checks.sublayers import check_sublayer
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.core.params import fill, initialize, matrix, shardings, values, vector
from k3train.errors import Damaged, InputError
from k3train.execution.build import unfilled
from k3train.execution.convert import plain_weights
from k3train.execution.model import Model
from k3train.execution.stack import PADDING
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup, Tokens
from tests.toys import random_weights, segments

FILE = pathlib.Path(__file__).with_name("own_layers.py")
IDS = np.random.default_rng(0).integers(0, 256, (2, 12))


def config(*entries, **keys):
    own = [{"code": f"{FILE}:{name}", "layers": layers, "replaces": slot} for name, layers, slot in entries]
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    sizes = {"model.num_hidden_layers": 2, "model.first_k_dense_replace": 2}
    return load_config("smoke", sizes | keys | {"model.sublayers": own})


def model_of(cfg, mesh=None):
    model = unfilled(cfg.model, cfg.compute, None, mesh)
    weights = random_weights(model)
    return fill(model, jax.device_put(weights, shardings(model, model.mesh)) if mesh else weights)


BOTH = ("RunningMean", [1, 2], "attention"), ("Probe", [1, 2], "ffn")


def test_a_state_is_rewound_by_reading_the_kept_tokens_again():
    module = jax.tree.map(lambda x: x[0], model_of(config(*BOTH)).stack["running_mean"])
    x, kept = np.random.default_rng(0).standard_normal((2, 6, 32), "f4"), np.arange(6) < np.array([[2], [5]])
    tokens = Tokens(np.ones((2, 6), int), Setup(speculative=True), np.zeros(2, int))
    _, speculated = module.speculate(np.where(kept[..., None], x, 7), tokens, module.empty_cache(2, 16, "f4"))
    cache = module.rewind(speculated, Tokens(jax.numpy.int32(kept), Setup(), np.zeros(2, int)))
    following = Tokens(jax.numpy.ones((2, 1), int), Setup(), kept.sum(1))
    got = module.decode(x[[0, 1], [2, 5], None], following, cache)[0][:, 0]
    np.testing.assert_allclose(got, module(x, tokens)[0][[0, 1], [2, 5]], atol=1e-5)


@pytest.mark.long
def test_a_model_of_such_sublayers_gives_the_same_text_with_guesses():
    model, prompts = model_of(config(*BOTH, model__mtp_layers=1)), [IDS[0, :2].tolist(), IDS[1, :5].tolist()]
    plain, guessed = (
        k3train.generate(model, prompts, max_tokens=8, temperature=0, draft_tokens=n) for n in (None, 3)
    )
    assert plain == guessed and len(plain[0]) == 8


def test_a_subclass_never_decodes_by_its_parents_mathematics():
    x, tokens = (
        np.ones((1, 2, 32), "f4"),
        Tokens(np.ones((1, 2), int), Setup(speculative=True), np.zeros(1, int)),
    )
    lazy, whole = (
        jax.tree.map(lambda x: x[0], model_of(config((name, [1], "attention"))).stack[kind])
        for name, kind in (("Negated", "negated"), ("NegatedThroughout", "negated_throughout"))
    )
    cache = whole.empty_cache(1, 16, "f4")
    with pytest.raises(InputError, match="Negated cannot generate"):
        lazy.speculate(x, tokens, cache)
    got, want = jax.jit(lambda: [method(x, tokens, cache)[0] for method in (whole.speculate, whole.decode)])()
    assert np.abs(want).max() > 0.01
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_an_edit_is_seen_and_a_saved_model_that_it_outdates_is_not_called_damaged(tmp_path):
    (file := tmp_path / "edited.py").write_text(FILE.read_text())
    cfg = load_config(config(), {"model.sublayers": [{"code": f"{file}:Probe", "layers": [1]}]})
    k3train.save(model_of(cfg), tmp_path / "model")
    for old, new in (("inner=4", "inner=5"), ("self.probe = ", "self.probe = self.more = ")):
        file.write_text(FILE.read_text().replace(old, new))
        with pytest.raises(InputError, match=r"reshapes stack\.probe") as caught:
            k3train.load(tmp_path / "model", trust_code=True)
        assert not isinstance(caught.value, Damaged)


def own_loss_and_gradient(model, ids):
    def loss(model):
        stats = model(IDS, segment_ids=ids, return_stats=True)[1]
        return stats["stack.probe.size_loss"].sum(), stats

    (_, stats), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(model)
    return jax.device_get((stats, grads.stack["probe"].probe[...]))


def test_a_loss_of_its_own_counts_real_tokens_and_has_a_gradient():
    model, ids = model_of(config(*BOTH)), segments([5, 4], [7], length=12)
    stats, gradient = own_loss_and_gradient(model, ids)
    assert stats["stack.probe.seen"].tolist() == [16, 16]
    # The loss is quadratic in the probe, so by Euler's theorem this product is twice the loss.
    products = (gradient * model.stack["probe"].probe[...]).sum((1, 2))
    np.testing.assert_allclose(products, 2 * stats["stack.probe.size_loss"], rtol=1e-5)


@pytest.mark.long
def test_that_loss_is_the_same_in_a_pipeline():
    cfg, ids = config(*BOTH), segments([5, 4], [7], length=12)
    mesh = jax.make_mesh((2, 2), ("stage", "data"), devices=jax.devices()[:4])
    sharded = model_of(cfg, mesh)
    got, want = (own_loss_and_gradient(model, ids) for model in (sharded, model_of(cfg)))
    assert got[0].pop("stack.probe.all").tolist() == [4 * 12] * 2  # The mesh adds two rows of padding.
    del want[0]["stack.probe.all"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, want)
    np.testing.assert_allclose(sharded.hidden_states(IDS), model_of(cfg).hidden_states(IDS), atol=1e-5)


@pytest.mark.long
def test_that_loss_is_the_same_when_weights_are_streamed():
    cfg, ids = config(*BOTH), segments([5, 4], [7], length=12)
    sharded = model_of(cfg, jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]))
    sharded = sharded.with_setup(mesh=dataclasses.replace(sharded.setup.mesh, keep_weights=False))
    assert sharded.setup.streams
    got, want = (own_loss_and_gradient(model, ids) for model in (sharded, model_of(cfg)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, want)


@pytest.mark.long
def test_training_minimises_that_loss_and_reports_the_statistics(tmp_path):
    cfg = config(*BOTH, train__steps=20, optimizer__peak_lr=0.03, optimizer__weight_decay=0)
    k3train.train(cfg, tmp_path, devices=jax.devices()[:1])
    first, *_, last = (json.loads(line) for line in (tmp_path / "metrics.jsonl").open())
    assert first["layers"]["seen"] == {"0": 8 * 64, "1": 8 * 64}
    assert last["layers"]["size_loss"]["1"] < first["layers"]["size_loss"]["1"] / 3


@pytest.mark.parametrize(
    ("name", "passed"),
    [
        ("RunningMean", [True, True, True]),
        ("Peeking", [False, False, False]),
        ("Leaking", [True, False, True]),
        ("ReadingPadding", [True, True, False]),
        ("ForTrainingOnly", [True, True]),
    ],
)
def test_verify_finds_a_look_ahead_a_leak_and_a_wrong_cache(name, passed):
    cfg = config((name, [1], "attention")).model
    assert [check.passed for check in check_sublayer(cfg, cfg.sublayers[0].kind)] == passed


def test_the_manuals_layer_passes_verify(tmp_path):
    page = (FILE.parents[2] / "docs" / "extending.md").read_text()
    (tmp_path / "shift.py").write_text(page.split("```python")[1].partition("```")[0])
    cfg = load_config(
        "smoke", {"model.sublayers": [{"code": f"{tmp_path}/shift.py:TokenShift", "layers": [1]}]}
    )
    assert [check.passed for check in check_sublayer(cfg.model, "token_shift")] == [True] * 3


def test_a_vector_may_start_with_a_value_for_each_head():
    module = {"rate": vector(np.arange(3), taps=2, heads=3)}
    assert initialize(module, jax.random.key(0))["rate"].tolist() == [[0, 1, 2]] * 2
    assert hash(module["rate"].spec) == hash(vector([0, 1, 2], taps=2, heads=3).spec)
    with pytest.raises(ValueError, match="cannot start at values of shape"):
        vector([1, 2], heads=3)


def test_a_matrix_whose_first_axis_is_not_its_input_is_refused():
    with pytest.raises(ValueError, match="in that order"):
        matrix(0.02, heads=2, channel=4, embed=8)


def test_check_traces_the_class_of_a_file_that_imports_its_neighbour(tmp_path, capsys):
    (tmp_path / "neighbouring_layers.py").write_text(FILE.read_text())
    (tmp_path / "variant.py").write_text("from neighbouring_layers import Alone, Probe")
    for name, code in (("Probe", 0), ("Alone", 2)):
        entries = [{"code": f"{tmp_path}/variant.py:{name}", "layers": [1]}]
        flag = f"--config.model.sublayers={json.dumps(entries)}"
        assert main(["train", "--check", "--config", "smoke", flag, f"--config.data.path={FILE}"]) == code
    assert "Alone must return" in capsys.readouterr().err


@pytest.mark.parametrize("chunks", [2, 3])
def test_a_pipeline_holds_any_pattern_of_them(chunks):
    cfg = config(
        ("RunningMean", [1, 5, 6], "attention"),
        ("Probe", [2, 5, 9], "ffn"),
        model__num_hidden_layers=9,
        model__first_k_dense_replace=1,
    ).model
    plan = plan_stages(cfg, chunks)
    slots = zip(plan.layers.ravel(), plan.template * chunks, strict=True)
    assert [(at, kinds) for at, kinds in slots if at != PADDING] == list(enumerate(cfg.layers))[1:]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Missing", "defines no Missing"),
        ("nnx", "must be a subclass of k3train.Sublayer"),
        ("Uncounted", "must define flops and saved_bytes"),
        ("WithLinear", r"make self\.linear"),
        ("Orphan", r"super\(\).__init__"),
        ("Alone", "must return an array of its input's shape and a dict"),
        ("Unmarked", "'mean' must be a Sum or a Max"),
    ],
)
def test_a_wrong_class_is_named(name, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda model: model(IDS), model_of(config((name, [1, 2], "attention"))))


def test_what_it_cannot_do_is_refused():
    cfg = config(("ForTrainingOnly", [1, 2], "attention"))
    with pytest.raises(InputError, match="ForTrainingOnly cannot generate"):
        k3train.generate(model_of(cfg), [[1]])
    with pytest.raises(InputError, match="ForTrainingOnly needs whole rows"):
        model_of(cfg, jax.make_mesh((2,), ("context",), devices=jax.devices()[:2]))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([("Probe", [3], "ffn")], "some layers from 1 to 2"),
        ([("Probe", [], "ffn")], "some layers from 1 to 2"),
        ([("Probe", [1], "ffn"), ("Alone", [1, 2], "ffn")], "already has layer 1"),
        ([("Probe", [1], "ffn"), ("Probe", [2], "ffn")], "no other sub-layer has"),
        ([("MLA", [1], "attention")], "no other sub-layer has"),
        ([("", [1], "ffn")], "must be file.py:Name"),
        ([("Probe", "all", "ffn")], "must be a list"),
    ],
)
def test_a_wrong_entry_is_named(entries, message):
    with pytest.raises(InputError, match=message):
        config(*entries)


def test_a_users_sublayer_sees_its_adapted_matrices_merged():
    cfg = config(*BOTH, lora__rank=2)
    tuned = Model(cfg.model, Setup(tuning=cfg.tuning))
    tuned = fill(tuned, random_weights(tuned))
    assert any(path.startswith("stack.running_mean.") and "_lora_" in path for path in values(tuned))
    np.testing.assert_allclose(tuned(IDS), fill(Model(cfg.model), plain_weights(tuned))(IDS), atol=1e-4)
