"""Two real processes of two devices each, against one device."""

import json
import os
import signal
import sys
import time

import jax
import numpy as np
import pytest

from k3train.trainer.program import Program
from tests.trainer import runs
from tests.trainer.commands import assert_exit, wait_until
from tests.trainer.runs import column, events, rows, saved, toy, toy_file

pytest_plugins = ["tests.trainer.fixtures"]

MESH = {"expert": 2}
ENDLESS = "--config.train.steps=100000"
# One process first meets the program on another line, as it does when its copy is from the compile cache.
FROM_ANOTHER_LINE = """
import faulthandler, sys
import jax, numpy as np
from k3train.runtime.devices import configure_runtime
from k3train.runtime.processes import joined

faulthandler.dump_traceback_later(120, exit=True)
configure_runtime(cpu_devices=2)
index, total = int(sys.argv[2]), jax.jit(lambda x: x.sum())
with joined(sys.argv[1], 2, index, detect=False):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(np.arange(8), jax.NamedSharding(mesh, jax.P("data")))
    if index == 0:
        total.lower(x)
    print("The total is", int(total(x)))
"""


@pytest.fixture
def config(corpus, tmp_path):
    return toy_file(tmp_path / "toy.yaml", corpus, mesh=MESH)


def reached(workdir, step):
    path = workdir / "metrics.jsonl"
    return lambda: path.exists() and path.read_bytes().count(b"\n") >= step


def test_two_processes_match_one_device(corpus, unbroken, quick, commands, config, tmp_path):
    workdir = tmp_path / "run"
    changes = "train.stop_step=5", "checkpoint.every=0", "checkpoint.milestone_every=1", "eval.every=5"
    assert_exit(commands.train(config, workdir, *(f"--config.{x}" for x in changes), processes=2), 0)
    ours, theirs = rows(workdir), rows(unbroken)[:5]
    assert column(workdir, "batch_hash") == column(unbroken, "batch_hash")[:5]
    for name in ("loss", "grad_norm"):
        assert ours[0][name] == pytest.approx(theirs[0][name], rel=1e-4)
    assert column(workdir, "loss") == pytest.approx(column(unbroken, "loss")[:5], abs=1e-3)
    # The held-out rows end part of the way through a batch, so one process has more of them than the other.
    assert ours[4]["eval_loss"] == pytest.approx(theirs[4]["eval_loss"], abs=1e-3)

    # After one step, each first moment is a fixed multiple of its gradient.
    found, expected = runs.arrays(workdir, 1), runs.arrays(unbroken, 1)
    gradients = [name for name in expected if name.startswith("momentum.")]
    assert len(gradients) > 40
    for name in gradients:
        assert np.linalg.norm(found[name] - expected[name]) <= 1e-4 * np.linalg.norm(expected[name]), name

    start = Program(toy(corpus), jax.devices()[:1]).initial_state()
    found, expected = runs.arrays(workdir, 5), runs.arrays(unbroken, 5)
    for name, x in start.params.items():
        assert np.linalg.norm(found[name] - expected[name]) <= 0.02 * np.linalg.norm(expected[name] - x), name
    for name in start.biases:
        assert np.abs(found[name] - expected[name]).max() <= 2 / toy(corpus).optimizer.balance_bins

    # Each process wrote its own shards.
    for index in range(2):
        assert any((workdir / f"checkpoints/5/weights/ocdbt.process_{index}/d").iterdir())


def test_processes_agree_whichever_line_traced_a_program(commands):
    coordinator = commands.group(2)[1].removeprefix("--coordinator=")
    both = [commands.start(sys.executable, "-c", FROM_ANOTHER_LINE, coordinator, str(i)) for i in range(2)]
    assert_exit(both, 0)
    assert all("The total is 28" in process.output for process in both)


def test_a_signal_to_one_process_saves_and_stops_both(commands, config, tmp_path):
    workdir = tmp_path / "run"
    both = commands.train(config, workdir, ENDLESS, "--config.checkpoint.every=0", processes=2)
    wait_until(reached(workdir, 2), *both)
    both[1].signal(signal.SIGTERM)
    assert_exit(both, 75)
    (step,) = saved(workdir)
    assert events(workdir) == [("start", 0), ("preempt", step)] and len(rows(workdir)) == step
    assert all(f"Step {step} is saved" in process.output for process in both)


@pytest.mark.parametrize("difference", ["config", "data", "bad data", "workdir", "no workdir"])
def test_hosts_that_differ_are_refused(corpus, commands, config, tmp_path, difference):
    other = runs.write_corpus(tmp_path / "words.jsonl", seed=1)
    (tmp_path / "elsewhere").mkdir()
    word, message = {
        "config": ("--config.optimizer.peak_lr=0.5", "optimizer.peak_lr: 0.003 -> 0.5"),
        "data": (f"--config.data.path={other}", "content of.words.jsonl"),
        "bad data": ("--config.data.path=absent.txt", "process 1: absent.txt"),
        "workdir": (f"--workdir={tmp_path}/elsewhere", "see different folders"),
        "no workdir": (f"--workdir={tmp_path}/absent", "process 1: The workdir"),
    }[difference]
    common = ["train", "--config", config, "--workdir", tmp_path / "run", *commands.group(2)]
    both = [commands.start(*common, "--process-id=0"), commands.start(*common, "--process-id=1", word)]
    assert_exit(both, 2)
    assert all(message in process.output and "Traceback" not in process.output for process in both)
    assert not (tmp_path / "run/config.yaml").exists()


