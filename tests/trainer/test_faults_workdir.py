"""No command loses work, or runs something other than what it was asked for."""

import errno
import os
import shutil

import pytest
import yaml

from k3train.cli.main import main
from k3train.trainer import journal
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def train(corpus, tmp_path, monkeypatch, capsys):
    """The command on one device, with the toy config unless `config` is None. Gives code and output."""
    whole = runs.run.run_request
    monkeypatch.setattr(
        runs.run, "run_request", lambda *x, **y: whole(*x, **y, devices=runs.jax.devices()[:1])
    )
    toy = runs.toy_file(tmp_path / "toy.yaml", corpus)

    def run(*words, config=toy, workdir=tmp_path / "run", **keys):
        flags = [f"--config.{name.replace('__', '.')}={value}" for name, value in keys.items()]
        flags += ["--config", config] if config else []
        capsys.readouterr()
        return main(["train", "--workdir", str(workdir), *map(str, words), *flags]), capsys.readouterr().err

    return run


def config_of(workdir):
    return yaml.safe_load((workdir / "config.yaml").read_text())


@pytest.mark.parametrize("check", [(), ("--check",)])
@pytest.mark.parametrize(
    "names",
    [
        ("config.yaml", "metrics.jsonl", "events.jsonl", "checkpoints/notes.txt"),
        ("checkpoints/500/model.pt",),
        ("checkpoints/500.deleted/model.pt",),
        ("workdir.json",),
    ],
)
def test_a_folder_of_the_users_is_left_alone(train, tmp_path, names, check):
    for path in (tmp_path / "run" / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"step": 99, "event": "start"}\n')
    before = runs.contents(tmp_path / "run")
    code, said = train(*check)
    assert code == 2 and "not the workdir of a run" in said
    assert runs.contents(tmp_path / "run") == before


def test_a_folder_with_nothing_in_the_way_is_taken(train, tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/slurm-7.out").write_text("mine")
    assert train(train__stop_step=1)[0] == 0
    assert (tmp_path / "run/slurm-7.out").read_text() == "mine"


@pytest.mark.parametrize(("number", "code"), [(errno.EACCES, 2), (errno.ESTALE, 75), (errno.ENOSPC, 1)])
def test_a_failed_write_exits_by_its_cause(train, monkeypatch, number, code):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(journal, "append", fail)
    found, said = train()
    assert found == code and os.strerror(number) in said


def test_milestones_outlast_the_flag_that_made_them(train, tmp_path):
    keep = {"checkpoint__keep": 1, "checkpoint__every": 1}
    assert train(checkpoint__milestone_every=2, train__stop_step=5, **keep)[0] == 0
    assert train(train__stop_step=7, **keep)[0] == 0
    assert runs.saved(tmp_path / "run") == [2, 4, 7]


def test_a_step_that_a_later_command_calls_a_milestone_stays_one(train, tmp_path):
    keep = {"checkpoint__keep": 1, "checkpoint__every": 1}
    for stop, flags in ((3, {}), (4, {"checkpoint__milestone_every": 3}), (5, {})):
        assert train(train__stop_step=stop, **keep, **flags)[0] == 0
    assert runs.saved(tmp_path / "run") == [3, 5]


def test_a_forgotten_keep_deletes_nothing(train, tmp_path):
    assert train(checkpoint__keep=9, checkpoint__every=1, train__stop_step=6)[0] == 0
    code, said = train()
    assert code == 2 and "checkpoint.keep: 9 -> 3" in said
    assert runs.saved(tmp_path / "run") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.peak_lr", 0.001),
        ("train.steps", 40),
        ("optimizer.weight_decay", 0.5),
        ("qat.start_step", 9),
    ],
)
def test_a_forgotten_flag_stops_a_resume_and_a_branch(train, tmp_path, key, value):
    sizes = ["--config.model.routed_expert_hidden_size=32", "--config.model.moe_intermediate_size=32"]
    sizes *= key == "qat.start_step"
    assert train(*sizes, f"--config.{key}={value}", train__stop_step=2)[0] == 0
    before = runs.contents(tmp_path / "run")
    code, said = train(*sizes)
    assert code == 2 and f"{key}: {value} -> " in said
    code, said = train(
        *sizes, "--branch-from", tmp_path / "run", workdir=tmp_path / "cool", cooldown__steps=2
    )
    assert code == 2 and f"{key}: {value} -> " in said
    assert runs.contents(tmp_path / "run") == before and not (tmp_path / "cool").exists()


