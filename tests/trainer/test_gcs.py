"""Training and exporting on `gs://`, against an emulator that grants access to one prefix of its bucket."""

import collections
import signal
import sys
import types

import pytest

from tests.trainer import runs
from tests.trainer.commands import assert_exit, wait_until

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.long

WORKDIR = "gs://runs/team/toy"
CLIENT = """
import fsspec, socket, time
while socket.socket().connect_ex(("127.0.0.1", 9001)):
    time.sleep(0.1)
fs = fsspec.filesystem("gs", use_listings_cache=False)
"""


@pytest.fixture
def gcs(commands, tmp_path):
    def client(code, **options):
        assert_exit([commands.start(sys.executable, "-c", CLIENT + code, **options)], 0)

    def download():
        client(f"fs.get('{WORKDIR}/', '{tmp_path}/copy/', recursive=True)")
        return tmp_path / "copy"

    for module in ("gcsfs", "gcp_storage_emulator"):
        pytest.importorskip(module)
    (tmp_path / "requests").touch()
    commands.start(sys.executable, "-m", "tests.gcs_server", tmp_path)
    client("")
    return types.SimpleNamespace(
        client=client,
        download=download,
        failing=tmp_path / "failing",
        requests=lambda: (tmp_path / "requests").read_text().splitlines(),
    )


def test_a_run_outlasts_faults_and_damage(corpus, unbroken, commands, gcs, tmp_path):
    config = runs.toy_file(tmp_path / "toy.yaml", corpus)
    gcs.failing.write_text("POST team/toy/checkpoints/8/run/run.json")
    assert_exit(commands.train(config, WORKDIR), 75)

    gcs.failing.write_text("LIST team/toy/checkpoints/")
    before = len(gcs.requests())
    assert_exit(commands.train(config, WORKDIR), 75)
    changed = {line for line in gcs.requests()[before:] if not line.startswith(("GET", "LIST"))}
    assert changed <= {"POST team/toy/.lock", "DELETE team/toy/.lock"}

    gcs.failing.unlink()
    assert_exit(commands.train(config, WORKDIR, "--config.train.stop_step=8"), 0)
    gcs.client(f"fs.pipe(max(fs.find('{WORKDIR}/checkpoints/8/weights/'), key=fs.size), b'short')")
    assert_exit(commands.train(config, WORKDIR), 0)
    copy = gcs.download()
    found = [row for row in runs.events(copy) if row[0] in ("damaged", "resume")]
    assert found == [("damaged", 8), ("resume", 4)] * 2
    assert runs.saved(copy) == [4, 8, 12] and not list(copy.rglob("damaged.txt"))
    runs.assert_same_run(copy, unbroken)


def test_a_rollback_copies_nothing(corpus, unbroken, commands, gcs, tmp_path):
    config = runs.toy_file(tmp_path / "toy.yaml", corpus, recovery={"patience": 2, "max_rollbacks": 1})
    assert_exit(commands.train(config, WORKDIR, "--config.train.stop_step=4"), 0)
    wild = "--config.optimizer.peak_lr=1e30", "--config.checkpoint.every=5"
    assert_exit(commands.train(config, WORKDIR, *wild), 3)
    assert gcs.requests().count("POST team/toy/checkpoints/5/undone.txt") == 2
    assert not [line for line in gcs.requests() if line.startswith("COPY")]
    assert_exit(commands.train(config, WORKDIR, "--config.train.allow_change=true"), 0)
    assert runs.saved(copy := gcs.download()) == [4, 8, 12]
    runs.assert_same_run(copy, unbroken)


def test_two_processes_in_the_granted_prefix_itself(corpus, commands, gcs, tmp_path):
    config = runs.toy_file(tmp_path / "toy.yaml", corpus)
    words = "--config.train.steps=100000", "--config.checkpoint.every=2", "--config.mesh.expert=2"
    both = commands.train(config, "gs://runs/team", *words, processes=2)
    wait_until(lambda: "POST team/checkpoints/2/commit_success.txt" in gcs.requests(), *both)
    both[1].signal(signal.SIGTERM)
    assert_exit(both, 75)
    saves = [line.split("/")[2] for line in gcs.requests() if line.startswith("POST") and "commit_" in line]
    stop = f"--config.train.stop_step={max(map(int, saves)) + 1}"
    both = commands.train(config, "gs://runs/team", *words, stop, processes=2)
    assert_exit(both, 0)
    assert f"from step {max(map(int, saves))}" in both[0].output
    outside = commands.train(config, "gs://runs/other/toy")
    assert_exit(outside, 2)
    assert "access was refused" in outside[0].output


def test_wandb_is_uploaded_once(corpus, commands, gcs, tmp_path):
    pytest.importorskip("wandb")
    config = runs.toy_file(tmp_path / "toy.yaml", corpus, monitor={"wandb_project": "toy"})
    words = "train", "--config", config, "--workdir", WORKDIR, "--cpu-devices=1"
    assert_exit([commands.start(*words, env={"XDG_CACHE_HOME": str(tmp_path)})], 0)
    uploads = collections.Counter(line for line in gcs.requests() if line.startswith("POST team/toy/wandb/"))
    assert list(uploads.values()) == [1]
    [record] = (copy := gcs.download()).glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in record.read_bytes() for loss in runs.column(copy, "loss"))


EXPORT = """
import pathlib, numpy as np, pytest
from etils import epath
epath.Path(".").exists()  # It chooses its client at its first use.
import k3train
from k3train import storage
from k3train.checkpoint.export.write import export
from tests.checkpoint.sources import save, toy

storage.WAITS, failing, out = (0,), pathlib.Path("FOLDER/failing"), "gs://runs/team/out"
run = save("gs://runs/team/run", toy())
assert not export(run, out, "f32", 40_000, process_id=1, num_processes=2).complete
failing.write_text("POST team/out/model-00003.*")
with pytest.raises(storage.Unavailable):
    export(run, out, "f32", 40_000, process_id=0, num_processes=2)
failing.unlink()
assert export(run, out, "f32", 40_000).complete
np.testing.assert_equal(*(k3train.hf_tensors(k3train.load(x)) for x in (run, out)))
assert not fs.glob(out + "/.*")
"""


def test_an_export_goes_on_although_tensorflow_is_installed(gcs, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('epath has imported TensorFlow')")
    environment = {"PYTHONPATH": str(tmp_path), "EPATH_USE_TF": ""}
    gcs.client(EXPORT.replace("FOLDER", str(tmp_path)), env=environment)
    uploads = collections.Counter(line for line in gcs.requests() if line.startswith("POST team/out/model-"))
    assert len(uploads) > 4 and [line for line, n in uploads.items() if n > 1 and "-00003-" not in line] == []
