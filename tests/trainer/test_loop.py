"""The loop, on a real model: its files, resuming, refusals and recovery."""

import json
import math
import os
import re
import shutil
import signal
import struct

import numpy as np
import pytest

import k3train
from k3train.checkpoint.metadata import METADATA, Metadata, read_metadata
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.core.params import values
from k3train.data.loader.corpus import Corpus
from k3train.errors import Diverged, InputError, Preempted
from k3train.optim.schedules import learning_rate
from k3train.planning.counts import flops_per_token
from k3train.runtime import lock
from k3train.trainer.loop import Trainer
from tests.trainer import runs
from tests.trainer.runs import column, events, rows, saved, toy, train

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def meddle(monkeypatch):
    """`meddle(n, change)` puts `change(batch, rate)` before every step that trains on batch `n`."""
    changes, compile_step = {}, Trainer.compile

    def compile_meddling(trainer, step):
        compile_step(trainer, step)
        train_step = trainer.train_step

        def meddling(state, *inputs):
            change = changes.get(trainer.batches.next_batch - 1, lambda *same: same)
            return train_step(state, *change(*inputs))

        trainer.train_step = meddling

    monkeypatch.setattr(Trainer, "compile", compile_meddling)
    return changes.__setitem__


def test_metrics_have_one_full_row_a_step(corpus, unbroken):
    config, found = toy(corpus), rows(unbroken)
    assert [row["step"] for row in found] == list(range(1, 13))
    assert [row["step"] for row in found if "eval_loss" in row] == [5, 10, 12]
    assert [row["step"] for row in found if "layers" in row] == [1, 5, 10, 12]
    assert found[0]["loss"] == pytest.approx(math.log(288), abs=0.05) and found[-1]["loss"] < 5.4
    assert len(set(column(unbroken, "batch_hash"))) == 12
    for row in found:
        assert (row["tokens"], row["seq_len"], row["skipped_steps"]) == (128 * row["step"], 32, 0)
        assert row["lr"] == learning_rate(config, row["step"])
        flops = row["tokens_per_second"] * flops_per_token(config.model, 32)
        assert row["mfu"] == pytest.approx(flops / row["peak_flops"])
        assert min(row["grad_norm"], row["max_logit"], row["data_wait"]) > 0
    layers = found[-1]["layers"]
    assert sum(layers["expert_load"]["1"]) == 2 * 128
    assert found[-1]["expert_load_max"] == max(layers["expert_load"]["1"]) / 64
    assert list(layers["depth_weights"]) == ["0.attention", "0.ffn", "1.attention", "1.ffn"]
    assert all(sum(x) == pytest.approx(1, abs=1e-4) for x in layers["depth_weights"].values())
    assert events(unbroken) == [("start", 0), ("finish", 12)]
    assert load_config(unbroken / "config.yaml").model == config.model


def test_a_callback_gets_every_row_and_one_that_raises_loses_nothing(corpus, unbroken, tmp_path):
    seen = []

    def spoil(step, metrics):
        metrics.clear()
        if step == 2:
            raise OSError("enough")

    def note(step, metrics):
        seen.append((step, metrics))

    config = toy(corpus, eval={"every": 5})
    with pytest.raises(OSError, match="^enough$"):
        train(config, tmp_path, callbacks=[spoil, note])
    assert 2 <= saved(tmp_path)[-1] == len(seen) <= 5
    train(config, tmp_path, callbacks=[note])
    assert seen == list(enumerate(rows(tmp_path), 1)) and "eval_loss" in seen[-1][1]
    runs.assert_same_run(tmp_path, unbroken)


def test_tensorboard_has_the_losses(unbroken):
    from tensorboardX.proto.event_pb2 import Event

    (file,) = (unbroken / "tensorboard").iterdir()
    data, found = file.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [found["loss", step] for step in range(1, 13)] == column(unbroken, "loss")
    assert ("layers/bias_range/1", 5) in found