def test_a_change_that_is_asked_for_is_made_and_recorded(train, tmp_path, corpus):
    run, usual = tmp_path / "run", runs.toy(corpus).optimizer.peak_lr
    assert train(optimizer__peak_lr=0.001, train__stop_step=2)[0] == 0
    assert train(optimizer__peak_lr=0.002, train__stop_step=3)[0] == 0
    assert train(train__allow_change=True, train__stop_step=4)[0] == 0
    recorded = [row for row in runs.rows(run, "events.jsonl") if row["event"] == "resume"]
    assert [(row["step"], row["changes"]["optimizer.peak_lr"]) for row in recorded] == [
        (2, [0.001, 0.002]),
        (3, [0.002, usual]),
    ]
    assert yaml.safe_load((run / "config.1.yaml").read_text())["optimizer"]["peak_lr"] == 0.001
    # The leave was for one command.
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("steps: 12", "steps: 13"))
    assert train(config=None)[0] == 2


def test_a_workdir_alone_resumes_as_saved_from_any_directory(train, tmp_path, corpus, monkeypatch):
    shutil.copy(corpus, tmp_path / "words.jsonl")
    monkeypatch.chdir(tmp_path)
    flags = {"optimizer__peak_lr": 0.001, "data__path": "words.jsonl"}
    assert train(**flags, workdir=tmp_path / "unbroken")[0] == 0
    assert train(**flags, train__stop_step=5)[0] == 0
    monkeypatch.chdir(tmp_path / "run")
    assert train(config=None, train__stop_step=None)[0] == 0
    runs.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_the_leave_to_change_data_is_for_one_command(train, tmp_path):
    words = runs.write_corpus(tmp_path / "words.jsonl")
    assert train(data__path=words, data__allow_change=True, train__stop_step=1)[0] == 0
    runs.write_corpus(words, documents=12)
    code, said = train(config=None, train__stop_step=2)
    assert code == 2 and "data.allow_change" in said


def test_a_branch_needs_no_config(train, tmp_path):
    assert train(optimizer__peak_lr=0.001, train__stop_step=4)[0] == 0
    cool = tmp_path / "cool"
    assert train("--branch-from", tmp_path / "run", config=None, workdir=cool, cooldown__steps=2)[0] == 0
    assert (
        runs.column(cool, "step") == [1, 2, 3, 4, 5, 6] and config_of(cool)["optimizer"]["peak_lr"] == 0.001
    )


def test_a_workdir_with_no_run_needs_a_config(train, tmp_path):
    code, said = train(config=None)
    assert code == 2 and "holds no run" in said and not (tmp_path / "run").exists()


def test_metrics_are_kept_when_the_checkpoints_have_been_moved_away(train, tmp_path):
    run = tmp_path / "run"
    assert train(train__steps=3)[0] == 0
    rows = (run / "metrics.jsonl").read_bytes()
    shutil.move(run / "checkpoints", tmp_path / "elsewhere")
    assert train(train__steps=3)[0] == 0
    assert [path.read_bytes() for path in run.glob("metrics.*.jsonl")] == [rows]


def test_rows_that_are_taken_again_are_kept(train, tmp_path):
    run = tmp_path / "run"
    assert train(train__stop_step=6)[0] == 0
    rows = runs.rows(run)
    shutil.rmtree(run / "checkpoints/6")
    assert train(train__stop_step=5)[0] == 0
    assert runs.rows(run, "metrics.undone.jsonl") == rows[4:]


@pytest.mark.parametrize("resuming", [False, True])
def test_a_flag_for_the_model_is_not_ignored_with_init_from(train, unbroken, resuming):
    if resuming:
        assert train("--init-from", unbroken, model__hidden_size=16, train__stop_step=1)[0] == 0
    code, said = train("--init-from", unbroken, model__hidden_size=32)
    assert code == 2 and "model.hidden_size: 16 -> 32" in said


@pytest.mark.parametrize("flag", ["rl.group_size=2", "qat.weight_rule=even", "train.mtp_weight=0.1"])
def test_a_flag_that_nothing_would_read_is_refused(train, flag):
    code, said = train("--check", f"--config.{flag}")
    assert code == 2 and f"{flag.partition('=')[0]}: has no effect" in said


@pytest.mark.parametrize("preset", ["one_gpu", "one_node", "pod", "k3", "k3_full"])
def test_a_preset_for_accelerators_needs_data(train, preset):
    code, said = train("--check", config=preset)
    assert code == 2 and "names no data" in said


def test_a_preset_for_accelerators_takes_the_users_data(train, corpus):
    assert train("--check", config="one_gpu", data__path=corpus, data__held_out=0)[0] == 0
