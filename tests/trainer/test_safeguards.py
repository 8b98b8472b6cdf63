"""What rollbacks, restarts and stops keep, and what is refused early. No model is compiled."""

import json
import os
import shlex
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train import storage
from k3train.checkpoint import arrays
from k3train.checkpoint.metadata import METADATA, Metadata, read_metadata
from k3train.cli.main import build_parser
from k3train.config.files import load_config
from k3train.errors import Damaged, Diverged, InputError
from k3train.trainer import capacity, loop, resume
from k3train.trainer.recovery import Health, Rollbacks
from k3train.trainer.rollback import roll_back
from k3train.trainer.state import TrainState
from k3train.trainer.workdir import Workdir

CONFIG = load_config("smoke", {"checkpoint.every": "4", "eval.every": "1", "train.steps": "20"})


@pytest.fixture
def workdir(tmp_path):
    return Workdir(epath.Path(tmp_path), tmp_path)


def trouble(workdir, saved, rollbacks=None):
    """Steps 7 to 9 are bad."""
    for step in saved:
        record = Metadata({}, {"step": step, "data": {"next_batch": step}}, {}, "")
        storage.write_atomically(workdir.checkpoints / str(step) / METADATA, json.dumps(record.to_json()))
    for step in range(1, 10):
        workdir.write_metrics(step, {"step": step})
    progress = resume.Progress(step=9, health=Health(bad_steps=3), rollbacks=rollbacks or Rollbacks())
    roll_back(workdir, CONFIG, progress, 8)


def test_later_steps_outlive_a_target_that_cannot_be_read(workdir):
    trouble(workdir, [4, 8])
    with pytest.raises(InputError, match=r"8\.undone was set aside"):
        resume.restore(workdir, None)
    assert sorted(os.listdir(workdir.checkpoints)) == ["4", "8.undone"]
    resume.tidy_checkpoints(workdir, {}, restored=True)
    assert os.listdir(workdir.checkpoints) == ["4"]


def test_the_hint_is_a_whole_command(workdir):
    trouble(workdir, [4])
    hint = json.loads((workdir.path / "events.jsonl").read_text())["detail"].split("`")[1]
    args = build_parser().parse_args(shlex.split(hint)[1:])
    assert (args.config, args.workdir, args.batch) == (f"{workdir.path}/config.yaml", str(workdir.path), 5)


def test_giving_up_forgets_the_attempts_that_a_checkpoint_holds(workdir):
    rollbacks = Rollbacks([1, 5, 6], CONFIG.recovery.max_rollbacks, 9)
    with pytest.raises(Diverged):
        trouble(workdir, [4], rollbacks)
    assert resume.read_rollbacks(workdir, rollbacks) == Rollbacks([1])


@pytest.mark.parametrize(("saved", "lost"), [([8], False), ([8], True), ([4, 8], True)])
def test_only_a_run_that_lost_its_checkpoints_loses_its_skips(workdir, saved, lost):
    trouble(workdir, saved)
    if lost:
        shutil.rmtree(workdir.checkpoints)
    resume.retire_lost_run(workdir, CONFIG)
    assert (resume.read_rollbacks(workdir, Rollbacks()) == Rollbacks()) == lost


def test_a_newer_recovery_file_is_not_called_damaged(workdir):
    resume.write_rollbacks(workdir, Rollbacks([1]), 0)
    path = workdir.path / "recovery.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2, "new": 1}))
    with pytest.raises(InputError, match="format_version 2; this k3train reads 1. Upgrade"):
        resume.read_rollbacks(workdir, Rollbacks())


def test_a_run_killed_before_its_first_save_keeps_its_skips_and_its_rows(workdir):
    resume.write_rollbacks(workdir, Rollbacks([1]), 0)
    for step in range(1, 5):
        workdir.write_metrics(step, {"step": step})
    resume.retire_lost_run(workdir, CONFIG)
    assert sorted(os.listdir(workdir.path)) == ["metrics.1.jsonl", "metrics.jsonl", "recovery.json"]


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (PermissionError("denied"), storage.Refused),
        (ValueError("UNAVAILABLE: 503"), storage.Unavailable),
        (ValueError("DATA_LOSS: cut short"), Damaged),
        (FileNotFoundError("gone"), Damaged),
    ],
)
def test_a_failed_read_is_not_damage(tmp_path, monkeypatch, cause, kind):
    wrapped = Exception("while reading")
    wrapped.__cause__ = cause
    (tmp_path / "manifest.ocdbt").touch()
    monkeypatch.setattr(arrays, "array_handler", lambda: mock.Mock(**{"restore.side_effect": wrapped}))
    with pytest.raises(kind):
        arrays.read_arrays(epath.Path(tmp_path), {}, {})
    if isinstance(cause, OSError):
        monkeypatch.setattr(type(tmp_path), "read_bytes", mock.Mock(side_effect=cause))
        with pytest.raises(kind):
            read_metadata(tmp_path)


def test_a_signal_saves_without_evaluating():
    run = mock.MagicMock(config=CONFIG, progress=resume.Progress(), last=20, stopping=True)
    loop.Trainer.take_steps(run)
    run.save.assert_called_once()
    run.objective.evaluate.assert_not_called()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_state_that_cannot_fit_is_refused(platform):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:1]), ("data",)), PartitionSpec())
    device = mock.Mock(platform=platform, memory_stats=lambda: {"bytes_limit": 2**30})
    mesh = mock.Mock(local_devices=[device], shape={"data": 2})

    def state(size):
        weights = {"w": jax.ShapeDtypeStruct((size, size), np.float32, sharding=sharding)}
        return TrainState(weights, {}, weights, None, None)

    capacity.check_capacity(state(8), mesh)
    with pytest.raises(InputError, match="model: .*data 2.*k3train plan"):
        capacity.check_capacity(state(2**22), mesh)
