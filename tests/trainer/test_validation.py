"""A data set's validation split and the sets of `data.validation`, in a real run."""

import json
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import k3train
from k3train.cli.main import main
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")

TEXTS = {"set": "the cat sat on the mat", "code": "x = f(1) + 2", "<b>news": "a dog ran under a log"}


def loss_of(model, text):
    ids = np.array([*text.encode(), 257])
    logits = np.asarray(model(np.pad(ids[:-1], (0, 32 - len(text)))[None]), float)[0, : len(text)]
    return np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(text)), ids[1:]])


def tags(workdir):
    for file in (workdir / "tensorboard").iterdir():
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            yield from (value.tag for value in event.summary.value)


def test_each_set_has_its_own_loss_everywhere_and_may_change_on_resume(corpus, tmp_path, said, capsys):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.jsonl").write_bytes(corpus.read_bytes())
    for path, name in (
        (folder / "validation.txt", "set"),
        (tmp_path / "a.txt", "code"),
        (tmp_path / "b.txt", "<b>news"),
    ):
        path.write_text(TEXTS[name])
    sets = [
        {"path": str(tmp_path / "a.txt"), "name": "code"},
        {"path": str(tmp_path / "b.txt"), "name": "<b>news"},
    ]

    def train(workdir, validation, stop):
        changes = {"train": {"steps": 4, "stop_step": stop}, "eval": {"every": 1}}
        return runs.train(runs.toy(folder, data={"validation": validation}, **changes), tmp_path / workdir)

    train("run", sets[:1], 2)
    summary, run = train("run", sets, None), tmp_path / "run"
    train("plain", [], None)
    assert runs.untimed(run) == runs.untimed(tmp_path / "plain")
    assert runs.column(run, "eval_loss") == runs.column(tmp_path / "plain", "eval_loss")

    model, losses = (
        k3train.load(run),
        {name: x["loss"] for name, x in runs.rows(run)[-1]["eval_sources"].items()},
    )
    assert losses == pytest.approx({name: loss_of(model, text) for name, text in TEXTS.items()}, rel=1e-5)
    assert summary["eval_loss"] == pytest.approx(losses["set"])
    assert ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()) in said.text
    assert "Step 3: held-out" in said.text and {f"eval_sources/{name}/loss" for name in TEXTS} <= set(
        tags(run)
    )

    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert all(f"Held-out loss: {name}" in page for name in ("set", "code", "&lt;b&gt;news"))
    capsys.readouterr()
    assert main(["eval", str(run), "--held-out", "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)["sources"]
    assert {name: x["loss"] for name, x in scored.items()} == pytest.approx(losses, rel=1e-4)
