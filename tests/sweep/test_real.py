"""A sweep of real runs."""

import json
import signal
import sys

import pytest

from k3train.cli.main import main
from tests.trainer import runs
from tests.trainer.commands import assert_exit, wait_until

pytest_plugins = ["tests.trainer.fixtures"]


@pytest.mark.long
def test_an_interrupted_sweep_goes_on_to_the_results_of_unbroken_runs(commands, corpus, tmp_path):
    config = runs.toy_file(tmp_path / "toy.yaml", corpus, train={"steps": 60}, eval={"every": 60})
    words = [
        sys.executable,
        "-m",
        "k3train",
        "sweep",
        f"--config={config}",
        f"--workdir={tmp_path / 'sweep'}",
    ]
    # Two arms that differ only in how often they save, so that one is the other's unbroken twin.
    grid = ["--grid=checkpoint.every=0,1", "--tune=optimizer.peak_lr=1e-2"]

    first = commands.start(*words, *grid)
    wait_until(lambda: any(tmp_path.glob("sweep/runs/every=1,*/checkpoints/2")), first)
    first.signal(signal.SIGTERM)
    assert_exit([first], 75)
    assert_exit([second := commands.start(*words, "--json")], 0)

    whole, broken = (arm["runs"][0] for arm in json.loads(second.stdout)["arms"])
    folders = [tmp_path / run["workdir"] for run in (whole, broken)]
    assert [[kind for kind, _ in runs.events(folder)] for folder in folders] == [
        ["start", "finish"],
        ["start", "preempt", "resume", "finish"],
    ]
    runs.assert_same_run(*folders)
    assert whole["value"] == broken["value"] == runs.rows(folders[0])[-1]["eval_loss"] < 3
    assert main(["report", *map(str, folders), f"--out={tmp_path / 'report.html'}"]) == 0
