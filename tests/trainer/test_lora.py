"""Adapters, frozen parts and packed experts, against models that hold plain weights."""

import dataclasses
import json
import shutil
import types

import jax
import numpy as np
import pytest

import k3train
from k3train.checkpoint.export.parity import parity
from k3train.checkpoint.export.write import export
from k3train.checkpoint.load import read_weights
from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.source import open_source
from k3train.checkpoint.steps import MILESTONE
from k3train.checks.verify import verify
from k3train.config.files import load_config, to_yaml
from k3train.core.params import fill, values
from k3train.errors import InputError
from k3train.model.tuning import is_adapter
from k3train.ops import mx
from k3train.storage import as_path
from k3train.tokenizers.base import ByteTokenizer
from k3train.trainer.finetune import with_new_tokens
from k3train.trainer.program import Program
from k3train.trainer.resume import tidy_checkpoints
from k3train.trainer.step import gradients
from tests.checkpoint import sources
from tests.toys import random_batch, random_weights
from tests.trainer import runs
from tests.trainer.commands import assert_exit
from tests.vectors import error

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")

IDS = np.array([[5, 257, 9, 258, 260, 70, 33, 259, 2, 1]], np.int32)
EVERYWHERE = ("attention", "dense", "shared_experts", "latent", "routed_experts")


def tuned(corpus, lora=None, **changes):
    changes["train"] = {"steps": 6} | changes.get("train", {})
    lora = {"rank": 4, "token_ids": (258, 259)} | (lora or {})
    return runs.toy(corpus, lora=lora, optimizer={"peak_lr": 0.03}, checkpoint={"every": 3}, **changes)


@pytest.fixture(scope="module")
def bases(corpus, tmp_path_factory):
    """A checkpoint, and its export with packed experts."""
    folder, config = tmp_path_factory.mktemp("bases"), runs.toy(corpus)
    plain = k3train.build(config)
    k3train.save(fill(plain, random_weights(plain)), folder / "plain")
    export(folder / "plain", folder / "packed", "mxfp4")
    return folder


@pytest.fixture(scope="module")
def adapter(corpus, bases, quick):
    runs.train(tuned(corpus), bases / "adapter", init_from=bases / "packed")
    return bases / "adapter"


def by_hand(weights, scale, ids):
    """Plain weights from any forms, in NumPy."""
    found = {path: np.array(x) for path, x in weights.items() if "_lora_" not in path and "_mx_" not in path}
    for path in (path.removesuffix("_mx_codes") for path in weights if path.endswith("_mx_codes")):
        codes = np.asarray(weights[f"{path}_mx_codes"])
        codes = np.stack([codes & 15, codes >> 4], -2).reshape(*codes.shape[:-2], -1, codes.shape[-1])
        size = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
        exponents = np.repeat(np.asarray(weights[f"{path}_mx_scales"], int) - 127, 32, -2)
        found[path] = (size * 2.0**exponents).astype(np.float32)
    for path in (path.removesuffix("_lora_a") for path in weights if path.endswith("_lora_a")):
        a, b = np.asarray(weights[f"{path}_lora_a"]), np.asarray(weights[f"{path}_lora_b"])
        found[path] += scale * (a @ b.reshape(*b.shape[: a.ndim - 1], -1)).reshape(found[path].shape)
    found["embed_tokens"][list(ids)] += weights["embed_tokens_lora_rows"]
    found["lm_head"][:, list(ids)] += weights["lm_head_lora_rows"]
    return found


