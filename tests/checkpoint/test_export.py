"""`k3train export`, and loading what it writes."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import k3train
from k3train.checkpoint.export import destination, parity, slices
from k3train.checkpoint.export.write import export
from k3train.checkpoint.source import open_source
from k3train.cli.main import main
from k3train.config.execution import MeshConfig
from k3train.config.qat import QatConfig
from k3train.core.mesh import build_mesh
from k3train.core.params import values
from k3train.errors import Damaged, InputError, K3Error
from k3train.execution.model import Model
from k3train.storage import as_path
from k3train.trainer.inputs import open_inputs
from tests.checkpoint.sources import files, save, stored, toy
from tests.toys import random_weights
from tests.trainer import runs
from tests.vectors import REFERENCE, vectors

pytest_plugins = ["tests.trainer.fixtures"]

quantized = jax.jit(Model.quantized)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tmp_path_factory.mktemp("plain"), toy())


@pytest.fixture(scope="module")
def with_qat(tmp_path_factory):
    run, workdir = toy(qat__start_step=4, qat__weight_rule="even"), tmp_path_factory.mktemp("with_qat")
    return save(save(workdir, run, 3), run, 4)


def test_the_reference_comes_back_bit_for_bit(tmp_path):
    assert export(REFERENCE / "tiny", tmp_path, "f32", shard_bytes=10**6).shards == 3
    got, want = stored(tmp_path), vectors(file="tiny/model.safetensors")
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in got.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in want.items()
    }
    ours, theirs = (json.loads((path / "config.json").read_text()) for path in (tmp_path, REFERENCE / "tiny"))
    assert ours == theirs | {"auto_map": ours["auto_map"], "language_model_only": True}
    assert (tmp_path / "model-00003-of-000003.safetensors").exists()


def test_bf16_rounds_all_but_what_the_release_keeps_in_f32(plain, tmp_path):
    export(plain, tmp_path, "bf16")
    got, want = stored(tmp_path), k3train.hf_tensors(k3train.load(plain))
    assert sum(x.dtype == np.float32 for x in got.values()) == 7
    assert {x.dtype for x in got.values()} == {np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)}
    np.testing.assert_equal(got, {name: x.astype(got[name].dtype) for name, x in want.items()})
    assert k3train.load(tmp_path).setup.qat is None
    assert open_source(tmp_path).tokenizer().identity == "bytes"
    assert json.loads((tmp_path / "config.json").read_text())["eos_token_id"] == 257


def test_only_a_step_that_qat_covers_loads_quantised(with_qat):
    assert k3train.load(with_qat).setup.qat == QatConfig(0, "even")
    assert k3train.load(with_qat / "checkpoints/3").setup.qat is None


@pytest.mark.parametrize("rule", ["floor", "even", "rceil"])
def test_every_format_runs_the_experts_that_qat_trained_against(tmp_path, rule):
    run = save(tmp_path / "run", toy(qat__start_step=1, qat__weight_rule=rule, qat__activation_rule="floor"))
    source = k3train.load(run)
    want = values(quantized(source))
    for format in ("f32", "bf16", "mxfp4"):
        export(run, tmp_path / format, format)
        model = k3train.load(tmp_path / format, packed=False)
        assert model.setup.qat == QatConfig(0, rule, "floor")
        for path in ("stack.moe.w1", "stack.moe.w2", "stack.moe.w3"):
            np.testing.assert_array_equal(values(quantized(model))[path], want[path])
            held = values(source) if format == "f32" else want
            np.testing.assert_array_equal(values(model)[path], held[path])
    export(tmp_path / "f32", tmp_path / "again", "mxfp4")
    assert files(tmp_path / "again") == files(tmp_path / "mxfp4")


def test_mxfp4_without_our_section_loads_quantised_into_shards(plain, tmp_path, said):
    export(plain, tmp_path, "mxfp4")
    assert "not trained with QAT" in said.text
    config = json.loads((tmp_path / "config.json").read_text())
    released = json.loads((REFERENCE / "k3-config.json").read_text())
    assert config["text_config"]["quantization_config"] == released["text_config"]["quantization_config"]
    del config["k3train"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    sharded = k3train.load(tmp_path, mesh=build_mesh(MeshConfig(expert=2, context=2), jax.devices()[:8]))
    assert sharded.setup.qat == QatConfig(0)
    experts = values(sharded)["stack.moe.w1_mx_codes"]
    assert experts.addressable_shards[0].data.size == experts.size // 8
    np.testing.assert_equal(k3train.hf_tensors(sharded), k3train.hf_tensors(k3train.load(tmp_path)))


def test_init_from_stays_quantised_unless_told_otherwise(with_qat, plain, corpus, tmp_path):
    export(with_qat, tmp_path, "mxfp4")
    for source, qat, want in [
        (with_qat, {}, QatConfig(0, "even")),
        (tmp_path, {}, QatConfig(0, "even")),
        (tmp_path, {"start_step": 3}, QatConfig(3, "even")),
        (plain, {}, QatConfig()),
    ]:
        assert open_inputs(runs.toy(corpus, qat=qat), source, None).config.qat == want
    assert (
        open_inputs(runs.toy(corpus), tmp_path, None, named=["qat.start_step"]).config.qat.start_step is None
    )


def test_the_mesh_and_the_chunks_do_not_show_in_the_files(tmp_path, monkeypatch):
    run = toy(model__num_hidden_layers=3)
    export(save(tmp_path / "one", run), tmp_path / "from-one", "f32")
    monkeypatch.setattr("k3train.checkpoint.arrays.CHUNK_BYTES", 2048)
    monkeypatch.setattr("k3train.checkpoint.arrays._LEAST_CHUNK_BYTES", 2048)
    monkeypatch.setattr(slices, "_BYTES_IN_FLIGHT", 4096)
    save(tmp_path / "eight", run, mesh=build_mesh(MeshConfig(expert=2, context=2), jax.devices()[:8]))
    chunks = slices.SliceReader(as_path(tmp_path / "eight/checkpoints/4"))._arrays["stack.moe.w1"]
    assert chunks.chunk_layout.read_chunk.shape[:2] == (1, 1)
    command = ["export", str(tmp_path / "eight"), "--format", "f32", "--no-parity", "--out"]
    assert main([*command, str(tmp_path / "from-eight")]) == 0
    subprocess.run([sys.executable, "-m", "k3train", *command, tmp_path / "on-one-device"], check=True)
    assert files(tmp_path / "from-eight") == files(tmp_path / "on-one-device") == files(tmp_path / "from-one")


@pytest.mark.parametrize("damage", ["one bit", "cut short"])
def test_a_damaged_step_is_refused_or_passed_over(with_qat, tmp_path, damage, said):
    workdir = shutil.copytree(with_qat, tmp_path / "run")
    head = random_weights(Model(toy().model), 4)["lm_head"].tobytes()[:64]
    file = next(path for path in (workdir / "checkpoints/4").rglob("d/*") if head in path.read_bytes())
    data = file.read_bytes()
    file.write_bytes(data.replace(head, bytes([head[0] ^ 1]) + head[1:]) if damage == "one bit" else data[:9])
    with pytest.raises(Damaged, match="lm_head does not match" if damage == "one bit" else "cannot be read"):
        export(workdir / "checkpoints/4", tmp_path / "out", "bf16")
    assert os.listdir(tmp_path) == ["run"]
    exported = export(workdir, tmp_path / "out", "bf16")
    assert exported.source.endswith("checkpoints/3") and not exported.quantized
    assert "Skipping a damaged checkpoint" in said.text
    if damage == "one bit":
        assert k3train.load(workdir).setup.qat is None


KILLED = """
import os, signal, sys
from k3train.checkpoint.export import write
whole = write._write_shard
write._write_shard = lambda *args: (whole(*args), os.kill(os.getpid(), signal.SIGKILL))
write.export(*sys.argv[1:], "bf16", 10**4)
"""


def test_a_kill_leaves_nothing_under_the_name_and_blocks_nothing(plain, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, plain, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == [".out.k3train-partial"]
    export(plain, tmp_path / "out", "bf16")
    assert os.listdir(tmp_path) == ["out"] and stored(tmp_path / "out")


def test_nothing_is_overwritten(plain, tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    for out in (tmp_path, tmp_path / "notes", tmp_path / "notes/inside"):
        assert main(["export", str(plain), "--out", str(out)]) == 2
        assert "--out" in capsys.readouterr().err
    with (
        pytest.raises(InputError, match="never overwritten"),
        destination.staged(as_path(tmp_path / "out"), "plan", {}, False) as staging,
    ):
        with pytest.raises(InputError, match="another export"):
            export(plain, tmp_path / "out", "f32")
        (tmp_path / "out").write_text("came meanwhile")
        staging.publish({})
    assert files(tmp_path) == {"notes": b"mine", "out": b"came meanwhile"}


def test_a_disk_that_is_too_small_or_fails(plain, tmp_path, monkeypatch):
    huge = destination.staged(as_path(tmp_path / "out"), "plan", {"huge": 10**18}, False)
    with pytest.raises(InputError, match="needs"), huge as staging:
        staging.reserve(["huge"])
    monkeypatch.setattr(os, "fsync", lambda handle: os.close(-1))
    with pytest.raises(K3Error, match="could not be written"):
        export(plain, tmp_path / "out", "f32")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("value", "format", "message"),
    [(np.nan, "mxfp4", "holds NaN"), (-np.inf, "f32", "holds NaN"), (3.4e38, "bf16", "is too large")],
)
def test_weights_that_cannot_be_stored_are_named(tmp_path, value, format, message):
    weights = random_weights(Model(toy().model))
    weights["stack.moe.w2"][0, 3, 5, 7] = value
    with pytest.raises(InputError, match=f"layers.1.block_sparse_moe.experts.3.w2.weight {message}"):
        export(save(tmp_path / "run", toy(), weights=weights), tmp_path / "out", format)
    assert os.listdir(tmp_path) == ["run"]


def test_the_command_ends_with_a_parity_report(with_qat, tmp_path, capsys, monkeypatch, said):
    def run(out, *words):
        assert main(["export", str(with_qat), "--out", str(tmp_path / out), *words]) == 0
        return capsys.readouterr().out

    report = json.loads(run("f32", "--format", "f32", "--json", "--shard-size", "0.1MiB"))
    assert report["parity"]["export"] == {"max_difference": 0, "mean_kl": 0, "same_top_token": 1}
    assert report["parity"]["plain"]["mean_kl"] > 0 and "master weights" in said.text
    assert report["shards"] == 3 and report["tensors"] == len(stored(tmp_path / "f32"))
    assert "Same top token" in run("mxfp4", "--format", "mxfp4")
    monkeypatch.setattr(parity, "_memory_limit", lambda: 1000)
    assert "GiB of memory" in json.loads(run("bf16", "--json"))["parity"]["skipped"]
    assert "were not compared" in said.text


def test_an_f32_export_with_other_logits_is_an_error(with_qat, tmp_path):
    exported = export(with_qat, tmp_path / "out", "f32")
    other = save(tmp_path / "other", toy())
    with pytest.raises(K3Error, match="does not give the logits"):
        parity.parity(dataclasses.replace(exported, source=str(other)))


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_the_layout_for_vllm_is_the_text_model_alone(with_qat, tmp_path, format):
    export(with_qat, released := tmp_path / "released", format)
    words = ["export", str(with_qat), f"--out={tmp_path}/flat", f"--format={format}", "--layout=vllm"]
    assert main([*words, "--no-parity"]) == 0
    got, config = stored(tmp_path / "flat"), json.loads((tmp_path / "flat/config.json").read_text())
    np.testing.assert_equal({f"language_model.{name}": x for name, x in got.items()}, stored(released))
    assert (config["architectures"], config["model_type"]) == (["KimiLinearForCausalLM"], "kimi_linear")
    assert config["hidden_size"] == 32 and "text_config" not in config
    if format == "mxfp4":  # vLLM takes every matrix that is not listed to be packed.
        ignored = "|".join(x.removeprefix("re:") for x in config["quantization_config"]["ignore"])
        matrices = {name.rpartition(".")[0] for name, x in got.items() if x.ndim == 2}
        packed = {name.removesuffix(".weight_packed") for name in got if name.endswith("_packed")}
        assert {name for name in matrices if not re.match(ignored, name)} == packed | {"model.embed_tokens"}
    export(tmp_path / "flat", tmp_path / "back", format)
    assert files(tmp_path / "back") == files(released)


def test_the_layout_for_vllm_has_no_place_for_a_tower(tmp_path):
    with pytest.raises(InputError, match="has a vision tower"):
        export(REFERENCE / "tiny-vision", tmp_path, "f32", layout="vllm")
