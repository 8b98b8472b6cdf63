"""A dashboard that fails or hangs never stops a run."""

import sys
import threading
from unittest import mock

import pytest

from k3train.config.files import load_config
from k3train.trainer.callbacks import dashboards
from tests.trainer import runs
from tests.trainer.commands import assert_exit

pytest_plugins = ["tests.trainer.fixtures"]

CONFIG = load_config("smoke", {"monitor.wandb_project": "toy"})


@pytest.fixture
def wandb(monkeypatch):
    module = mock.MagicMock(Error=ConnectionError)
    module.init.return_value.settings.sync_file = "run.wandb"
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def write_rows(dashboard):
    with dashboard as write:
        for step in (1, 2, 3):
            write(step, {"step": step, "loss": 1.0})


def test_wandb_is_opened_again_after_a_failure(wandb, tmp_path, monkeypatch, said):
    monkeypatch.setattr(dashboards, "REOPEN_SECONDS", 0, raising=False)
    run = wandb.init.return_value
    wandb.init.side_effect, run.log.side_effect = [wandb.Error("no route"), run, run], [OSError("pipe"), None]
    write_rows(dashboards.weights_and_biases(CONFIG, tmp_path, "name", "id"))
    assert [call.args[0]["step"] for call in run.log.call_args_list] == [2, 3]
    assert "no route" in said.text and "pipe" in said.text


def test_wandb_that_hangs_is_left_behind(wandb, tmp_path, monkeypatch):
    monkeypatch.setattr(dashboards, "FINISH_SECONDS", 0.01, raising=False)
    released, run = threading.Event(), wandb.init.return_value
    wandb.init.side_effect = lambda **_: [released.wait(20), run][1]
    write_rows(dashboards.weights_and_biases(CONFIG, tmp_path, "name", "id"))
    assert not run.log.called
    released.set()


def test_tensorboard_that_cannot_be_written_warns_once(tmp_path, said):
    (tmp_path / "tensorboard").write_text("not a folder")
    write_rows(dashboards.tensorboard(tmp_path / "tensorboard", 1))
    assert [record.message[:28] for record in said.records] == ["TensorBoard failed at step 1"]


@pytest.mark.long
@pytest.mark.parametrize("key", ["", "0" * 40], ids=["no_login", "no_server"])
def test_a_run_finishes_without_wandb(corpus, commands, tmp_path, key):
    pytest.importorskip("wandb")
    config = runs.toy_file(tmp_path / "toy.yaml", corpus, monitor={"wandb_project": "toy"})
    online = {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:9002", "WANDB_API_KEY": key}
    words = "train", "--config", config, "--workdir", tmp_path / "run", "--cpu-devices=1"
    run = commands.start(sys.executable, "-m", "k3train", *words, env=online | {"HOME": str(tmp_path)})
    assert_exit([run], 0)
    assert runs.saved(tmp_path / "run")[-1] == 12 and "W&B" in run.output
