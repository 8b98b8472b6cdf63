"""A file system without locks still keeps a second trainer out."""

import errno
import fcntl
from unittest import mock

import pytest

from k3train.errors import InputError
from k3train.runtime import lock
from k3train.storage import as_path


def test_a_lease_stands_in_for_a_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.03)
    workdir = as_path(tmp_path)
    with lock.locked(workdir), pytest.raises(InputError, match="Another trainer"), lock.locked(workdir):
        pass
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.05)
    (tmp_path / ".lock").write_text("left by a kill")
    with lock.locked(workdir):
        assert (tmp_path / ".lock").read_text() != "left by a kill"