def test_evaluation_is_the_loaded_models_loss_on_each_source(corpus, tmp_path, said):
    other = runs.write_corpus(tmp_path / "other.jsonl", seed=1, documents=60)
    sources = [{"path": str(corpus), "name": "a", "weight": 3}, {"path": str(other), "name": "b"}]
    config = toy(corpus, data={"path": None, "sources": sources}, train={"steps": 3}, eval={"every": 9})
    summary, model = train(config, tmp_path / "run"), k3train.load(tmp_path / "run")
    losses = {}
    for name, held_out in Corpus(config.data, 288).held_out(seq_len=32, batch_size=4, batches=2).items():
        nats = targets = size = 0
        for batch in map(held_out.batch, range(len(held_out))):
            logits = np.asarray(model(batch.inputs, segment_ids=batch.segment_ids), float)
            chosen = np.take_along_axis(logits, batch.targets[..., None], -1)[..., 0]
            nats += ((np.log(np.exp(logits).sum(-1)) - chosen) * batch.weights).sum()
            targets, size = targets + batch.weights.sum(), size + batch.weights[batch.targets < 256].sum()
        losses[name] = nats / targets
        expected = {"loss": losses[name], "bits_per_byte": nats / size / math.log(2)}
        assert summary["eval_sources"][name] == pytest.approx(expected, rel=1e-5)
    assert summary["eval_loss"] == pytest.approx(0.75 * losses["a"] + 0.25 * losses["b"], rel=1e-5)
    assert f"{summary['eval_bits_per_byte']:.4f} bits per byte" in said.text
    assert len(re.findall(r"A step takes [\d.e-]+ s; `k3train plan` predicted [\d.e-]+ s", said.text)) == 1


def test_stopping_and_resuming_is_an_unbroken_run(corpus, unbroken, tmp_path):
    for stop in (1, 7, None):
        train(toy(corpus, train={"stop_step": stop}), tmp_path)
        assert saved(tmp_path)[-1] == len(rows(tmp_path)) == (stop or 12)
    runs.assert_same_run(tmp_path, unbroken)
    assert [step for event, step in events(tmp_path) if event == "resume"] == [1, 7]


@pytest.mark.parametrize("step", [7, 8, 9, 10])
def test_a_resume_at_any_step_around_an_epochs_end_reads_the_same_batches(corpus, unbroken, copy_until, step):
    assert 8 * 128 < Corpus(toy(corpus).data, 288).components[0].train.size < 10 * 128
    workdir = copy_until(step)
    train(toy(corpus, checkpoint={"every": 0}), workdir)
    assert runs.untimed(workdir) == runs.untimed(unbroken)


def test_a_finished_run_says_so_and_writes_nothing(corpus, copy_until, said):
    workdir = copy_until(12)
    before = runs.contents(workdir)
    assert train(toy(corpus), workdir)["eval_loss"] == rows(workdir)[-1]["eval_loss"]
    assert "already finished" in said.text and "bits per byte" in said.text
    assert runs.contents(workdir) == before


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model": {"rms_norm_eps": 1e-6}}, "model.rms_norm_eps: 1e-05 -> 1e-06"),
        ({"optimizer": {"name": "adamw"}}, "optimizer.name: muon -> adamw"),
        ({"train": {"batch_size": 8}}, "train.batch_size was 4"),
        ({"data": {"path": "absent.txt"}}, "absent.txt"),
    ],
)
def test_changes_are_refused_with_nothing_overwritten(corpus, copy_until, changes, message):
    workdir = copy_until(4)
    before = runs.contents(workdir)
    with pytest.raises(InputError, match=message):
        train(toy(corpus, **changes), workdir)
    assert runs.contents(workdir) == before


def test_changed_data_goes_on_only_when_asked(corpus, unbroken, copy_until, tmp_path):
    workdir, data = copy_until(4), {"path": str(runs.write_corpus(tmp_path / "words.jsonl", seed=1))}
    with pytest.raises(InputError, match="data.allow_change"):
        train(toy(corpus, data=data), workdir)
    train(toy(corpus, data=data | {"allow_change": True}, train={"stop_step": 6}), workdir)
    assert set(column(workdir, "batch_hash")) & set(column(unbroken, "batch_hash")[4:]) == set()
    assert len(read_metadata(workdir / "checkpoints/6").progress["health"]["losses"]) == 2