@pytest.mark.parametrize("qat", [0, pytest.param(None, marks=pytest.mark.long)])
def test_the_gradients_follow_from_those_of_the_merged_weights(corpus, qat):
    config = tuned(corpus, {"targets": EVERYWHERE, "alpha": 6.0}, qat={"start_step": qat})
    ours = Program(config, jax.devices()[:1])
    plain = Program(dataclasses.replace(config, lora=type(config.lora)()), jax.devices()[:1])
    weights, batch = random_weights(ours.model), random_batch(4, 32, 262)
    merged = by_hand(weights, 1.5, config.lora.token_ids)
    (got, stats), (want, expected) = (
        jax.jit(gradients, static_argnums=0)(
            x.objective, fill(x.model, jax.device_put(w, x.everywhere)), x.put(batch)
        )
        for x, w in ((ours, weights), (plain, merged))
    )
    assert abs(stats["loss"] - expected["loss"]) < 1e-5 and all(map(is_adapter, got)) and len(got) > 40
    for path in (path.removesuffix("_lora_a") for path in got if path.endswith("_lora_a")):
        a, b = weights[f"{path}_lora_a"], weights[f"{path}_lora_b"]
        b, whole = (np.reshape(x, (*x.shape[: a.ndim - 1], -1)) for x in (b, want[path]))
        assert error(got[f"{path}_lora_a"], 1.5 * whole @ b.swapaxes(-1, -2)) < 1e-3, path
        assert error(np.reshape(got[f"{path}_lora_b"], b.shape), 1.5 * a.swapaxes(-1, -2) @ whole) < 1e-3, (
            path
        )
    assert error(got["embed_tokens_lora_rows"], np.asarray(want["embed_tokens"])[258:260]) < 1e-3
    assert error(got["lm_head_lora_rows"], np.asarray(want["lm_head"])[:, 258:260]) < 1e-3


def test_a_packed_model_is_small_and_gives_the_same_logits_and_text(bases, tmp_path):
    packed, plain = k3train.load(bases / "packed"), k3train.load(bases / "packed", packed=False)
    held = sum(x.nbytes for path, x in values(packed).items() if ".w" in path)
    assert held / sum(x.size for path, x in values(plain).items() if ".w" in path) == 17 / 32
    assert error(packed(IDS), plain(IDS)) < 1e-6
    np.testing.assert_equal(k3train.hf_tensors(packed), k3train.hf_tensors(plain))
    k3train.save(packed, tmp_path / "saved")
    np.testing.assert_equal(*(jax.device_get(values(x)) for x in (k3train.load(tmp_path / "saved"), plain)))
    with pytest.raises(InputError, match="not trained with QAT"):
        k3train.load(bases / "plain", packed=True)


@pytest.mark.long
def test_a_packed_model_decodes_as_a_plain_one(bases):
    models = [k3train.load(bases / "packed", packed=packed) for packed in (True, False)]
    for prompts in ([[1, 2, 3]], [[1, 2, 3], [4], [7, 7]]):  # With fewer pairs than experts, and more.
        got, want = (k3train.generate(x, prompts, max_tokens=12, temperature=0) for x in models)
        assert [list(x) for x in got] == [list(x) for x in want]


def test_an_adapters_checkpoint_holds_it_alone_and_exports_merged(adapter, bases, tmp_path):
    saved, base = runs.arrays(adapter, 6), jax.device_get(values(k3train.load(bases / "packed")))
    step = json.loads((adapter / "checkpoints/6/run/run.json").read_text())
    assert all(map(is_adapter, step["checksums"]["weights"])) and step["format_version"] == 2
    assert all("_lora_" in name or "." not in name for name in step["checksums"]["training"])
    assert (losses := runs.column(adapter, "loss"))[-1] < losses[0] - 0.3

    loaded = k3train.load(adapter)
    want = by_hand(base | {path: saved[path] for path in step["checksums"]["weights"]}, 2, (258, 259))
    assert error(loaded(IDS), fill(k3train.load(bases / "packed", packed=False), want)(IDS)) < 1e-5
    export(adapter, tmp_path / "f32", "f32")
    assert error(k3train.load(tmp_path / "f32")(IDS), loaded(IDS)) < 1e-5
    export(adapter, tmp_path / "mxfp4", "mxfp4")
    before, after = sources.stored(bases / "packed"), sources.stored(tmp_path / "mxfp4")
    changed = {name.split(".")[-2] for name in before if before[name].tobytes() != after[name].tobytes()}
    assert {"q_proj", "kv_b_proj", "lm_head", "down_proj"} <= changed
    assert not changed & {"w1", "w2", "w3", "gate", "norm", "self_attn", "routed_expert_up_proj"}


