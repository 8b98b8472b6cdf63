"""`k3train eval` on a real run, over all 16 devices."""

import json
import sys

import pytest

from k3train.cli.main import main
from tests.trainer import runs
from tests.trainer.commands import assert_exit
from tests.vectors import REFERENCE

pytest_plugins = ["tests.trainer.fixtures"]


def run(*words):
    try:
        return main(["eval", *map(str, words)])
    except SystemExit as stop:
        return stop.code


def figures(capsys, *words):
    capsys.readouterr()
    assert run(*words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def letters(corpus):
    return sum(len(json.loads(line)["text"]) for line in corpus.read_text().splitlines())


def test_held_out_figures_are_those_of_training(unbroken, capsys):
    found, logged = figures(capsys, unbroken / "checkpoints" / "5", "--held-out"), runs.rows(unbroken)[4]
    assert found["loss"] == pytest.approx(logged["eval_loss"], rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(logged["eval_bits_per_byte"], rel=1e-5)


def test_held_out_text_that_has_changed_is_refused(unbroken, corpus, capsys):
    original = corpus.read_text()
    try:
        corpus.write_text(original.replace("cat", "cow"))
        assert run(unbroken, "--held-out") == 2
    finally:
        corpus.write_text(original)
    assert "is no longer the text" in capsys.readouterr().err


def test_a_token_store_is_shown_in_tables(unbroken, corpus, tmp_path, capsys):
    assert main(["prepare", str(corpus), "--out", str(tmp_path / "store")]) == 0
    assert run(unbroken, "--data", tmp_path / "store") == 0
    shown = capsys.readouterr()
    assert f" {letters(corpus):,} " in shown.out and "17 to 32" in shown.out
    assert "Batch 3/3" in shown.err


@pytest.mark.long
def test_bfloat16_is_close(unbroken, capsys):
    found = figures(capsys, unbroken, "--held-out", unbroken / "config.yaml", "--dtype=bfloat16")
    assert 0 < abs(found["loss"] - runs.rows(unbroken)[-1]["eval_loss"]) < 0.05


@pytest.mark.long
def test_two_processes_match_one(unbroken, corpus, commands, capsys):
    words = [sys.executable, "-m", "k3train", "eval", unbroken, "--data", corpus, "--json"]
    words += ["--mesh=context=2", *commands.group(2)]
    both = [commands.start(*words, f"--process-id={index}") for index in range(2)]
    assert_exit(both, 0)
    alone = figures(capsys, unbroken, "--data", corpus)
    for found in (json.loads(process.stdout) for process in both):
        assert found["tokens"] == alone["tokens"] == letters(corpus)
        for ours, theirs in zip(found["by_position"], alone["by_position"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.long
def test_processes_with_different_data_are_refused(unbroken, corpus, commands, tmp_path):
    words = [sys.executable, "-m", "k3train", "eval", unbroken, *commands.group(2)]
    paths = corpus, runs.write_corpus(tmp_path / "other.jsonl", seed=1)
    both = [commands.start(*words, "--data", path, f"--process-id={i}") for i, path in enumerate(paths)]
    assert_exit(both, 2)
    assert all("Processes 0 and 1 differ" in process.output for process in both)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{run}", "one of the arguments --data --held-out --tasks is required"),
        ("{run} --data {data} --tasks piqa", "not allowed with"),
        ("{run}/nowhere --data {data}", "no such folder"),
        ("{run} --data {data}.lost", "words.jsonl.lost"),
        ("{run} --data=", "--data: the path is empty"),
        ("{run} --data {data} --text-field body", "body"),
        ("{run} --data {data} --max-tokens 31", "--max-tokens: 31 is less than one row of 32"),
        ("{run} --data {data} --seq-len 0", "not a positive integer"),
        ("{run} --data {data} --shots 0", "--shots goes with --tasks"),
        ("{run} --tasks piqa --max-tokens 99", "--max-tokens goes with --data or --held-out"),
        ("{run} --tasks piqa,", "not a list of tasks"),
        ("{run} --data {data} --mesh tensor=2", "is not AXIS=N"),
        ("{run} --data {data} --mesh data=2,data=8", "data is given twice"),
        ("{run} --data {data} --mesh context=3", "needs a multiple of 3 devices, but there are 16"),
        ("{run} --data {data} --mesh expert=8", "mesh.expert: 8 must divide"),
        ("{run} --data {data} --process-id 0", "all of --coordinator"),
        ("{released} --data {data}", "holds no tokenizer"),
        ("{released} --data {data} --tokenizer bytes", "has 272 ids, but the model has only 208"),
    ],
)
def test_bad_input(unbroken, corpus, capsys, line, message):
    words = (word.format(run=unbroken, data=corpus, released=REFERENCE / "tiny") for word in line.split())
    assert run(*words) == 2
    shown = capsys.readouterr()
    assert message in shown.err and not shown.out


def test_the_missing_extra_is_named(unbroken, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert run(unbroken, "--tasks", "piqa") == 2
    assert "k3train[eval]" in capsys.readouterr().err