def test_a_second_trainer_is_refused(corpus, copy_until):
    workdir = copy_until(4)
    before = runs.contents(workdir)
    with lock.locked(workdir), pytest.raises(InputError, match="Another trainer"):
        train(toy(corpus), workdir)
    assert runs.contents(workdir) == before


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_folder_of_other_files_is_refused(corpus, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        train(toy(corpus), tmp_path)
    assert runs.contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize(
    "words, code, message",
    [
        (["--check", "--devices=4"], 0, "in order"),
        (["--check", "--devices=3"], 2, "train.batch_size"),
        (["--check", "--config.data.path=absent.txt"], 2, "absent.txt"),
        (["--config.data.path=absent.txt"], 2, "absent.txt"),
        (["--config.mesh.data=2"], 2, "needs 2 devices"),
        (["--config.monitor.profile_steps=(5,2)"], 2, "monitor.profile_steps"),
        (["--init-from=absent"], 2, "absent"),
        (["--devices=4"], 2, "--check"),
        (["--coordinator=127.0.0.1:1"], 2, "--num-processes"),
        (["--coordinator=nowhere", "--num-processes=2", "--process-id=0"], 2, "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num-processes=2", "--process-id=2"], 2, "from 0 to 1"),
    ],
)
def test_checks_come_before_the_workdir(corpus, tmp_path, capsys, words, code, message):
    config = runs.toy_file(tmp_path / "toy.yaml", corpus)
    assert main(["train", "--config", config, "--workdir", str(tmp_path / "run"), *words]) == code
    output = capsys.readouterr()
    assert message in output.err and not output.out and not (tmp_path / "run").exists()


def test_init_from_takes_the_weights_and_the_model_section(corpus, unbroken, copy_until, tmp_path):
    source, workdir = copy_until(12), tmp_path / "run"
    changes = {"model": {"hidden_size": 64}, "optimizer": {"peak_lr": 1e-12}}
    train(toy(corpus, train={"stop_step": 1}, **changes), workdir, init_from=source)
    start, new = runs.arrays(unbroken, 12), runs.arrays(workdir, 1)
    np.testing.assert_allclose(new["lm_head"], start["lm_head"], atol=1e-9)
    assert new["updates"] == 1 and column(workdir, "batch_hash") == column(unbroken, "batch_hash")[:1]

    with pytest.raises(InputError, match="did not start from"):
        train(toy(corpus, **changes), workdir, init_from=unbroken)
    shutil.rmtree(source)
    assert train(toy(corpus, train={"stop_step": 2}, **changes), workdir, init_from=source)["step"] == 2


def test_an_old_checkpoint_takes_defaults_and_counts_past_two_to_the_31(corpus, copy_until):
    workdir = copy_until(4)
    record = vars(read_metadata(workdir / "checkpoints/4"))
    del (
        record["config"]["model"]["rms_norm_eps"],
        record["config"]["recovery"],
        record["progress"]["held_out"],
    )
    record["progress"]["tokens"] = 2**53 + 1
    (workdir / "checkpoints/4" / METADATA).write_text(json.dumps(Metadata(**record).to_json()))
    train(toy(corpus, train={"stop_step": 5}), workdir)
    assert column(workdir, "tokens")[-1] == 2**53 + 129


def test_the_newest_and_the_milestones_are_kept(corpus, tmp_path):
    changes = {
        "checkpoint": {"every": 3, "keep": 2, "milestone_every": 5},
        "monitor": {"profile_steps": (2, 3)},
    }
    train(toy(corpus, **changes), tmp_path)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["10", "12", "5"]
    assert len(list((tmp_path / "profile").rglob("*.xplane.pb"))) == 1


def truncate(step):
    os.truncate(runs.largest_array_file(step), 100)


def flip(step):
    file = runs.largest_array_file(step)
    file.write_bytes(bytes(byte ^ (index % 997 == 500) for index, byte in enumerate(file.read_bytes())))


def miscount(step):
    (step / METADATA).write_text((step / METADATA).read_text().replace('"tokens": 1024', '"tokens": 1025'))


@pytest.mark.parametrize("damage", [truncate, flip, miscount, lambda step: shutil.rmtree(step / "training")])
def test_a_damaged_checkpoint_is_skipped_and_kept_aside(corpus, unbroken, copy_until, said, damage):
    workdir = copy_until(4, 8)
    damage(workdir / "checkpoints/8")
    train(toy(corpus), workdir)
    assert events(workdir) == [("damaged", 8), ("resume", 4), ("finish", 12)]
    assert "damaged checkpoint of step 8" in said.text and (workdir / "checkpoints/8.damaged").is_dir()
    assert saved(workdir) == [4, 8, 12]
    runs.assert_same_run(workdir, unbroken)


def test_with_no_good_checkpoint_nothing_starts_again_by_itself(corpus, copy_until):
    workdir = copy_until(8)
    flip(workdir / "checkpoints/8")
    before = runs.contents(workdir)
    with pytest.raises(InputError, match="No checkpoint in .* is good"):
        train(toy(corpus), workdir)
    assert runs.contents(workdir) == before