def test_a_resume_equals_an_unbroken_run_and_finds_a_base_that_has_moved(corpus, adapter, bases, tmp_path):
    shutil.copytree(bases / "packed", tmp_path / "here/base")
    runs.train(tuned(corpus, train={"stop_step": 3}), tmp_path / "here/run", init_from=tmp_path / "here/base")
    (tmp_path / "here/base/LICENSE").write_text("Terms")
    (tmp_path / "here").rename(tmp_path / "there")
    runs.train(tuned(corpus, qat={"start_step": 0}), tmp_path / "there/run")
    runs.assert_same_run(tmp_path / "there/run", adapter)
    export(tmp_path / "there/run", tmp_path / "out", "bf16")
    assert (tmp_path / "out/LICENSE").read_text() == "Terms"


def test_a_base_that_is_gone_or_changed_is_refused(corpus, bases, tmp_path, monkeypatch):
    shutil.copytree(bases / "packed", tmp_path / "base")
    runs.train(tuned(corpus, train={"stop_step": 1}), tmp_path / "run", init_from=tmp_path / "base")
    (shard,) = (tmp_path / "base").glob("*.safetensors")
    content = shard.read_bytes()
    shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    before, resumed = runs.contents(tmp_path / "run"), tuned(corpus, qat={"start_step": 0})
    for use in (k3train.load, lambda x: export(x, tmp_path / "out", "f32"), lambda x: runs.train(resumed, x)):
        with pytest.raises(InputError, match="holds other weights"):
            use(tmp_path / "run")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(InputError, match="that is gone.*K3TRAIN_BASE"):
        k3train.load(tmp_path / "run")
    assert runs.contents(tmp_path / "run") == before
    monkeypatch.setenv("K3TRAIN_BASE", str(bases / "packed"))
    k3train.load(tmp_path / "run")


def test_a_rollback_of_the_bases_run_keeps_the_step_under_an_adapter(tmp_path):
    for step in (3, 6):
        (tmp_path / f"{step}.undone").mkdir()
    (tmp_path / "6.undone" / MILESTONE).touch()
    tidy_checkpoints(types.SimpleNamespace(checkpoints=as_path(tmp_path)), {}, restored=True)
    assert [path.name for path in tmp_path.iterdir()] == ["6.undone"]


@pytest.mark.long
def test_the_bases_own_run_keeps_the_step_under_an_adapter(corpus, tmp_path):
    runs.train(runs.toy(corpus, train={"stop_step": 1}, qat={"start_step": 0}), tmp_path / "base")
    runs.train(tuned(corpus, train={"stop_step": 1}), tmp_path / "run", init_from=tmp_path / "base")
    want = k3train.load(tmp_path / "run")(IDS)
    runs.train(runs.toy(corpus, qat={"start_step": 0}, checkpoint={"every": 2}), tmp_path / "base")
    assert runs.saved(tmp_path / "base") == [1, 8, 10, 12]
    np.testing.assert_array_equal(k3train.load(tmp_path / "run")(IDS), want)


@pytest.mark.long
def test_a_fresh_adapter_changes_nothing_and_training_changes_no_frozen_bit(corpus, bases):
    program = Program(tuned(corpus, {"targets": EVERYWHERE}, qat={"start_step": 0}), jax.devices()[:1])
    state = program.initial_state(read_weights(open_source(bases / "packed"), program.model))
    fresh = fill(program.model, state.params | state.biases)
    assert error(fresh(IDS), k3train.load(bases / "packed")(IDS)) < 1e-6
    before, step = jax.tree.map(np.array, state.params | state.biases), program.start_compiling().result()
    for seed in range(3):
        batch = random_batch(4, 32, 262, seed)
        batch.inputs[:, 0] = 258
        state, _ = step(state, program.put(batch), np.float32(0.01))
    for path, x in (state.params | state.biases).items():
        assert np.array_equal(x, before[path]) != is_adapter(path), path


