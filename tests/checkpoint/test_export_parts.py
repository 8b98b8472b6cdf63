"""An export that is cut off and goes on, or is shared among processes, has the files of a plain one."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest

from k3train.checkpoint.export import write
from k3train.checkpoint.export.write import export
from k3train.checkpoint.metadata import METADATA, digest
from k3train.cli.main import main
from k3train.errors import Damaged, InputError, K3Error
from tests.checkpoint.sources import files, save, toy

SIZE = 40_000
KILLED = f"""
import os, sys
from k3train.checkpoint.export import write
stored = write._stored
write._stored = lambda x, *rest: os.kill(os.getpid(), 9) if "experts.2" in x.name else stored(x, *rest)
write.export(*sys.argv[1:], "f32", {SIZE})
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run"), toy())


@pytest.fixture(scope="module")
def plain(run, tmp_path_factory):
    export(run, out := tmp_path_factory.mktemp("plain") / "out", "f32", SIZE)
    return files(out)


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.safetensors")}


def test_a_killed_export_goes_on(run, plain, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, run, tmp_path / "out"]).returncode == -signal.SIGKILL
    done = stamps(partial := tmp_path / ".out.k3train-partial")
    os.truncate(partial / (cut := min(done)), 100)
    del done[cut]
    shards = export(run, tmp_path / "out", "f32", SIZE).shards
    assert 0 < len(done) < shards - 1 and done.items() < stamps(tmp_path / "out").items()
    assert files(tmp_path / "out") == plain and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(("code", "exit_code"), [(errno.EIO, 75), (errno.ENOSPC, 1)])
def test_finished_shards_outlast_a_fault(run, plain, tmp_path, monkeypatch, code, exit_code):
    whole = write._write_shard

    def fail_late(staging, name, *rest):
        if name > "model-00003":
            raise OSError(code, os.strerror(code))
        whole(staging, name, *rest)

    with monkeypatch.context() as patch, pytest.raises(K3Error, match=os.strerror(code)) as caught:
        patch.setattr(write, "_write_shard", fail_late)
        export(run, tmp_path / "out", "f32", SIZE)
    done = stamps(tmp_path / ".out.k3train-partial")
    export(run, tmp_path / "out", "f32", SIZE)
    assert caught.value.exit_code == exit_code and len(done) == 2
    assert done.items() < stamps(tmp_path / "out").items() and files(tmp_path / "out") == plain


def test_the_last_process_completes_it(run, plain, tmp_path, capsys):
    words = ["export", str(run), f"--out={tmp_path}/out", "--format=f32", f"--shard-size={SIZE}B", "--json"]
    for process in (2, 0, 0, 1):
        assert main([*words, "--no-parity", "--num-processes=3", f"--process-id={process}"]) == 0
        assert (
            json.loads(capsys.readouterr().out)["complete"] == (tmp_path / "out").exists() == (process == 1)
        )
    assert files(tmp_path / "out") == plain and os.listdir(tmp_path) == ["out"]
    for flags in (["--num-processes=3"], ["--num-processes=3", "--process-id=3"]):
        assert main([*words, *flags]) == 2
        assert "--process-id" in capsys.readouterr().err


@pytest.mark.long
def test_processes_that_run_at_once(run, plain, tmp_path):
    words = [sys.executable, "-m", "k3train", "export", run, "--out", tmp_path / "out", "--format=f32"]
    words += [f"--shard-size={SIZE}B", "--no-parity", "--num-processes=3"]
    processes = [subprocess.Popen([*words, f"--process-id={index}"]) for index in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert files(tmp_path / "out") == plain and os.listdir(tmp_path) == ["out"]


def test_the_shards_of_two_steps_are_never_mixed(run, plain, tmp_path):
    export(save(tmp_path / "other", toy(), step=8), tmp_path / "out", "f32", SIZE, num_processes=2)
    with pytest.raises(InputError, match="another step"):
        export(run, tmp_path / "out", "f32", SIZE, process_id=1, num_processes=2)
    export(run, tmp_path / "out", "f32", SIZE)
    assert files(tmp_path / "out") == plain


def test_checksums_are_added_up_over_the_processes(tmp_path):
    path = save(tmp_path / "run", toy()) / "checkpoints/4" / METADATA
    saved = json.loads(path.read_text())
    saved["checksums"]["weights"]["stack.moe.w2"] ^= 1
    del saved["sha256"], saved["format_version"]
    path.write_text(json.dumps(saved | {"sha256": digest(saved), "format_version": 1}))
    export(tmp_path / "run", tmp_path / "out", "f32", SIZE, num_processes=2)
    with pytest.raises(Damaged, match=r"stack\.moe\.w2 does not match"):
        export(tmp_path / "run", tmp_path / "out", "f32", SIZE, process_id=1, num_processes=2)
    assert not (tmp_path / "out").exists()
