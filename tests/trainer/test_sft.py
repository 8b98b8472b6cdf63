"""Chat fine-tuning through the training loop."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from k3train.checks.equivalence import run_steps
from k3train.cli.main import main
from k3train.data.loader.corpus import Corpus
from k3train.trainer import run
from tests.data.test_chat_tokens import without
from tests.data.test_xtml import BYTES
from tests.toys import random_state
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick")]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Two conversations to a row. Only users write digits, and only the assistant writes "Y"."""
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    chats = [[{"from": "human", "value": str(i * i)}, {"from": "gpt", "value": "Yes"}] for i in range(40)]
    path.write_text("".join(json.dumps({"conversations": chat}) + "\n" for chat in chats))
    toy = runs.toy(path, train={"seq_len": 224, "batch_size": 2}, checkpoint={"every": 0}, eval={"every": 12})
    return dataclasses.replace(toy, objective="sft")


def test_it_learns_and_resumes(config, tmp_path):
    runs.train(config, tmp_path / "whole")
    losses, last = runs.column(tmp_path / "whole", "loss"), runs.rows(tmp_path / "whole")[-1]
    assert losses[-1] < losses[0] - 0.3 and last["eval_loss"] < losses[0] - 0.3
    assert 0 <= last["eval_accuracy"] <= 1
    stopping = dataclasses.replace(config, train=dataclasses.replace(config.train, stop_step=5))
    for each in (stopping, config):
        runs.train(each, tmp_path / "resumed")
    assert runs.column(tmp_path / "resumed", "loss") == losses


def test_a_user_tokens_target_has_no_gradient(config):
    program = run.Program(config, jax.devices()[:1])
    batch = Corpus(config.data, 288, BYTES, config).stream(batch_size=2, seq_len=224, seed=0).batch(0)

    def gradients(changed):
        assert (where := np.isin(batch.targets, list(changed))).any() or not changed
        other = batch._replace(targets=np.where(where, 200, batch.targets).astype(np.int32))
        found = run_steps(program, random_state(program), [other]).first_gradients
        return np.concatenate([np.ravel(x) for x in found.values()])

    usual = gradients(b"")
    assert np.array_equal(gradients(b"0123456789"), usual)
    assert not np.allclose(gradients(b"Y"), usual)


def test_a_store_and_a_tokenizer_without_the_chat_tokens_serve_every_command(config, tmp_path, capsys):
    (name := tmp_path / "tokenizer.json").write_text(without("lacking"))
    store, workdir = str(tmp_path / "store"), tmp_path / "run"
    assert main(["prepare", config.data.path, "--out", store, "--tokenizer", str(name)]) == 0
    data = dataclasses.replace(config.data, path=store, tokenizer=str(name))
    runs.train(dataclasses.replace(config, data=data), workdir)
    capsys.readouterr()
    assert main(["eval", str(workdir), "--held-out", "--tokenizer", str(name), "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(runs.rows(workdir)[-1]["eval_loss"], rel=1e-3)
    assert main(["batch", f"--config={workdir}/config.yaml", "--config.data.tokenizer=auto", "--step=1"]) == 0
    assert "<|sep|>Yes<|close|>" in capsys.readouterr().out