@pytest.mark.long
@pytest.mark.parametrize("base", ["plain", "packed"])
def test_adapters_on_experts_merge_into_the_model_that_was_trained(corpus, bases, tmp_path, base):
    config = tuned(corpus, {"targets": ("routed_experts",), "alpha": 64.0}, eval={"every": 6})
    trained = runs.train(config, tmp_path / "run", init_from=bases / base)["eval_loss"]
    assert trained < runs.column(tmp_path / "run", "loss")[0] - 0.2
    if base == "plain":
        with pytest.raises(InputError, match="rounding would undo them"):
            export(tmp_path / "run", tmp_path / "out", "mxfp4")
    export(tmp_path / "run", tmp_path / "out", "mxfp4" if base == "packed" else "f32")
    ours, exported = (k3train.load(tmp_path / name) for name in ("run", "out"))
    for path in (path for path in values(ours) if ".w" in path):
        assert error(values(exported)[path], values(ours)[path]) < 1e-6
    # A run at a rate of nearly 0 evaluates the merged model as the trainer evaluated the adapted one.
    still = runs.toy(
        corpus, train={"steps": 1}, optimizer={"peak_lr": 1e-12, "balancing": "none"}, eval={"every": 1}
    )
    assert (
        abs(runs.train(still, tmp_path / "again", init_from=tmp_path / "run")["eval_loss"] - trained) < 1e-5
    )


@pytest.mark.long
def test_frozen_parts_stay_in_a_whole_checkpoint(corpus, bases, tmp_path):
    shutil.copytree(bases / "packed", tmp_path / "base")
    config = runs.toy(corpus, train={"freeze": ("routed_experts", "attention", "routers"), "steps": 4})
    runs.train(config, tmp_path / "run", init_from=tmp_path / "base")
    shutil.rmtree(tmp_path / "base")
    before, after = (values(k3train.load(x)) for x in (bases / "packed", tmp_path / "run"))
    for path in before:
        is_frozen = ".read." not in path and any(
            x in path for x in (".kda.", ".mla.", ".w", "moe.gate", "bias")
        )
        # Nothing comes before the first sub-layer, so its query has no gradient.
        assert np.array_equal(before[path], after[path]) == is_frozen or "kda.read.res_proj" in path, path
    assert not any(
        ".mla.q" in name for name in read_metadata(tmp_path / "run/checkpoints/4").checksums["training"]
    )
    export(tmp_path / "run", tmp_path / "out", "f32")
    assert error(k3train.load(tmp_path / "out")(IDS), k3train.load(tmp_path / "run")(IDS)) < 1e-6


@pytest.mark.long
def test_an_adapter_on_an_adapter_with_a_new_mtp_layer(corpus, adapter, tmp_path):
    config = tuned(corpus, {"whole": ("head",)}, model={"mtp_layers": 1}, train={"stop_step": 2})
    runs.train(config, tmp_path / "run", init_from=adapter)
    runs.train(config, tmp_path / "run", init_from=adapter, overrides={"train.stop_step": 3})
    saved = read_metadata(tmp_path / "run/checkpoints/3").checksums["weights"]
    assert {"lm_head", "mtp.ffn.w1", "mtp.ffn.bias", "embed_tokens_lora_rows"} <= saved.keys()
    export(tmp_path / "run", tmp_path / "out", "f32")
    assert error(k3train.load(tmp_path / "out")(IDS), k3train.load(tmp_path / "run")(IDS)) < 1e-5


@pytest.mark.long
def test_a_later_run_without_qat_exports_the_experts_that_it_saw(corpus, bases, tmp_path):
    config = tuned(corpus, qat={"start_step": 0}, train={"stop_step": 1})
    runs.train(config, tmp_path / "first", init_from=bases / "plain")
    runs.train(config, tmp_path / "second", init_from=tmp_path / "first", overrides={"qat.start_step": None})
    assert parity(export(tmp_path / "second", tmp_path / "out", "f32"))["export"]["max_difference"] < 1e-5
    got, want = (values(k3train.load(x, packed=False)) for x in (tmp_path / "out", bases / "packed"))
    np.testing.assert_array_equal(got["stack.moe.w1"], want["stack.moe.w1"])


