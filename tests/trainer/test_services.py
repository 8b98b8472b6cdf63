"""A workdir in a bucket, against an S3 server on loopback, and Weights & Biases offline."""

import importlib.util
import json
import signal
import sys

import pytest

from tests.trainer import runs
from tests.trainer.commands import assert_exit, wait_until
from tests.vectors import REFERENCE

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.long

CLIENT = """
import fsspec, socket, time
while socket.socket().connect_ex(("127.0.0.1", 9000)):
    time.sleep(0.1)
fs = fsspec.filesystem("s3")
"""


def need(*modules):
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")


def test_a_workdir_in_a_bucket(corpus, unbroken, commands, tmp_path):
    def client(code):
        assert_exit([commands.start(sys.executable, "-c", CLIENT + code)], 0)

    need("s3fs", "moto", "flask_cors")
    commands.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "9000")
    client("fs.mkdir('runs')")
    config, workdir = runs.toy_file(tmp_path / "toy.yaml", corpus), "s3://runs/toy"
    assert_exit(commands.train(config, workdir, "--config.train.stop_step=10"), 0)

    # Step 10 as a kill in mid-save leaves it, step 8 damaged, and a lock that no one holds.
    client(
        "fs.rm('runs/toy/checkpoints/10/commit_success.txt'); fs.pipe('runs/toy/.lock', b'stale')\n"
        "fs.pipe(max(fs.find('runs/toy/checkpoints/8/weights/ocdbt.process_0'), key=fs.size), b'short')"
    )
    assert_exit(commands.train(config, workdir, "--config.checkpoint.keep=2"), 0)
    client(f"fs.get('runs/toy/', '{tmp_path}/copy/', recursive=True)")
    copy = tmp_path / "copy"
    assert runs.events(copy)[2:] == [("damaged", 10), ("damaged", 8), ("resume", 4), ("finish", 12)]
    assert runs.saved(copy) == [8, 12] and not list(copy.rglob("damaged.txt"))
    assert len(list((copy / "tensorboard").iterdir())) == 2
    runs.assert_same_run(copy, unbroken)

    # Two processes start from it, keep a second trainer out, and save on a signal.
    words = f"--init-from={workdir}", "--config.train.steps=100000", "--config.checkpoint.every=0"
    both = commands.train(config, f"{workdir}-2", *words, "--config.mesh.expert=2", processes=2)
    wait_until(lambda: "Compiling" in both[0].output, *both)
    second = commands.train(config, f"{workdir}-2", *words)
    assert_exit(second, 2)
    assert "Another trainer" in second[0].output
    both[1].signal(signal.SIGTERM)
    assert_exit(both, 75)
    finished = commands.train(f"{workdir}/config.yaml", f"{workdir}-2", "--config.train.steps=1")
    assert_exit(finished, 0)
    assert "already finished" in finished[0].output


def test_a_released_directory_in_a_bucket(commands):
    need("s3fs", "moto", "flask_cors")
    commands.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "9000")
    code = (
        f"fs.mkdir('models'); fs.put('{REFERENCE}/tiny/', 'models/tiny/', recursive=True)\n"
        "import k3train\n"
        f"a, b = (k3train.hf_tensors(k3train.load(x)) for x in ('s3://models/tiny', '{REFERENCE}/tiny'))\n"
        "assert all((a[name] == b[name]).all() for name in b)"
    )
    assert_exit([commands.start(sys.executable, "-c", CLIENT + code)], 0)


def test_wandb_offline_keeps_one_id_over_a_resume(corpus, commands, tmp_path):
    need("wandb")
    config = runs.toy_file(tmp_path / "toy.yaml", corpus, monitor={"wandb_project": "toy"})
    assert_exit(commands.train(config, tmp_path / "run", "--config.train.stop_step=4"), 0)
    assert_exit(commands.train(config, tmp_path / "run"), 0)
    files = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    logged = b"".join(file.read_bytes() for file in files)
    assert all(json.dumps(loss).encode() in logged for loss in runs.column(tmp_path / "run", "loss"))
