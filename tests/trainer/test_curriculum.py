"""Stages and branches, through the real loop."""

import collections
import dataclasses
import json

import numpy as np
import pytest

from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.data.loader import Loader
from k3train.errors import InputError
from tests.trainer import runs
from tests.trainer.runs import column, events, rows, saved, toy, train

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")


def changed(config, **keys):
    return load_config(
        config, {key.replace("__", "."): json.dumps(value).strip('"') for key, value in keys.items()}
    )


@pytest.fixture(scope="module")
def staged(corpus, tmp_path_factory):
    """On two devices. The second stage has another length, batch, mixture and mesh."""
    other = runs.write_corpus(tmp_path_factory.mktemp("other") / "more.jsonl", seed=1)
    sources = [{"path": str(corpus)}, {"path": str(other)}]
    later = {"seq_len": 64, "batch_size": 2, "sources": sources, "mesh": {"context": 2}}
    return changed(toy(corpus, checkpoint={"keep": 1}), stages=[{"steps": 5}, later])


@pytest.fixture(scope="module")
def whole(staged, quick, tmp_path_factory):
    train(staged, workdir := tmp_path_factory.mktemp("whole"), 2)
    return workdir


def test_weights_and_optimiser_carry_over_to_a_stage(whole, unbroken):
    assert column(whole, "seq_len") == [32] * 5 + [64] * 7 and column(whole, "tokens")[-1] == 12 * 128
    assert column(whole, "lr") == column(unbroken, "lr")
    np.testing.assert_allclose(column(whole, "loss")[:5], column(unbroken, "loss")[:5], atol=1e-4)
    np.testing.assert_allclose(column(whole, "loss")[5:], column(unbroken, "loss")[5:], atol=0.05)
    assert saved(whole) == [5, 12] and runs.arrays(whole, 12)["updates"] == 12
    assert events(whole) == [("start", 0), ("stage", 0), ("resume", 5), ("stage", 5), ("finish", 12)]


def test_a_resume_inside_a_stage_or_on_its_edge_changes_nothing(staged, whole, tmp_path):
    for stop in (3, 5, 6, None):
        assert train(changed(staged, train__stop_step=stop), tmp_path, 2)["step"] == (stop or 12)
    runs.assert_same_run(tmp_path, whole)


def test_an_unplanned_change_on_the_edge_is_still_refused(staged, tmp_path):
    train(changed(staged, train__stop_step=5), tmp_path, 2)
    with pytest.raises(InputError, match="train.seed was 0"):
        train(changed(staged, train__seed=1), tmp_path, 2)


def test_no_text_is_repeated_or_skipped_at_an_edge(corpus):
    stages = [{"steps": 3}, {"steps": 2, "seq_len": 8, "batch_size": 16}, {"seq_len": 2, "batch_size": 1}]
    data = Loader(changed(toy(corpus, train={"steps": 1000}), stages=stages))
    (only,) = data.corpora[0].components
    batches = (data.stream(batch=n).batch(n).inputs.ravel() for n in range(5 + (only.train.size - 639) // 2))
    want = only.source.read(list(zip(only.train.starts, only.train.stops, strict=True)))
    want = collections.Counter(np.concatenate([tokens for tokens, _ in want]).tolist())
    want.subtract(np.concatenate(list(batches)).tolist())
    # An odd epoch's last row ends with the first token of the next.
    assert max(want.values()) == 0 and want.total() == -(only.train.size % 2)


def test_the_batch_command_follows_the_stages(whole, capsys):
    shown = []
    for follow in ([], ["--workdir", str(whole)]):
        assert main(["batch", "--config", str(whole / "config.yaml"), "--step", "7", "--json", *follow]) == 0
        shown.append(json.loads(capsys.readouterr().out)["rows"])
    assert shown[0] == shown[1] and [len(row["ids"]) for row in shown[0]] == [64, 64]


def test_a_fault_in_a_later_stage_is_found_at_the_start(staged, tmp_path):
    for later, message in (
        ({"sources": [{"path": "absent"}]}, "absent"),
        ({"mesh": {"context": 4}}, r"stages\[1\]"),
    ):
        with pytest.raises(InputError, match=message):
            train(changed(staged, stages=[{}, later]), tmp_path / "run", 2)
    assert not (tmp_path / "run").exists()


def test_a_branched_cooldown_is_the_wsd_run_that_decays_there(corpus, tmp_path):
    optimizer = {"schedule": "wsd", "warmup_fraction": 0.0}
    parent = toy(corpus, optimizer=optimizer, train={"steps": 100, "stop_step": 9})
    train(parent, tmp_path / "parent")
    train(toy(corpus, optimizer=optimizer | {"decay_fraction": 1 / 3}), tmp_path / "direct")
    before, source = runs.contents(tmp_path / "parent"), tmp_path / "parent/checkpoints/8"
    for stop in (10, None):
        train(
            changed(parent, cooldown__steps=4, train__stop_step=stop), tmp_path / "branch", branch_from=source
        )
    runs.assert_same_run(tmp_path / "branch", tmp_path / "direct")
    assert runs.contents(tmp_path / "parent") == before and rows(tmp_path / "branch")[-1]["lr"] < 4e-4
    assert load_config(tmp_path / "branch/config.yaml").cooldown.start_step == 8


def test_branches_that_make_no_sense_are_refused(corpus, unbroken, tmp_path):
    config = toy(corpus)
    cooling = changed(config, cooldown__steps=2)
    wider = dataclasses.replace(cooling, model=dataclasses.replace(config.model, hidden_size=32))
    for given, workdir, options, message in [
        (cooling, tmp_path, {}, "cooldown.start_step: set it"),
        (config, tmp_path, {"branch_from": unbroken}, "already at this config's last step"),
        (wider, tmp_path, {"branch_from": unbroken}, "hidden_size: 16 -> 32"),
        (cooling, unbroken, {"branch_from": unbroken}, "did not branch from"),
        (cooling, tmp_path, {"branch_from": unbroken, "init_from": unbroken}, "either --init-from"),
    ]:
        with pytest.raises(InputError, match=message):
            train(given, workdir, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_curriculum_preset_learns_both_losses_and_balances(tmp_path):
    train("curriculum", tmp_path)
    found = rows(tmp_path)
    assert len({row["seq_len"] for row in found}) == 4
    assert np.mean([row["mtp_loss"] for row in found[-10:]]) < 0.5 * found[0]["mtp_loss"]
    assert found[-1]["expert_load_max"] < 2