@pytest.mark.long
def test_a_kill_then_one_process_on_another_mesh(corpus, quick, commands, config, tmp_path):
    workdir, reference = tmp_path / "run", tmp_path / "reference"
    both = commands.train(config, workdir, "--config.train.steps=40", processes=2)
    wait_until((workdir / "checkpoints/4").exists, *both)
    both[1].signal(signal.SIGKILL)
    assert both[0].wait() != 0
    step = saved(workdir)[-1]
    schedule = {"steps": 40, "stop_step": step + 6}
    runs.train(toy(corpus, train=schedule, mesh={"context": 2}), workdir, devices=4)
    runs.train(toy(corpus, train=schedule), reference)
    assert ("resume", step) in events(workdir)
    assert column(workdir, "batch_hash") == column(reference, "batch_hash")
    assert column(workdir, "loss") == pytest.approx(column(reference, "loss"), abs=1e-3)


@pytest.mark.long
def test_one_device_resumes_on_two_processes_past_damage_that_one_sees(
    unbroken, copy_until, commands, config
):
    workdir = copy_until(4)
    assert_exit(commands.train(config, workdir, "--config.train.stop_step=8", processes=2), 0)
    for file in (workdir / "checkpoints/8/training/ocdbt.process_1/d").iterdir():
        os.truncate(file, 0)
    assert_exit(commands.train(config, workdir, processes=2), 0)
    assert events(workdir)[2:] == [("damaged", 8), ("resume", 4), ("finish", 12)]
    assert column(workdir, "batch_hash") == column(unbroken, "batch_hash")
    assert column(workdir, "loss") == pytest.approx(column(unbroken, "loss"), abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("victim, fate", [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_when_one_process_dies_the_other_fails_within_30_seconds(commands, config, tmp_path, victim, fate):
    both = commands.train(config, tmp_path / "run", ENDLESS, processes=2)
    wait_until(reached(tmp_path / "run", 6), *both)
    both[victim].signal(fate)
    start = time.monotonic()
    assert both[1 - victim].wait() not in (0, 75)
    print(f"{time.monotonic() - start:.1f} s")
    assert time.monotonic() - start < 30


@pytest.mark.long
def test_both_processes_roll_back_and_give_up_together(commands, config, tmp_path):
    assert_exit(commands.train(config, tmp_path / "run", "--config.optimizer.peak_lr=1e30", processes=2), 3)
    assert [event for event, _ in events(tmp_path / "run")] == ["start", "rollback"] * 3 + [
        "start",
        "diverged",
    ]


@pytest.mark.long
def test_distributed_reads_slurms_environment(commands, config, tmp_path):
    words = ["train", "--config", config, "--workdir", tmp_path / "run", "--config.train.steps=2"]
    words += ["--distributed", "--cpu-devices=2", "--json"]
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    both = [commands.start(*words, env=slurm | {"SLURM_PROCID": i, "SLURM_LOCALID": i}) for i in "01"]
    assert_exit(both, 0)
    assert json.loads(both[0].stdout) == {"step": 2, "tokens": 256}
    assert "data 2 x expert 2" in both[0].output


@pytest.mark.long
def test_a_lone_process_opens_no_socket_even_under_slurm(corpus, commands, tmp_path):
    words = ["train", "--config", toy_file(tmp_path / "toy.yaml", corpus), "--workdir", tmp_path / "run"]
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "2",
        "SLURM_PROCID": "0",
    }
    process = commands.start(*words, ENDLESS, "--cpu-devices=1", env=slurm | {"SLURM_LOCALID": "0"})
    wait_until(reached(tmp_path / "run", 2), process)
    with open(f"/proc/{process.pid}/net/tcp") as four, open(f"/proc/{process.pid}/net/tcp6") as six:
        listening = [line for line in [*four, *six] if line.split()[3] in ("0A", "01")]
    process.signal(signal.SIGINT)
    assert_exit([process], 75)
    assert not listening


@pytest.mark.long
def test_two_processes_sample_and_distil_as_one_does(corpus, unbroken, commands, tmp_path):
    (path := tmp_path / "short.py").write_text(
        "def problems(split): return [{'prompt': 'a' * n} for n in range(1, 9)]\n"
        "def verify(problem, replies): return 1"
    )
    # An early teacher: the KL to a late one is so small that it is mostly the rounding of two losses.
    teachers = json.dumps([{"path": str(unbroken / "checkpoints/1"), "environment": str(path)}])
    changes = "objective=distill", f"distill.teachers={teachers}", "data.path=None", "rl.group_size=2"
    changes += "rl.finish_fraction=0.5", "train.seq_len=96", "train.steps=2", "eval.every=2"
    flags = ["--init-from", str(unbroken), *(f"--config.{x}" for x in changes)]
    for count in (1, 2):
        config = toy_file(tmp_path / "toy.yaml", corpus, mesh=MESH if count > 1 else {})
        assert_exit(commands.train(config, tmp_path / str(count), *flags, processes=count), 0)
    assert column(tmp_path / "1", "batch_hash") == column(tmp_path / "2", "batch_hash")
    for name in ("teacher_kl", "grad_norm"):
        assert column(tmp_path / "1", name) == pytest.approx(column(tmp_path / "2", name), rel=1e-3)
