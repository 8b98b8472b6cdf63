"""The fixtures of the tests that train. A test module lists this one in `pytest_plugins`."""

import logging
import os
import shutil

import jax
import pytest

from k3train.console import show_logs
from k3train.objectives.rl import iterator
from tests.offline import cloud_environment, require_namespace
from tests.trainer import runs
from tests.trainer.commands import ISOLATE, Commands

OFFLINE = {
    **cloud_environment(gcs_port=9001),
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    os.environ["K3_TEST_STEPS"] = str(tmp_path_factory.mktemp("steps"))
    return runs.write_corpus(tmp_path_factory.mktemp("corpus") / "words.jsonl")


@pytest.fixture(scope="module")
def quick(corpus):
    with pytest.MonkeyPatch.context() as patch:
        runs.speed_up(patch.setattr)
        yield


@pytest.fixture(scope="session")
def unbroken(corpus, tmp_path_factory):
    """The toy run on one device, with every step saved. Tests must not change it."""
    workdir = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        runs.speed_up(patch.setattr)
        changes = {
            "checkpoint": {"every": 1, "keep": 12},
            "eval": {"every": 5},
            "monitor": {"layers_every": 5},
        }
        runs.train(runs.toy(corpus, **changes), workdir)
    return workdir


@pytest.fixture
def copy_until(unbroken, tmp_path):
    """Makes the workdir that a kill would leave: all the metrics, and only the given checkpoints."""

    def copy(*steps):
        workdir = tmp_path / f"from-{steps[-1]}"
        shutil.copytree(unbroken, workdir, ignore=shutil.ignore_patterns("checkpoints", "events.jsonl"))
        for step in steps:
            shutil.copytree(unbroken / f"checkpoints/{step}", workdir / f"checkpoints/{step}")
        return workdir

    return copy


@pytest.fixture
def batches(monkeypatch):
    """Each RL step's policy, as it was, and its batch."""
    seen, make = [], iterator.RolloutIterator.take

    def batch(self, step, model):
        made = make(self, step, model)
        seen.append((jax.tree.map(jax.numpy.copy, iterator.as_policy(model())), made[0]))
        return made

    monkeypatch.setattr(iterator.RolloutIterator, "take", batch)
    return seen


@pytest.fixture
def said(caplog):
    """What the trainer has told the user."""
    show_logs()
    logging.getLogger("k3train").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("k3train").removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def command_server(corpus, tmp_path_factory):
    require_namespace(ISOLATE)
    found = Commands(tmp_path_factory.mktemp("commands"), OFFLINE)
    with found.server:
        yield found


@pytest.fixture
def commands(command_server):
    yield command_server
    command_server.stop_all()
