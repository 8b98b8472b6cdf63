"""`k3train.save`, and what reads it."""

import json
import sys

import jax
import numpy as np
import pytest

import k3train
from k3train.checkpoint.source import open_source
from k3train.cli.main import main
from k3train.config.execution import MeshConfig
from k3train.config.qat import QatConfig
from k3train.core.mesh import build_mesh
from k3train.core.params import fill, values
from k3train.errors import InputError, K3Error
from k3train.execution.model import Model
from k3train.trainer.inputs import open_inputs
from tests.checkpoint.sources import save, stored, toy
from tests.toys import random_weights
from tests.trainer import runs
from tests.trainer.commands import assert_exit

pytest_plugins = ["tests.trainer.fixtures"]

IN_TWO_PROCESSES = """
import sys
import pytest
import k3train
from k3train.config.execution import MeshConfig
from k3train.core.mesh import build_mesh
from k3train.runtime.devices import configure_runtime
from k3train.runtime.processes import joined

coordinator, index, src, out = sys.argv[1:]
configure_runtime(cpu_devices=2)
with joined(coordinator, 2, int(index), detect=False):
    model = k3train.load(src, mesh=build_mesh(MeshConfig(expert=2)))
    k3train.save(model, f"{out}/sharded")
    with pytest.raises(ValueError, match="never overwritten"):
        k3train.save(model, f"{out}/sharded")
    k3train.save(k3train.load(src), f"{out}/whole")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run"), toy(qat__start_step=3, qat__weight_rule="even"))


@pytest.fixture
def model():
    """Made by hand, so that it has no tokenizer, and NumPy's arrays."""
    return fill(empty := Model(toy().model), random_weights(empty))


def assert_same_weights(model, weights):
    np.testing.assert_equal(jax.device_get(values(model)), weights)


def test_a_changed_sharded_model_comes_back_with_its_rules_and_tokenizer(run, tmp_path):
    model = k3train.load(run, mesh=build_mesh(MeshConfig(expert=2), jax.devices()[:4]))
    weights = random_weights(model, 7)
    changed = jax.tree.map(lambda x, y: jax.device_put(y, x.sharding), model, fill(model, weights))
    k3train.save(changed, tmp_path)
    assert_same_weights(again := k3train.load(tmp_path), weights)
    assert again.setup.qat == QatConfig(start_step=0, weight_rule="even")
    assert open_source(tmp_path).tokenizer().identity == open_source(run).tokenizer().identity


def test_commands_read_it(model, corpus, tmp_path, capsys):
    k3train.save(model, path := tmp_path / "models/a", tokenizer="bytes")
    assert main(["export", str(path), "--out", str(tmp_path / "out"), "--format=f32", "--no-parity"]) == 0
    np.testing.assert_equal(stored(tmp_path / "out"), k3train.hf_tensors(model))
    assert open_inputs(runs.toy(corpus), path, None).config.model == model.cfg
    for config in ([], ["--config=smoke"]):
        assert main(["train", *config, f"--workdir={tmp_path}/new", f"--branch-from={path}"]) == 2
        assert "no optimiser state to go on with. Use --init-from" in capsys.readouterr().err
    assert main(["eval", str(path), "--held-out"]) == 2 and "holds no run's config" in capsys.readouterr().err


@pytest.mark.long
def test_it_scores_and_generates_as_the_run_that_it_is_from(run, corpus, tmp_path, capsys):
    k3train.save(k3train.load(run), tmp_path)

    def result(command, src, *words):
        assert main([command, str(src), "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    ours, theirs = (result("eval", x, f"--data={corpus}", "--seq-len=32") for x in (tmp_path, run))
    assert ours["loss"] == theirs["loss"]
    ours, theirs = (result("generate", x, "--prompt=a", "--max-tokens=4") for x in (tmp_path, run))
    assert ours["samples"] == theirs["samples"]


def test_without_a_tokenizer_commands_ask_for_one(model, corpus, tmp_path, capsys):
    k3train.save(model, tmp_path)
    assert_same_weights(k3train.load(tmp_path), values(model))
    assert main(["generate", str(tmp_path), "--prompt=a"]) == 2 and "--tokenizer T" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"data\.tokenizer: .* holds none"):
        open_inputs(runs.toy(corpus, data={"tokenizer": "auto"}), tmp_path, None)


@pytest.mark.long
def test_a_run_starts_from_a_built_model_as_from_fresh_weights(corpus, unbroken, quick, tmp_path):
    k3train.save(k3train.build(runs.toy(corpus)), tmp_path / "model")
    runs.train(runs.toy(corpus, train={"stop_step": 2}), tmp_path / "run", init_from=tmp_path / "model")
    assert runs.column(tmp_path / "run", "loss") == pytest.approx(runs.column(unbroken, "loss")[:2], abs=1e-5)


def test_nothing_is_overwritten(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="never overwritten"):
            k3train.save(model, path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_save_leaves_no_model_and_can_be_repeated(model, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(K3Error, match="No space left"):
        patch.setattr("k3train.storage.write_atomically", fail)
        k3train.save(model, tmp_path / "a")
    assert not (tmp_path / "a").exists()
    k3train.save(model, tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_weights_that_could_not_be_loaded_again_are_refused(model, tmp_path):
    with pytest.raises(InputError, match="lm_head is not as the model's config says"):
        k3train.save(fill(model, {"lm_head": np.zeros((3, 3), np.float32)}), tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_two_processes_save_one_model(run, commands, tmp_path):
    coordinator = commands.group(2)[1].removeprefix("--coordinator=")
    words = sys.executable, "-c", IN_TWO_PROCESSES, coordinator
    assert_exit([commands.start(*words, index, run, tmp_path) for index in "01"], 0)
    for name in ("sharded", "whole"):
        assert_same_weights(saved := k3train.load(tmp_path / name), random_weights(saved, 4))
