"""A storage fault is never taken for a missing checkpoint, and a restore reads nothing for each process."""

import errno
import os
import shutil
import sys
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import k3train
from k3train import storage
from k3train.checkpoint import checkpointer, steps
from k3train.cli.main import main
from k3train.errors import K3Error
from k3train.storage import as_path
from tests.checkpoint.sources import save, toy


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run"), toy())


@pytest.fixture
def fail(monkeypatch):
    """Makes the next `times` look-ups of a path fail, as a file server's outage does."""

    def start(path, times=10**6, code=errno.EIO):
        left = [times]

        def failing(call):
            def attempt(asked=".", *args, **kwargs):
                if str(asked) == str(path) and left[0]:
                    left[0] -= 1
                    raise OSError(code, os.strerror(code), str(path))
                return call(asked, *args, **kwargs)

            return attempt

        for name in ("stat", "listdir", "scandir"):
            monkeypatch.setattr(os, name, failing(getattr(os, name)))

    return start


@pytest.mark.parametrize(("code", "exit_code"), [(errno.EIO, 75), (errno.ESTALE, 75), (errno.EACCES, 2)])
def test_a_failed_listing_is_an_error(workdir, fail, code, exit_code):
    fail(workdir / "checkpoints", code=code)
    with pytest.raises(K3Error, match=os.strerror(code)) as caught:
        steps.whole_steps(as_path(workdir) / "checkpoints")
    assert caught.value.exit_code == exit_code


def test_a_listing_is_tried_again(workdir, fail):
    fail(workdir / "checkpoints", times=2)
    assert steps.whole_steps(as_path(workdir) / "checkpoints") == [4]


@pytest.mark.parametrize("name", [".", "checkpoints"])
def test_a_command_exits_as_restartable(workdir, fail, tmp_path, name):
    fail(workdir / name)
    assert main(["export", str(workdir), "--out", str(tmp_path / "out"), "--no-parity"]) == 75


def test_a_failed_look_up_does_not_pass_over_the_newest_step(workdir, fail, tmp_path):
    shutil.copytree(workdir, tmp_path / "run")
    save(tmp_path / "run", toy(), step=8)
    fail(tmp_path / "run/checkpoints/8/weights/manifest.ocdbt")
    with pytest.raises(K3Error) as caught:
        k3train.load(tmp_path / "run")
    assert caught.value.exit_code == 75


def test_a_restore_opens_no_file_of_another_process(workdir, tmp_path, monkeypatch):
    """By default Orbax writes a file for each process, and each process reads them all."""
    assert not list(workdir.rglob("array_metadatas"))
    monkeypatch.setattr(
        checkpointer, "array_handler", lambda: ocp.PyTreeCheckpointHandler(use_compression=False)
    )
    notes = save(tmp_path, toy()) / "checkpoints/4/weights/array_metadatas"
    for process in range(1, 64):
        shutil.copy(notes / "process_0", notes / f"process_{process}")
    opened, folder = [], str(notes)
    sys.addaudithook(
        lambda event, args: event == "open" and folder in str(args[0]) and opened.append(args[0])
    )
    found = k3train.load(tmp_path)
    assert len(opened) == 0
    jax.tree.map(np.testing.assert_array_equal, *map(k3train.hf_tensors, (found, k3train.load(workdir))))


def test_credentials_that_come_late_are_found(monkeypatch):
    from botocore.exceptions import NoCredentialsError

    client = mock.Mock(**{"info.side_effect": [NoCredentialsError()] * 2 + [{}] + [NoCredentialsError()] * 3})
    monkeypatch.setattr(storage.fsspec, "filesystem", lambda scheme: client)
    monkeypatch.setattr(storage, "WAITS", (0, 0))
    assert storage.is_bucket(storage.as_path("s3://late/run"))
    with pytest.raises(storage.Refused):
        storage.as_path("s3://never/run")
