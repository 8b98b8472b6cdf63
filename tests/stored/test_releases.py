"""What each release stored opens whole, and its runs go on as they would have. See `make.py`."""

import json
import pathlib
import re
import tarfile

import numpy as np
import pytest
from etils import epath

import k3train
from k3train.checkpoint.metadata import read_metadata
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.data.loader import Loader
from k3train.errors import InputError
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture(params=sorted(pathlib.Path(__file__).parent.glob("*.tar.gz")), ids=lambda path: path.name[:7])
def expected(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def batch(capsys, flags):
    capsys.readouterr()
    assert main(["batch", *flags.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["on-files", "on-store"])
def test_a_run_resumes_on_the_same_batches(expected, tmp_path, capsys, name):
    run, want = tmp_path / name, expected[name]
    # Twice, as the second start reads what this version wrote.
    for stop in (8, None):
        runs.train(f"{name}/config.yaml", run, overrides={"train.stop_step": stop})
    np.testing.assert_allclose(runs.column(run, "loss"), want["loss"], atol=1e-5)
    np.testing.assert_allclose(runs.rows(run)[-1]["eval_loss"], want["eval_loss"], atol=1e-5)
    assert batch(capsys, f"--config {name}/config.yaml --workdir {name} --step 12") == want["batch"]


def test_the_first_command_still_fits_its_run(expected):
    assert (
        main(["train", "--check", "--workdir=on-files", "--config=toy.py", "--config.data.path=files"]) == 0
    )
    assert main(["train", "--check", "--workdir=on-files"]) == 0
    assert load_config("on-files/config.yaml").model == load_config("toy.py").model


def test_a_workdir_is_exported(expected):
    assert main(["export", "on-files", "--out", "again", "--format", "f32", "--no-parity"]) == 0
    np.testing.assert_equal(*(k3train.hf_tensors(k3train.load(source)) for source in ("again", "export")))


@pytest.mark.parametrize("source", ["export", "on-files"])
def test_a_model_gives_the_same_logits(expected, source):
    found = k3train.load(source)(np.arange(40, 56)[None])
    np.testing.assert_allclose(found, np.load("logits.npy"), atol=1e-5)


def test_a_new_run_trains_on_a_stores_test_split_only_if_it_asks_to(expected, capsys):
    command = ["train", "--check", "--config=toy.py", "--config.data.path=store"]
    assert main(command) == 2 and "test.jsonl too" in capsys.readouterr().err
    assert main([*command[:-1], "--config.data.path=store#split=all"]) == 0


@pytest.mark.parametrize("start", ["--workdir=on-files", "--workdir=new --branch-from=on-files"])
def test_a_check_goes_on_from_the_saved_position(expected, capsys, start):
    def check(*flags):
        code = main(["train", "--check", *start.split(), *(f"--config.{flag}" for flag in flags)])
        return code, " ".join(capsys.readouterr().err.split())

    code, said = check()
    assert code == 0 and "100.0% " in said and "100.0% 0.00" not in said
    for flags, message in (
        (["train.batch_size=6"], "train.batch_size was"),
        (["data.held_out=0.3"], "data.held_out was"),
        (["data.path=files/train.jsonl"], "train.jsonl is a new source"),
        (["data.validation=[{path: files/test.jsonl}]"], "may have been trained on"),
    ):
        code, said = check(*flags)
        assert code == 2 and message in said


def test_a_check_follows_the_stages_that_are_left(expected, capsys):
    stages = "--config.stages=[{steps: 2}, {steps: 10}, {steps: 4, seq_len: 64}]"
    assert main(["train", "--check", "--workdir=on-files", stages, "--config.train.steps=null"]) == 0
    said = capsys.readouterr().err
    (done, middle), (then, end) = re.findall(r"100\.0% +([\d.]+) +([\d.]+)", said)
    assert "Stage 1" not in said and 0 < float(done) < float(middle) == float(then) < float(end)


def test_a_begun_run_takes_no_new_store_that_holds_its_test_split(expected):
    record = read_metadata(next(epath.Path("on-files/checkpoints").iterdir()))
    position = record.progress["data"]
    config = load_config("toy.py", {"data.path": "store", "data.allow_change": "true"})
    with pytest.raises(InputError, match="test.jsonl too"):
        Loader(config, None, position | {"sources": [position["sources"][0] | {"fingerprint": "other"}]})


def test_a_store_with_images_gives_the_same_rows(expected, capsys):
    flags = "--config vision --config.data.path=image-store --config.data.held_out=0 --step 1 --rows 0:2"
    assert batch(capsys, flags) == expected["image-store"]
