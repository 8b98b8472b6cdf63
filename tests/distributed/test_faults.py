"""Real kills, hangs and a full disk, in real processes."""

import os
import random
import signal
import sys
import time

import pytest

from tests.trainer import runs
from tests.trainer.commands import assert_exit, wait_until
from tests.trainer.runs import events, saved, toy_file

pytest_plugins = ["tests.trainer.fixtures"]

# Only the leader opens dashboards, and W&B can take minutes to answer.
WITH_A_SLOW_DASHBOARD = """
import sys, time
from k3train.cli.main import main
from k3train.trainer.callbacks import dashboards

tensorboard = dashboards.tensorboard
dashboards.tensorboard = lambda *args: time.sleep(15) or tensorboard(*args)
sys.exit(main())
"""
WITH_A_FAILING_CALLBACK = """
import functools, sys
from k3train.cli.main import main
from k3train.trainer import run

run.run_request = functools.partial(run.run_request, callbacks=[lambda step, metrics: 1 / (2 - step)])
sys.exit(main())
"""


def saving(workdir):
    return any((workdir / "checkpoints").glob("*-tmp*"))


def starts(workdir):
    path = workdir / "events.jsonl"
    text = path.read_text() if path.exists() else ""
    return text.count('"resume"') + text.count('"start"')


def start_again(commands, config, workdir, processes=1):
    """Returns once the run has cleared up after the last one."""
    before, group = starts(workdir), commands.train(config, workdir, processes=processes)
    wait_until(lambda: starts(workdir) > before, *group)
    return group


def test_a_kill_in_mid_save_is_reported_and_saving_goes_on(corpus, unbroken, commands, tmp_path):
    config, workdir = toy_file(tmp_path / "toy.yaml", corpus), tmp_path / "run"
    (process,) = commands.train(config, workdir)
    wait_until(lambda: any((workdir / "checkpoints").glob("8.*-tmp*")), process)
    process.signal(signal.SIGKILL)
    process.wait()
    again = commands.train(config, workdir)
    assert_exit(again, 0)
    assert "step 8: it was half-written" in again[0].output
    assert events(workdir) == [("start", 0), ("damaged", 8), ("resume", 4), ("finish", 12)]
    assert sorted(os.listdir(workdir / "checkpoints")) == ["12", "4", "8"]
    runs.assert_same_run(workdir, unbroken)


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_twenty_kills_a_signal_and_a_truncated_file_change_nothing(corpus, commands, tmp_path, processes):
    changes = {"train": {"steps": 1000}, "mesh": {"expert": processes}, "checkpoint": {"every": 5, "keep": 2}}
    config, workdir = toy_file(tmp_path / "toy.yaml", corpus, **changes), tmp_path / "run"
    reference, pick = tmp_path / "reference", random.Random(processes)

    for kill in range(20):
        if kill % 5 == 4:  # While it connects or restores.
            group = commands.train(config, workdir, processes=processes)
            time.sleep(pick.uniform(0, 1))
        else:
            newest, group = max(saved(workdir), default=0), start_again(commands, config, workdir, processes)
            if kill % 5 in (0, 2):
                wait_until(lambda newest=newest: max(saved(workdir), default=0) > newest, *group)
            if kill % 5 in (0, 1):
                wait_until(lambda: saving(workdir), *group)
            time.sleep(pick.uniform(0, 0.05 if kill % 5 < 2 else 0.4))
        # The survivor is ended too, as a scheduler would end it, without the wait for a missed heartbeat.
        for process in pick.sample(group, processes):
            process.signal(signal.SIGKILL)
            assert process.wait() != 0
            time.sleep(pick.uniform(0, 0.1))

    group = start_again(commands, config, workdir, processes)
    wait_until(lambda: saving(workdir), *group)
    pick.choice(group).signal(signal.SIGTERM)
    assert_exit(group, 75)
    newest = saved(workdir)[-1]
    os.truncate(runs.largest_array_file(workdir / f"checkpoints/{newest}"), 100)
    end = f"--config.train.stop_step={newest + 3}"
    assert_exit(commands.train(config, workdir, end, processes=processes), 0)
    assert_exit(commands.train(config, reference, end, "--config.checkpoint.every=0", processes=processes), 0)

    details = [row["detail"] for row in runs.rows(workdir, "events.jsonl")]
    half_written = sum("half-written" in detail for detail in details)
    print(f"{half_written} of 20 kills left a half-written checkpoint")
    assert half_written >= 3 and ("damaged", newest) in events(workdir)
    assert not any("damaged checkpoint" in detail for detail in details[:-3])
    runs.assert_same_run(workdir, reference)


