"""The fixtures of the tests that train. A test module lists this one in `pytest_plugins`."""

import logging
import os
import shutil
import subprocess

import pytest

from k3train.console import show_logs
from tests.trainer import runs
from tests.trainer.commands import ISOLATE, Commands

URL, GCS_URL = "http://127.0.0.1:9000", "http://127.0.0.1:9001"
# Cloud clients are pointed at loopback, and told not to look for metadata servers.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": URL,
    "FSSPEC_GCS_TOKEN": "anon",
    "GCE_METADATA_ROOT": GCS_URL.removeprefix("http://"),
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
    "JAX_PLATFORMS": "cpu",
    "NO_GCE_CHECK": "true",
    "STORAGE_EMULATOR_HOST": GCS_URL,
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "TENSORSTORE_GCS_HTTP_URL": GCS_URL,
    "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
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
def said(caplog):
    """What the trainer has told the user."""
    show_logs()
    logging.getLogger("k3train").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("k3train").removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def command_server(corpus, tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    found = Commands(tmp_path_factory.mktemp("commands"), OFFLINE)
    with found.server:
        yield found


@pytest.fixture
def commands(command_server):
    yield command_server
    command_server.stop_all()
