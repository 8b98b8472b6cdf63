"""The whole command, with a stand-in for the trainer and for Slurm."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from k3train.cli.main import main, split_overrides
from k3train.config.files import load_config
from k3train.sweep import command, local, slurm
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]

ARMS = ["--arm=muon", "--arm=adamw:optimizer.name=adamw"]
RATES = "--tune=optimizer.peak_lr=1e-3,1e-2,1e-1"
CLIENTS = {
    "sbatch": 'cat >script.sh; echo "7;cluster"',
    "squeue": "cat queue 2>/dev/null || { echo 'slurm_load_jobs error: Invalid job id' >&2; exit 1; }",
    "srun": 'while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"',
    "scontrol": "",
}


class Sweeper:
    def __init__(self, folder, corpus, capsys):
        self.folder, self.workdir, self.capsys = folder, folder / "it's a $weep", capsys
        self.words = ["sweep", "--config=smoke", f"--config.data.path={corpus}", f"--workdir={self.workdir}"]

    def printed(self, *words, code=0):
        (self.folder / "calls").write_text("")
        found = main([*self.words, *words])
        self.out, self.err = self.capsys.readouterr()
        assert found == code, self.err
        return self.out

    def __call__(self, *words, code=0):
        return json.loads(self.printed(*words, "--json", code=code) or "null")

    @property
    def calls(self):
        return runs.rows(self.folder, "calls")


@pytest.fixture
def drawing_sweep(tmp_path, corpus, capsys, monkeypatch):
    stand_in = (sys.executable, "-S", str(pathlib.Path(__file__).with_name("stand_in.py")))
    for module in (local, slurm):
        monkeypatch.setattr(module, "TRAIN", stand_in)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    return Sweeper(tmp_path, corpus, capsys)


@pytest.fixture
def sweep(drawing_sweep, monkeypatch):
    monkeypatch.setattr(command, "draw_plots", lambda *_: {})
    return drawing_sweep


def test_arms_are_tuned_apart_and_then_compared(drawing_sweep):
    sweep = drawing_sweep
    text = sweep.printed(*ARMS, RATES, "--seeds=0,1,2", "--repeat=best")
    muon, adamw = json.loads((sweep.workdir / "results.json").read_text())["arms"]
    assert (muon["best"], adamw["best"]) == ({"optimizer.peak_lr": 0.01}, {"optimizer.peak_lr": 0.001})
    assert len(sweep.calls) == 10
    assert {(call["adamw"], call["rate"]) for call in sweep.calls if call["seed"]} == {
        (False, 0.01),
        (True, 0.001),
    }
    assert muon["values"] == pytest.approx([3, 3.01, 3.02]) and muon["deviation"] == pytest.approx(0.01)
    assert adamw["difference"]["value"] == pytest.approx(0.1) and "worse" in text
    assert "adamw: the best optimizer.peak_lr, 0.001, is on the edge" in sweep.err
    assert "muon: the best" not in sweep.err
    plots = {path.name: path.read_bytes()[:4] for path in (sweep.workdir / "plots").iterdir()}
    assert plots == dict.fromkeys(["arms.png", "curves.png", "tuning-optimizer.peak_lr.png"], b"\x89PNG")


def test_a_difference_smaller_than_the_seeds_spread_is_called_noise(sweep):
    arms = sweep("--grid=optimizer.peak_lr=0.01,0.014", "--seeds=0,1")["arms"]
    assert arms[1]["difference"]["value"] > 0 and arms[1]["difference"]["verdict"] == "within the noise"
    assert sweep("--seeds=0")["arms"][1]["difference"]["verdict"] == "needs more seeds"


def test_an_arm_that_diverges_on_some_seed_gets_no_verdict(sweep, monkeypatch):
    rollback = "append(folder / 'events.jsonl', step=1, event='rollback')"
    monkeypatch.setenv("BEFORE", f"rate += adamw and seed == 2; adamw or seed or {rollback}")
    arms = sweep(*ARMS, "--tune=optimizer.peak_lr=1e-3,1e-4", "--seeds=0,1,2", "--repeat=best")["arms"]
    assert arms[1]["difference"]["value"] < 0 and arms[1]["difference"]["verdict"] == "unstable"
    assert "muon: at the best point, seed 0 rolled back 1 time" in sweep.err


def test_every_batch_size_is_scored_on_the_same_rows(sweep):
    sweep.words += ["--config.train.batch_size=8", "--config.eval.batches=2"]
    sweep("--grid=train.batch_size=4,8,16")
    configs = [load_config(str(path)) for path in sweep.workdir.glob("runs/*/point.yaml")]
    assert {(x.train.batch_size, x.eval.batches) for x in configs} == {(4, 4), (8, 2), (16, 1)}
    sweep("--grid=train.batch_size=12", code=2)
    assert "a multiple of 3" in sweep.err
    sweep("--grid=train.batch_size=8", "--tune=train.seq_len=32,64", "--no-run")
    assert "rows of 32 and 64 tokens" in sweep.err and "differ in their data" not in sweep.err


def test_runs_that_are_scored_on_different_data_get_a_warning(sweep):
    sweep("--grid=data.held_out=0.1,0.2", "--no-run")
    assert "differ in their data" in sweep.err
    sweep("--metric=mfu", "--no-run")
    assert "differ in their data" not in sweep.err


def test_a_validation_split_or_set_takes_the_place_of_held_out_text(sweep):
    (folder := sweep.folder / "set").mkdir()
    for seed, name in enumerate(["train", "validation"]):
        runs.write_corpus(folder / f"{name}.jsonl", seed + 1)
    for data in (f"path={folder}", f"validation=[{{path: {folder}}}]"):
        assert sweep("--config.data.held_out=0", f"--config.data.{data}", "--no-run")["waiting"] == 3


def test_a_key_that_every_stage_replaces_is_refused(sweep):
    sweep("--config.stages=[{batch_size: 4}]", "--grid=train.batch_size=4,8", code=2)
    assert "has no effect" in sweep.err


def test_a_wider_grid_reuses_finished_runs(sweep):
    sweep()
    assert "No key is varied" in sweep.err and [call["rate"] for call in sweep.calls] == [0.001, 0.003, 0.009]
    sweep()
    assert "Using the grid in" in sweep.err and not sweep.calls
    (arm,) = sweep("--widen=3")["arms"]
    assert [call["rate"] for call in sweep.calls] == [0.027] and arm["on_edge"] == []
    # The base config's own decay, under another name and in another spelling.
    sweep("--arm=renamed", "--tune=optimizer.weight_decay=1e-1,0", "--widen=0", "--config.checkpoint.keep=1")
    assert len(sweep.calls) == 3 and len(list((sweep.workdir / "runs").iterdir())) == 7


def test_runs_from_other_weights_are_not_reused(sweep, monkeypatch):
    monkeypatch.setattr(command, "check_data", lambda _: None)
    sweep("--tune=optimizer.peak_lr=0.01")
    sweep("--init-from=runs/base")
    assert [call["words"][-1] for call in sweep.calls] == ["--init-from=runs/base"]
    sweep()
    assert not sweep.calls


def test_another_base_config_is_refused(sweep):
    sweep("--tune=optimizer.peak_lr=0.01")
    before = runs.contents(sweep.workdir)
    sweep("--config.train.seq_len=32", code=2)
    assert "train.seq_len: 64 -> 32" in sweep.err and runs.contents(sweep.workdir) == before


def test_a_diverged_run_is_a_result(sweep):
    fine, lost = sweep("--arm=fine", "--arm=lost:optimizer.peak_lr=2", "--tune=optimizer.peak_lr=0.01,1")[
        "arms"
    ]
    assert [run["state"] for run in fine["runs"]] == ["finished", "diverged"]
    assert lost["best"] is None and "lost: every point diverged" in sweep.err
    assert sweep()["waiting"] == 0 and not sweep.calls


def test_a_failed_run_lets_the_others_finish_and_is_retried(sweep, monkeypatch):
    monkeypatch.setenv("BEFORE", "if rate == 0.01: sys.exit('out of memory')")
    results = sweep(RATES, code=1)
    assert "out of memory" in sweep.err and results["waiting"] == 1 and results["arms"][0]["best"] is None
    assert [call["rate"] for call in sweep.calls] == [0.001, *[0.01] * 6, 0.1]
    monkeypatch.delenv("BEFORE")
    assert sweep()["waiting"] == 0 and [call["rate"] for call in sweep.calls] == [0.01]


def test_a_run_that_saves_between_crashes_is_always_restarted(sweep, monkeypatch):
    crash = "(folder / 'checkpoints' / str(n)).mkdir(parents=True); os.kill(os.getpid(), 9)"
    monkeypatch.setenv("BEFORE", f"n = len(open(os.environ['CALLS']).readlines())\nif n < 9: {crash}")
    assert sweep("--tune=optimizer.peak_lr=0.01")["waiting"] == 0 and len(sweep.calls) == 9


def test_a_run_is_told_the_keys_that_the_command_sets_for_it(sweep):
    sweep.words += ["--config.train.steps=20", "--config.checkpoint.keep=1", "--config.train.mtp_weight=0.1"]
    sweep(
        "--arm=a:model.mtp_layers=1",
        "--arm=b:model.mtp_layers=0,train.tokens=5120",
        "--tune=optimizer.peak_lr=0.01",
    )
    for call, own in zip(sweep.calls, ({"train.steps", "train.mtp_weight"}, {"train.tokens"}), strict=True):
        words, named = split_overrides(call["words"])
        common = {"data.path", "checkpoint.keep", "model.mtp_layers", "optimizer.peak_lr", "train.seed"}
        assert set(named) == common | own
        assert load_config(words[1], named) == load_config(words[1])


def test_a_signal_reaches_the_run_and_starts_no_other(sweep, monkeypatch):
    stop = (
        "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [15]); os.kill(os.getppid(), 15); s.sigwait([15])"
    )
    monkeypatch.setenv("BEFORE", f"if rate == 0.01: {stop}; sys.exit(75)")
    assert sweep(RATES, code=75)["waiting"] == 2 and len(sweep.calls) == 2
    monkeypatch.delenv("BEFORE")
    sweep()
    assert [call["rate"] for call in sweep.calls] == [0.01, 0.1]


def test_a_run_killed_before_it_notes_its_finish_counts(sweep):
    (arm,) = sweep("--tune=optimizer.peak_lr=0.01")["arms"]
    pathlib.Path(arm["runs"][0]["workdir"], "events.jsonl").write_text('{"step": 0, "event": "start"}\n')
    assert sweep()["arms"] == [arm] and not sweep.calls


@pytest.mark.parametrize("metric", ["eval_accuracy", "eval_reward"])
def test_higher_scores_are_better(sweep, metric):
    assert sweep(RATES, f"--metric={metric}")["arms"][0]["best"] == {"optimizer.peak_lr": 0.01}
    sweep("--metric=eval_los", code=2)
    assert "Choose one of: tokens, eval_loss" in sweep.err


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores")
def test_jobs_have_their_own_cores_and_gpus_and_start_on_different_arms(sweep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    cores = os.sched_getaffinity(0)
    sweep(*ARMS, "--tune=optimizer.peak_lr=0.01,0.1", "--jobs=2", "--cpu-devices=2")
    started = [line for line in sweep.err.splitlines() if line.startswith("Started")]
    assert "muon" in started[0] and "adamw" in started[1]
    shares = {call["gpus"]: set(call["cores"]) for call in sweep.calls}
    assert not shares["4,5"] & shares["6,7"] and shares["4,5"] | shares[
        "6,7"
    ] == cores == os.sched_getaffinity(0)
    assert all(call["words"][-1] == "--cpu-devices=2" for call in sweep.calls)


def test_a_file_gives_arms_their_own_grids_and_a_law_is_fitted(drawing_sweep):
    sweep = drawing_sweep
    (sweep.folder / "my.yaml").write_text(
        "grid: {train.steps: [20, 80, 320]}\n"
        "arms:\n"
        "  small: {model: {hidden_size: 16}}\n"
        "  middle:\n"
        "  large: {model.hidden_size: 64}\n"
        "  huge: {model.hidden_size: 96, grid: {train.steps: [320]}}\n"
        "hold_out: [huge]\n"
        "budgets: [1e11]\n"
    )
    text = sweep.printed("--file=my.yaml")
    fit = json.loads((sweep.workdir / "results.json").read_text())["fit"]
    *fitted, huge = fit["points"]
    assert len(fitted) == 9 and huge["held_out"] and huge["tokens"] == 320 * 512
    assert fit["law"] == "L = E + A/N^a + B/D^b" and fit["law"] in text
    assert fit["parameters"]["b"]["value"] == pytest.approx(0.5, rel=0.02)
    assert huge["predicted"]["value"] == pytest.approx(huge["loss"], rel=0.02)
    assert [best["flops"] for best in fit["optima"]] == [1e11]
    assert (sweep.workdir / "plots" / "scaling.png").exists()

    assert sweep("--hold-out=huge,large", "--no-run")["fit"] is None
    assert "No scaling law is fitted: there are 6 arms, of 2 sizes and 3 lengths" in sweep.err
    assert not (sweep.workdir / "plots" / "scaling.png").exists()


@pytest.mark.parametrize(
    "words, message",
    [
        (["--tune=optimizer.peak_rl=1,2"], "did you mean optimizer.peak_lr"),
        (["--tune=optimizer.peak_lr=0.1,-1"], "peak_lr=-1 seed=0: bad config"),
        (["--tune=optimizer.peak_lr=0.1,1e-1"], "distinct"),
        (["--tune=optimizer.peak_lr"], "is not KEY=VALUE"),
        ([RATES, "--grid=optimizer.peak_lr=1,2"], "only one"),
        (["--grid=train.seed=1,2"], "--seeds"),
        (["--seeds=0,-1", "--repeat=best"], "train.seed: must be at least 0"),
        (["--seeds=0,x"], "--seeds: must be a list of distinct integers"),
        (["--arm=a", "--arm=b:data.path=missing.txt"], "missing.txt"),
        (["--arm=a/b"], "is no name"),
        (["--arm=a", "--arm=a"], "twice"),
        (["--hold-out=big"], "no arm is called 'big'"),
        (["--init-from=missing"], "missing"),
        (["--init-from=missing", "--grid=model.hidden_size=16,32"], "fixes the model section"),
        (["--budgets=0"], "above 0"),
        (["--config.eval.every=0"], "--metric loss"),
        (["--config.data.held_out=0"], "data.validation"),
        (["--config.rl.group_size=2"], "has no effect"),
        (["--fit", "--metric=eval_accuracy"], "is for a loss"),
        (["--file=missing.yaml"], "missing.yaml: cannot read"),
        (["--file=typo.yaml"], "typo.yaml: seed: no such field; did you mean seeds?"),
        (["--file=newer.yaml"], "format_version"),
        (["--workdir=typo.yaml"], "is a file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(sweep, words, message):
    (sweep.folder / "typo.yaml").write_text("seed: [1]")
    (sweep.folder / "newer.yaml").write_text("format_version: 2")
    sweep(*words, code=2)
    assert message in sweep.err and not sweep.workdir.exists() and not sweep.calls


def test_lists_and_none_are_values(sweep):
    arms = sweep("--grid=model.full_attn_layers=[2,4],None", "--no-run")["arms"]
    assert [arm["name"] for arm in arms] == ["full_attn_layers=[2, 4]", "full_attn_layers=null"]
    assert not sweep.workdir.exists()


def test_a_slurm_array_tunes_and_then_repeats(sweep, monkeypatch):
    for name, body in CLIENTS.items():
        (sweep.folder / name).write_text(f'#!/bin/sh\necho "$@" >{name}.args\n{body}\n')
        (sweep.folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{sweep.folder}{os.pathsep}{os.environ['PATH']}")

    def task(index, **env):
        env |= {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(index)}
        return subprocess.run(["sh", "script.sh"], env=os.environ | env).returncode

    words = [
        "--tune=optimizer.peak_lr=0.01,0.1,1",
        "--seeds=0,1",
        "--repeat=best",
        "--slurm=-p gpu",
        "--jobs=2",
    ]
    assert sweep(*words)["waiting"] == 3 and not sweep.calls
    given = sweep.folder / "sbatch.args"
    assert given.read_text().endswith("--gpus-per-node=1 --cpus-per-task=8 -p gpu --parsable --array=0-2%2\n")
    requeued = sweep.folder / "scontrol.args"
    assert task(1, BEFORE="sys.exit(2)") == 2 and not requeued.exists()
    for code in (1, 75):
        assert task(1, BEFORE=f"sys.exit({code})") == code and requeued.read_text() == "requeue 7_1\n"
        requeued.unlink()
    assert [task(0), task(1), task(2)] == [0, 0, 0] and not requeued.exists()
    assert not any("--distributed" in call["words"] for call in sweep.calls)

    given.unlink()
    (sweep.folder / "queue").write_text("7_2 COMPLETING")
    sweep("--slurm")
    assert "Job 7 has not ended" in sweep.err and not given.exists()
    (sweep.folder / "queue").unlink()
    sweep("--slurm=--nodes=2")
    assert given.read_text().endswith("--array=0-0\n") and task(0) == 0
    assert "--distributed" in sweep.calls[-1]["words"]
    assert sweep("--slurm")["arms"][0]["values"] == pytest.approx([3, 3.01])