def test_a_signal_saves_and_stops(corpus, unbroken, tmp_path, meddle):
    meddle(1, lambda *same: signal.raise_signal(signal.SIGTERM) or same)
    with pytest.raises(Preempted):
        train(toy(corpus), tmp_path)
    assert saved(tmp_path) == [3] and events(tmp_path)[-1] == ("preempt", 3)
    assert runs.untimed(tmp_path) == runs.untimed(unbroken)[:3]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(corpus, unbroken, copy_until, meddle, said):
    meddle(4, lambda batch, rate: (batch._replace(weights=batch.weights * np.nan), rate))
    workdir = copy_until(4)
    train(toy(corpus, train={"stop_step": 6}, checkpoint={"every": 1}), workdir)
    assert column(workdir, "skipped_steps")[3:] == [0, 1, 1] and column(workdir, "loss")[4] is None
    assert "Step 5 was not finite" in said.text
    np.testing.assert_equal(runs.arrays(workdir, 5), runs.arrays(unbroken, 4) | {"skipped": 1})


@pytest.mark.parametrize("rate, cause", [(np.nan, "not finite"), (2.0, "loss rose")])
def test_a_rollback_skips_the_bad_batches_also_after_a_resume(corpus, tmp_path, meddle, rate, cause):
    meddle(7, lambda batch, _: (batch, np.float32(rate)))
    changes = {"recovery": {"patience": 3}, "checkpoint": {"keep": 1}}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(toy(corpus, **changes), whole)
    # Step 8's checkpoint holds the bad update, though its own loss was good.
    assert events(whole) == [("start", 0), ("rollback", 11), ("resume", 4), ("finish", 12)]
    detail = rows(whole, "events.jsonl")[1]["detail"]
    assert cause in detail and "layer 0 (kda)" in detail and "batches 7 to 10" in detail
    assert max(column(whole, "loss")) < 6 and column(whole, "step") == list(range(1, 13))
    assert read_metadata(whole / "checkpoints/12").progress["data"]["next_batch"] == 16

    # Stopped in the middle of the trouble, and again after the rollback but before the skipped batches.
    train(toy(corpus, train={"stop_step": 10}, **changes), broken)
    meddle(5, lambda *same: signal.raise_signal(signal.SIGTERM) or same)
    with pytest.raises(Preempted):
        train(toy(corpus, **changes), broken)
    train(toy(corpus, **changes), broken)
    assert [event for event, _ in events(broken)].count("rollback") == 1
    runs.assert_same_run(broken, whole)


def test_a_run_does_not_end_in_a_spike(corpus, copy_until, meddle):
    meddle(9, lambda batch, _: (batch, np.float32(2.0)))
    train(toy(corpus), workdir := copy_until(8))
    assert events(workdir) == [("resume", 8), ("rollback", 12), ("resume", 8), ("finish", 12)]
    assert max(column(workdir, "loss")) < 6


def test_divergence_keeps_the_last_good_checkpoint(corpus, unbroken, copy_until):
    workdir, changes = copy_until(4), {"recovery": {"patience": 2}, "checkpoint": {"keep": 1, "every": 3}}
    with pytest.raises(Diverged, match="last good checkpoint is step 4"):
        train(toy(corpus, **changes), workdir, overrides={"optimizer.peak_lr": 1e30})
    assert [event for event, _ in events(workdir)] == ["resume", "rollback"] * 3 + ["resume", "diverged"]
    assert saved(workdir) == [4]
    np.testing.assert_equal(
        np.asarray(values(k3train.load(workdir))["lm_head"]), runs.arrays(unbroken, 4)["lm_head"]
    )
    assert train(toy(corpus, train={"stop_step": 7, "allow_change": True}, **changes), workdir)["step"] == 7
    assert runs.untimed(workdir) == runs.untimed(unbroken)[:7]


def test_trouble_before_the_first_checkpoint_goes_back_to_the_start(corpus, unbroken, tmp_path, meddle):
    meddle(1, lambda batch, _: (batch, np.float32(np.nan)))
    train(toy(corpus, recovery={"patience": 2}, train={"stop_step": 5}), tmp_path)
    hashes = column(unbroken, "batch_hash")
    assert column(tmp_path, "batch_hash") == hashes[:1] + hashes[4:8]