@pytest.mark.long
def test_a_full_disk_loses_nothing(corpus, unbroken, commands, tmp_path):
    config, disk = toy_file(tmp_path / "toy.yaml", corpus), tmp_path / "disk"
    disk.mkdir()
    size = sum(-(-len(data) // 4096) * 4096 for data in runs.contents(unbroken / "checkpoints/4").values())
    assert_exit([commands.start("mount", "-t", "tmpfs", "-o", f"size={size * 3 // 2}", "none", disk)], 0)
    (process,) = commands.train(config, disk / "run", "--config.checkpoint.keep=1")
    assert_exit([process], 1)
    # The background save and the metrics race for the last free block, and either may be the first to fail.
    last = process.output.splitlines()[-1]
    assert last.startswith("k3train train: ") and "No space left" in last and "are intact" in last
    assert saved(commands.inside(disk / "run")) == [4]

    assert_exit([commands.start("mount", "-o", f"remount,size={size * 5}", disk)], 0)
    assert_exit(commands.train(config, disk / "run"), 0)
    assert_exit([commands.start("cp", "-r", disk / "run", tmp_path / "run")], 0)
    assert events(tmp_path / "run") == [("start", 0), ("damaged", 8), ("resume", 4), ("finish", 12)]
    runs.assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.long
def test_the_watchdog_ends_a_run_whose_peer_hangs(corpus, commands, tmp_path):
    changes = {"train": {"steps": 10**6}, "recovery": {"step_timeout": 4.0}, "checkpoint": {"every": 0}}
    config, workdir = toy_file(tmp_path / "toy.yaml", corpus, mesh={"expert": 2}, **changes), tmp_path / "run"
    both = commands.train(config, workdir, processes=2)
    wait_until(lambda: (workdir / "metrics.jsonl").exists(), *both)
    both[1].signal(signal.SIGSTOP)
    assert_exit(both[:1], 1)
    assert "recovery.step_timeout" in both[0].output and "in take_steps" in both[0].output


@pytest.mark.long
def test_a_callback_that_fails_on_the_leader_makes_all_save_and_stop(corpus, commands, tmp_path):
    config, workdir = toy_file(tmp_path / "toy.yaml", corpus, checkpoint={"every": 0}), tmp_path / "run"
    words = ["-c", WITH_A_FAILING_CALLBACK, "train", "--config", config, "--workdir", workdir]
    flags = commands.group(2)
    assert_exit(
        both := [commands.start(sys.executable, *words, *flags, f"--process-id={i}") for i in range(2)], 1
    )
    assert "ZeroDivisionError" in both[0].output and "failed in process 0" in both[1].output
    assert saved(workdir) == [len(runs.rows(workdir))] == [5]  # Three more were under way or voted on.


@pytest.mark.long
def test_waiting_for_a_slow_leader_to_start_is_not_a_hang(corpus, commands, tmp_path):
    changes = {"train": {"steps": 3}, "recovery": {"step_timeout": 10.0}, "monitor": {"tensorboard": True}}
    config, workdir = toy_file(tmp_path / "toy.yaml", corpus, mesh={"expert": 2}, **changes), tmp_path / "run"
    words = ["-c", WITH_A_SLOW_DASHBOARD, "train", "--config", config, "--workdir", workdir]
    flags = commands.group(2)
    assert_exit([commands.start(sys.executable, *words, *flags, f"--process-id={i}") for i in range(2)], 0)
    assert events(workdir) == [("start", 0), ("finish", 3)]
