"""No fault makes a launcher start a run again for ever."""

from unittest import mock

import pytest

from k3train import storage
from k3train.launch import supervise


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervise, "MAX_IDLE_STOPS", 2)
    return lambda role, *words: supervise.main([role, "--limit=1", "--workdir=run", "--name=job", *words])


def unreachable():
    return mock.patch.object(storage, "read_bytes", side_effect=storage.Unavailable("no route"))


def test_slurm_gives_up_on_a_workdir_that_stays_out_of_reach(call):
    with unreachable():
        assert [call("requeue", "--code=75") for _ in range(2)] == [0, 0]
    assert call("requeue", "--code=75") == 0
    with unreachable():
        assert [call("requeue", "--code=75") for _ in range(3)] == [0, 0, supervise.GAVE_UP]


def test_a_pod_leaves_to_the_jobset_what_it_cannot_count(call):
    with unreachable():
        assert call("pod", "--", "sh", "-c", "exit 75") == 1


def test_a_pod_gives_up_on_stops_that_leave_no_checkpoint(call, tmp_path):
    stop = ["pod", "--", "sh", "-c", "exit 75"]
    assert [call(*stop) for _ in range(2)] == [75, 75]
    (tmp_path / "run/checkpoints/4").mkdir(parents=True)
    assert [call(*stop) for _ in range(3)] == [75, 75, supervise.GAVE_UP]