@pytest.mark.long
def test_verify_brings_a_base_of_its_own(corpus):
    assert [
        check for check in verify(tuned(corpus, train={"batch_size": 16})).checks if not check.passed
    ] == []


def test_new_chat_tokens_must_be_able_to_learn(corpus):
    before = ByteTokenizer()
    before.specials = {"[EOS]": before.eos_id}
    for config, message in [
        (tuned(corpus), "must include the new chat tokens"),
        (runs.toy(corpus, train={"freeze": ("embedding",)}), "with the embedding frozen"),
    ]:
        with pytest.raises(InputError, match=message):
            with_new_tokens(config, before, ByteTokenizer())


def test_what_cannot_be_done_is_refused(corpus, adapter, bases, tmp_path):
    start = {"init_from": bases / "packed"}
    for config, workdir, options, message in [
        (tuned(corpus), tmp_path, {}, "needs a model to adapt"),
        (tuned(corpus, {"token_ids": (288,)}), tmp_path, start, "288 is not one of"),
        (tuned(corpus, {"targets": (), "token_ids": ()}), tmp_path, start, "nothing to train"),
        (tuned(corpus, {"rank": 8}), adapter, start, "lora.rank: 4 -> 8"),
        (tuned(corpus, qat={"start_step": 2}), adapter, start, "frozen experts"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.train(config, workdir, **options)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="lora.alpha: has no effect without lora.rank"):
        load_config("smoke", {"lora.alpha": 8})


def test_frozen_weights_are_held_once_in_the_compute_type(corpus):
    config = tuned(corpus, qat={"start_step": 0}, compute={"dtype": "bfloat16"})
    state = Program(config, jax.devices()[:1]).abstract_state
    types = {path: x.dtype.name for path, x in state.params.items()}
    assert types["stack.kda.q_proj"] == types["lm_head"] == "bfloat16" and "stack.moe.w1" not in types
    assert types["stack.moe.gate"] == types["stack.kda.q_proj_lora_a"] == "float32"
    assert all(map(is_adapter, state.optimizer.momentum))


def test_unpacking_equals_the_plain_table():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(256, size=(3, 32, 5), dtype="u1"), rng.integers(1, 250, (3, 2, 5), "u1")
    rows = {"embed_tokens": np.zeros((1, 1)), "lm_head": np.zeros((1, 1))}
    forms = {"w_mx_codes": codes, "w_mx_scales": scales, "embed_tokens_lora_rows": 0, "lm_head_lora_rows": 0}
    want = by_hand(rows | forms, 1, ())["w"]
    normal = np.abs(want) >= np.finfo("f4").tiny
    for dtype in ("float32", "bfloat16"):
        got = np.asarray(mx.Packed(codes, scales).unpacked(dtype), "f4")
        np.testing.assert_array_equal(got[normal | (want == 0)], want[normal | (want == 0)])


@pytest.mark.long
def test_two_processes_train_as_one_does_and_resume(corpus, adapter, bases, commands, tmp_path):
    (config := tmp_path / "toy.yaml").write_text(to_yaml(tuned(corpus, mesh={"expert": 2})))
    for stop in (3, None):
        flags = f"--init-from={bases / 'packed'}", f"--config.train.stop_step={stop}"
        assert_exit(commands.train(str(config), tmp_path / "run", *flags, processes=2), 0)
    np.testing.assert_allclose(*(runs.column(x, "loss") for x in (tmp_path / "run", adapter)), atol=1e-3)
    mesh = jax.make_mesh((2, 2), ("data", "expert"), devices=jax.devices()[:4])
    got, want = (values(k3train.load(adapter, mesh=each)) for each in (mesh, None))
    assert max(error(got[path], want[path]) for path in want if want[path].any()) < 1e-6
