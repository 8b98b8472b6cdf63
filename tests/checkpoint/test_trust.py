"""What is stored imports none of the code that it names, unless the caller trusts it."""

import dataclasses
import json
import shutil

import jax
import pytest

import k3train
from k3train.checkpoint.metadata import METADATA, read_metadata
from k3train.checkpoint.source import open_source
from k3train.cli.main import main
from k3train.config import yaml_text
from k3train.config.data import DataConfig
from k3train.config.parse import to_dict
from k3train.config.trust import trusting
from k3train.errors import InputError
from k3train.storage import as_path
from tests.checkpoint.sources import save
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]

# It stops whatever imports it, so that no test goes on to compile.
MARKING = """
import pathlib
pathlib.Path(__file__).with_suffix(".imported").touch()
raise RuntimeError("imported")
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "theirs/marking.py").parent.mkdir()
    path.write_text(MARKING)
    return path


def imported(file):
    return file.with_suffix(".imported").exists()


@pytest.fixture(scope="module")
def plain(corpus, tmp_path_factory):
    return save(tmp_path_factory.mktemp("plain"), runs.toy(corpus))


@pytest.fixture
def stored(plain, tmp_path):
    """Makes a workdir whose every copy of the config has these changes."""

    def make(**changes):
        step = (workdir := shutil.copytree(plain, tmp_path / "run")) / "checkpoints/4"
        config = (metadata := read_metadata(as_path(step))).config
        metadata.progress.update(init_from=None, branch_from=None, data=None)
        for name, value in changes.items():
            config[name] = config[name] | value if isinstance(value, dict) else value
        (step / METADATA).write_text(json.dumps(metadata.to_json()))
        (workdir / "config.yaml").write_text(yaml_text.dump(config))
        return workdir

    return make


def sublayer(file):
    return {"model": {"sublayers": [{"code": f"{file}:Mixer", "layers": [1]}]}}


def command(capsys, words, **paths):
    capsys.readouterr()
    return main([word.format(**paths) for word in words.split()]), capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "generate {run} --prompt a",
        "eval {run} --held-out",
        "rollout {run} --environment sums",
        "rollout {plain} --environment sums --teacher {run}",
        "train --workdir {run}",
        "train --workdir {run} --check",
        "train --workdir {new} --branch-from {run} --config.cooldown.steps=2",
        "train --workdir {new} --init-from {run} --config {own}",
        "sweep --workdir {new} --init-from {run} --config {own} --metric loss",
    ],
)
def test_a_command_refuses_a_stored_sublayer(stored, plain, file, corpus, tmp_path, capsys, words):
    own = runs.toy_file(tmp_path / "own.yaml", corpus)
    code, said = command(
        capsys, words, run=stored(**sublayer(file)), new=tmp_path / "new", own=own, plain=plain
    )
    assert code == 2 and f"{file}:Mixer" in said and "--trust-code" in said
    assert not imported(file) and not (tmp_path / "new").exists()


def test_python_refuses_it_too(stored, file, corpus, tmp_path):
    run = stored(**sublayer(file))
    with pytest.raises(InputError, match="trust_code=True"), trusting(True):  # Each call decides for itself.
        k3train.load(run)
    with pytest.raises(InputError, match="trust_code=True"):
        runs.train(runs.toy(corpus), tmp_path / "new", init_from=run)
    assert not imported(file)


def test_trust_lets_a_load_import_it(stored, file):
    with pytest.raises(InputError, match="RuntimeError: imported"):
        k3train.load(stored(**sublayer(file)), trust_code=True)


def test_trust_lets_a_run_import_it(stored, file, corpus, tmp_path):
    with pytest.raises(InputError, match="RuntimeError: imported"):
        runs.train(runs.toy(corpus), tmp_path / "new", init_from=stored(**sublayer(file)), trust_code=True)


@pytest.mark.parametrize("words", ["generate {run} --prompt a", "train --workdir {run}"])
def test_trust_lets_a_command_import_it(stored, file, capsys, words):
    run = stored(train={"batch_size": jax.device_count()}, **sublayer(file))
    assert "RuntimeError: imported" in command(capsys, f"{words} --trust-code", run=run)[1] and imported(file)


def test_the_users_own_copy_of_a_file_is_taken_for_the_stored_one(stored, file, tmp_path):
    source, own = open_source(stored(**sublayer(file))), f"{tmp_path}/marking.py:Mixer"
    shutil.copy(file, tmp_path)
    with trusting(False, [own]):
        assert source.model_config().user_code == [own]
    with trusting(False, [f"{tmp_path}/marking.py:Other"]), pytest.raises(InputError, match="--trust-code"):
        source.model_config()


def test_code_that_the_users_config_names_needs_no_flag(stored, file, corpus, tmp_path):
    own = tmp_path / "marking.py"
    shutil.copy(file, own)
    run, changes = stored(**sublayer(file)), sublayer(own)
    for workdir, options in ((run, {}), (tmp_path / "new", {"init_from": run})):
        with pytest.raises(InputError, match="RuntimeError: imported"):
            runs.train(runs.toy(corpus, **changes), workdir, **options)
    assert imported(own) and not imported(file)


@pytest.mark.parametrize("key", ["objective", "optimizer", "environment"])
def test_what_only_training_imports_stops_a_resume_and_not_a_load(stored, file, capsys, key):
    run = stored(
        **{
            "objective": {"objective": f"{file}:Loss"},
            "optimizer": {"optimizer": {"name": f"{file}:make"}},
            "environment": {
                "objective": "rl",
                "rl": {"environment": str(file), "group_size": 2},
                "data": to_dict(DataConfig()),
            },
        }[key]
    )
    code, said = command(capsys, "train --workdir {run}", run=run)
    assert code == 2 and str(file) in said and "--trust-code" in said
    assert k3train.load(run).cfg.hidden_size == 16 and not imported(file)


def test_a_stored_grid_is_not_the_users_own(file, corpus, tmp_path, capsys):
    words = "sweep --workdir {sweep} --config {own} --metric loss --no-run"
    paths = {"sweep": tmp_path / "sweep", "own": runs.toy_file(tmp_path / "own.yaml", corpus)}
    paths["sweep"].mkdir()
    shutil.copy(paths["own"], paths["sweep"] / "base.yaml")
    (paths["sweep"] / "grid.yaml").write_text(json.dumps({"arms": {"a": {"objective": f"{file}:Loss"}}}))
    code, said = command(capsys, words, **paths)
    assert code == 2 and "--trust-code" in said and not imported(file)
    assert "RuntimeError: imported" in command(capsys, f"{words} --arm a:objective={file}:Loss", **paths)[1]


@pytest.mark.parametrize("flag", ["", "--trust-code"])
def test_an_export_refuses_a_sublayer_by_its_name(stored, file, tmp_path, capsys, flag):
    run, out = stored(**sublayer(file)), tmp_path / "exports/a"
    code, said = command(capsys, f"export {{run}} --out {{out}} {flag}", run=run, out=out)
    assert code == 2 and f"no place for mixer ({file}:Mixer)" in said
    assert not imported(file) and not out.parent.exists()


def test_hf_tensors_refuses_it_too(stored, file, plain):
    model = k3train.load(plain)
    with trusting(True):
        sublayers = open_source(stored(**sublayer(file))).model_config().sublayers
    model.cfg = dataclasses.replace(model.cfg, sublayers=sublayers)
    with pytest.raises(InputError, match="no place for mixer"):
        k3train.hf_tensors(model)
    assert not imported(file)


@pytest.mark.long
def test_a_report_imports_nothing(stored, file, capsys):
    run = stored(objective=f"{file}:Loss", **sublayer(file))
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    assert command(capsys, "report {run} --out {run}/page.html", run=run)[0] == 0 and not imported(file)


def test_a_configs_sublayer_is_not_dropped_in_silence_for_the_sources_model(plain, file, corpus, tmp_path):
    with pytest.raises(InputError, match=r"model\.sublayers"):
        runs.train(runs.toy(corpus, **sublayer(file)), tmp_path / "new", init_from=plain)


@pytest.mark.parametrize("holder", ["workdir.json", METADATA])
def test_a_stored_config_cannot_name_a_file_to_run(stored, file, capsys, holder):
    run = stored()
    saved = dataclasses.replace(read_metadata(as_path(run / "checkpoints/4")), config=str(file)).to_json()
    mark = {"k3train_workdir": 1, "config": str(file)}
    (run / holder if holder != METADATA else run / "checkpoints/4" / holder).write_text(
        json.dumps(saved if holder == METADATA else mark)
    )
    command(capsys, "train --workdir {run} --check", run=run)
    assert not imported(file)


def test_another_file_of_the_same_name_does_not_stand_in_for_a_stored_one(stored, file, tmp_path):
    (own := tmp_path / "other" / file.name).parent.mkdir()
    own.write_text(file.read_text() + "\nVERSION = 2")
    source = open_source(stored(**sublayer(file)))
    with trusting(False, [f"{own}:Mixer"]), pytest.raises(InputError, match="--trust-code"):
        source.model_config()
    with trusting(True, [f"{own}:Mixer"]):
        assert source.model_config().user_code == [f"{file}:Mixer"]
