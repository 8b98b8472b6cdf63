"""`k3train prepare`, the stores that it writes, and `k3train batch`."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from k3train import storage
from k3train.checkpoint.metadata import METADATA, Metadata
from k3train.cli.main import main
from k3train.config.data import DataConfig
from k3train.data.formats import documents
from k3train.data.loader import factory
from k3train.data.loader.corpus import Corpus
from k3train.data.prepare import curation, shard
from k3train.data.prepare.curation_plan import Curation
from k3train.data.prepare.job import Job, prepare
from k3train.data.sources import base, store
from k3train.errors import InputError
from k3train.tokenizers.base import ByteTokenizer

TEXTS = [[f"File {f}, document {d}: [EOS] " + "é" * (d * 7 % 30) for d in range(40)] for f in range(3)]
TOKENS = [token for texts in TEXTS for text in texts for token in (*text.encode(), 257)]


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 100)
    monkeypatch.setattr(shard, "COMMIT_TOKENS", 700)
    (tmp_path / "in").mkdir()
    for i, texts in enumerate(TEXTS):
        (tmp_path / "in" / f"{i}.jsonl").write_text(lines(texts))
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a store [1]"


def run(inputs, out, **options):
    return prepare(Job([str(inputs)], str(out), **options))


def corpus(path):
    return Corpus(DataConfig(path=str(path)), 272)


def tokens_of(path):
    opened = corpus(path).components[0].source
    return opened.read([(0, opened.edges[-1])])[0][0].tolist()


def assert_same_data(a, b):
    one, other = (corpus(path).stream(batch_size=4, seq_len=300, seed=0) for path in (a, b))
    assert tokens_of(a) == tokens_of(b)
    assert one.position(0)["sources"][0]["fingerprint"] == other.position(0)["sources"][0]["fingerprint"]
    np.testing.assert_equal(tuple(one.batch(3)), tuple(other.batch(3)))


def test_the_command_writes_a_store_and_prints_its_counts(inputs, out, capsys):
    assert main(["prepare", str(inputs), "--out", str(out), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["documents"], result["tokens"], result["skipped"]) == (120, len(TOKENS), 0)
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["version"], manifest["separator"]["id"], manifest["sources"]) == (3, 257, [str(inputs)])
    assert tokens_of(out) == TOKENS
    assert Corpus(DataConfig(path=str(out), tokenizer=str(out)), 272).tokenizer.identity == "bytes"


@pytest.mark.parametrize(("shards", "blocks"), [(1, 1000), (2, 7), (5, 1000)])
def test_a_store_equals_its_raw_files_however_it_was_split(inputs, out, monkeypatch, shards, blocks):
    monkeypatch.setattr(base, "MAX_BLOCKS", blocks)
    monkeypatch.setattr(store, "_READ_WHOLE", 0)
    for i in reversed(range(shards)):
        if out.exists():
            with pytest.raises(InputError, match="unfinished"):
                corpus(out)
        assert run(inputs, out, shard=i, shards=shards)["complete"] == (i == 0)
    assert_same_data(out, inputs)


@pytest.mark.parametrize("writes", [0, 1, 2, 7, 12, 17])
def test_a_restart_goes_on_from_the_last_commit(inputs, out, monkeypatch, writes):
    write_at, calls = store.write_at, []

    def stopping(array, start, values):
        write_at(array, start, values)
        calls.append(len(values) * (values.dtype == np.uint16))
        if len(calls) == writes + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(store, "write_at", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(inputs, out)
    run(inputs, out)
    assert sum(calls) < len(TOKENS) + 1000
    assert_same_data(out, inputs)


@pytest.mark.parametrize("remedy", ["correct", "skip", "edit an earlier file too"])
def test_after_a_bad_record_the_job_can_be_finished(inputs, out, remedy):
    (inputs / "2.jsonl").write_text(lines(["changed"] * 400) + "oops\n")
    with pytest.raises(InputError, match="2.jsonl, line 401"):
        run(inputs, out)
    if remedy == "skip":
        assert run(inputs, out, skip_bad=True)["skipped"] == 1
        (inputs / "2.jsonl").write_text(lines(["changed"] * 400))
    else:
        (inputs / "2.jsonl").write_text(lines(["short"]))
        if remedy != "correct":
            (inputs / "0.jsonl").write_text(lines(["also short"]))
        run(inputs, out)
    assert_same_data(out, inputs)


def test_a_wrong_field_exits_2_and_the_corrected_command_runs(inputs, out, capsys):
    command = ["prepare", str(inputs), "--out", str(out)]
    assert main([*command, "--text-field", "body"]) == 2
    assert "0.jsonl, line 1: no field 'body'; it has 'text'" in capsys.readouterr().err
    assert main(command) == 0


def test_nothing_is_overwritten(inputs, out):
    for taken in (inputs.parent, inputs / "0.jsonl"):
        with pytest.raises(InputError, match="not a token store|holds the input"):
            run(inputs, taken)
    assert run(inputs, out) == run(inputs, out)
    with pytest.raises(InputError, match="another text field"):
        run(inputs, out, text_field="body")
    with pytest.raises(InputError, match="another list of input files"):
        run(inputs / "0.jsonl", out)
    (inputs / "1.jsonl").write_text(lines(TEXTS[2]))
    os.utime(inputs / "1.jsonl", (1, 1))
    with pytest.raises(InputError, match="has been written since"):
        run(inputs, out)
    assert tokens_of(out) == TOKENS


def test_a_store_inside_its_input_folder_is_not_read_as_input(inputs):
    assert run(inputs, inputs / "store") == run(inputs, inputs / "store")


def test_a_damaged_progress_file_is_named_and_its_shard_can_be_made_again(inputs, out):
    run(inputs, out, shard=0, shards=2)
    path = out / "shards" / "00000" / "progress.json"
    path.write_text("")
    with pytest.raises(InputError, match=r"progress\.json is damaged"):
        run(inputs, out, shard=1, shards=2)
    path.unlink()
    assert run(inputs, out, shard=0, shards=2)["complete"] and tokens_of(out) == TOKENS


@pytest.mark.parametrize("change", ["none", "copy", "original"])
def test_shards_are_joined_only_if_their_inputs_agree(inputs, out, tmp_path, change):
    run(inputs, out, shard=0, shards=2)
    copy = shutil.copytree(inputs, tmp_path / "copy", copy_function=shutil.copy)
    if change == "none":
        assert run(copy, out, shard=1, shards=2)["complete"]
        return
    folder = copy if change == "copy" else inputs
    path, stat = folder / "0.jsonl", (inputs / "0.jsonl").stat()
    path.write_text(path.read_text().replace("File", "Akte"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(InputError, match="Run --shard 0/2 again"):
        run(folder, out, shard=1, shards=2)
    assert run(folder, out, shard=0, shards=2)["complete"]
    assert_same_data(out, folder)


def test_a_corrected_classifier_repeats_no_earlier_work(inputs, out, tmp_path, monkeypatch):
    pytest.importorskip("datatrove")
    monkeypatch.setattr(curation, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    (tmp_path / "q.py").write_text("def score(texts): return [1.0] * len(texts)")
    with pytest.raises(InputError, match="missing failed"):
        run(inputs, out, curation=Curation(("classifier",), f"{tmp_path}/q.py:missing"))
    monkeypatch.delattr(curation, "read_documents")
    run(inputs, out, curation=Curation(("classifier",), f"{tmp_path}/q.py:score"))
    assert tokens_of(out) == TOKENS


def test_an_impossible_out_is_named(inputs, capsys):
    for out, words in (("", "is empty"), (inputs, "holds the input"), (inputs / "0.jsonl/x", "is a file")):
        assert main(["prepare", str(inputs), "--out", str(out)]) == 2
        assert words in capsys.readouterr().err


def test_no_documents_is_an_error(tmp_path, out):
    (tmp_path / "a.jsonl").write_text(lines(["", " "]))
    with pytest.raises(InputError, match="2 empty"):
        run(tmp_path / "a.jsonl", out)


def test_another_tokenizer_or_version_is_refused(inputs, out, monkeypatch):
    run(inputs, out)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="manifest.json.*data.tokenizer"):
        patch.setattr(ByteTokenizer, "identity", "another")
        corpus(out)
    monkeypatch.setattr(store, "VERSION", 2)
    with pytest.raises(InputError, match="manifest.json has format version 3"):
        corpus(out)


@pytest.mark.parametrize("damage", ["delete", "cut", "flip", "no shard", "no manifest"])
def test_a_damaged_store_never_gives_wrong_tokens(inputs, out, damage):
    run(inputs, out)
    path = out / "shards" / "00000" / "tokens" / "c" / "0"
    data = path.read_bytes()
    {
        "delete": path.unlink,
        "cut": lambda: path.write_bytes(data[:-100]),
        "flip": lambda: path.write_bytes(data[:9000] + b"\xff" + data[9001:]),
        "no shard": lambda: shutil.rmtree(out / "shards"),
        "no manifest": (out / "manifest.json").unlink,
    }[damage]()
    with pytest.raises(InputError, match="a store .1.") as error:
        tokens_of(out)
    assert len(str(error.value)) < 600


def test_large_raw_data_is_sent_to_prepare(inputs, monkeypatch):
    monkeypatch.setattr(factory, "MAX_RAW_BYTES", 1000)
    with pytest.raises(InputError, match="k3train prepare"):
        corpus(inputs)


def test_the_batch_command_prints_a_steps_rows(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text(lines(f"\x1b[31m{i} red" for i in range(300)))
    shape = ["--config.train.batch_size=8", "--config.train.seq_len=32", "--config.train.seed=5"]
    command = ["batch", "--config", "smoke", f"--config.data.path={path}", *shape, "--step", "3"]
    assert main([*command, "--json"]) == 0
    expected = corpus(path).stream(batch_size=8, seq_len=32, seed=5).batch(2).inputs
    assert [row["ids"] for row in json.loads(capsys.readouterr().out)["rows"]] == expected.tolist()
    assert main([*command, "--rows", "1"]) == 0
    heading, text = capsys.readouterr().out.splitlines()
    assert heading == "--- step 3, row 1, from a.jsonl ---" and "red[EOS]\\x1b[31m" in text
    assert main([*command, "--rows", "8"]) == 2
    assert main([*command, "--step", str(10**12)]) == 0
    assert main([*command, "--step", str(10**30)]) == 2


def test_the_batch_command_follows_a_runs_skips_and_changes(inputs, tmp_path, capsys):
    data = Corpus(DataConfig(path=str(inputs), allow_change=True), 272)
    before = data.stream(batch_size=8, seq_len=16, seed=0)
    after = data.stream(batch_size=8, seq_len=32, seed=0, resume=before.position(4))
    progress = {"step": 8, "data": after.position(10), "detours": {"skipped_batches": [5, 6]}}
    record = storage.as_path(tmp_path) / "run" / "checkpoints" / "8" / METADATA
    storage.write_atomically(record, json.dumps(Metadata({}, progress, {}, "").to_json()))
    keys = {"data.path": inputs, "train.batch_size": 8, "train.seq_len": 32, "train.seed": 0}
    command = ["batch", "--config=smoke", *(f"--config.{key}={value}" for key, value in keys.items())]
    command += ["--json", f"--workdir={tmp_path}/run"]
    for step, n in ((5, 4), (6, 7), (12, 13)):
        assert main([*command, f"--step={step}"]) == 0
        rows = json.loads(capsys.readouterr().out)["rows"]
        assert [row["ids"] for row in rows] == after.batch(n).inputs.tolist()
    assert main([*command, "--batch=5"]) == 0
    assert [row["ids"] for row in json.loads(capsys.readouterr().out)["rows"]] == after.batch(
        5
    ).inputs.tolist()
    assert main([*command, "--step=4"]) == main([*command, "--batch=3"]) == 2
    assert main([*command, "--step=6", "--config.train.seed=1", "--config.data.allow_change=true"]) == 2
    (tmp_path / "run" / "recovery.json").write_text("{")
    assert main([*command, "--step=6"]) == 2 and "recovery.json is damaged" in capsys.readouterr().err


@pytest.mark.long
def test_killing_the_process_loses_and_repeats_nothing(tmp_path, out):
    path = tmp_path / "a.jsonl"
    path.write_text(lines(f"{i} " + "word " * 100 for i in range(150_000)))
    command = [sys.executable, "-m", "k3train", "prepare", str(path), "--out", str(out)]
    progress, kills = out / "shards" / "00000" / "progress.json", 0
    for delay in np.random.default_rng(0).uniform(0, 0.05, 20):
        before = progress.exists() and progress.read_text()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and (progress.exists() and progress.read_text()) == before:
                time.sleep(0.002)
            time.sleep(delay)
            process.kill()
        if process.returncode == 0:
            break
        kills += 1
    assert kills >= 3 and run(path, out)["documents"] == 150_000
    stored, raw = (corpus(at).components[0].source for at in (out, path))
    assert stored.fingerprint == raw.fingerprint and np.array_equal(stored.edges, raw.edges)
    assert np.array_equal(*(opened.read([(0, raw.edges[-1])])[0][0] for opened in (stored, raw)))
