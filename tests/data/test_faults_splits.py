"""Which text is trained on and which is held out, where a release once chose wrongly."""

import collections
import errno
import itertools
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from k3train.cli.main import main
from k3train.config.data import DataConfig
from k3train.data.loader.corpus import Corpus
from k3train.data.sources import store
from k3train.errors import K3Error
from k3train.tokenizers.load import load_tokenizer

BYTES = load_tokenizer("bytes")


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"text": text} for text in texts]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def sides(path, **keys):
    """The documents that an epoch trains on, and those that evaluation scores."""
    data = Corpus(DataConfig(path=str(path), **keys), 272)
    (item,) = data.components
    trained = data.stream(batch_size=1, seq_len=item.train.size, seed=0).batch(0)
    scored = [rows.batch(0) for rows in data.held_out(seq_len=2**17, batch_size=1, batches=1).values()]
    texts = (BYTES.decode(batch.inputs[batch.segment_ids > 0]) for batch in (trained, *scored))
    return [text.split("[EOS]")[:-1] for text in texts]


@pytest.fixture(params=["files", "store"])
def opened(request, tmp_path):
    def as_source(path):
        if request.param == "files":
            return path
        out = tmp_path / f"store-{len(list(tmp_path.glob('store-*')))}"
        assert main(["prepare", str(path), "--out", str(out)]) == 0
        return out

    return as_source


def test_a_downloaded_data_set_trains_on_train_and_evaluates_on_validation(tmp_path, opened):
    texts = {
        split: [f"{split} document {i}" for i in range(200)] for split in ("train", "validation", "test")
    }
    for split, own in texts.items():
        write(tmp_path / "set" / f"{split}-00000-of-00001.parquet", own)
    (tmp_path / "set" / "README.md").write_text("---\nlicense: mit\n---\n# The card\n")
    trained, scored = sides(opened(tmp_path / "set"))
    assert sorted(trained) == sorted(texts["train"]) and scored == texts["validation"]


def test_the_choice_of_files_is_stated(tmp_path, capsys):
    for split in ("train", "validation", "test"):
        write(tmp_path / "set" / f"{split}.jsonl", [f"{split} document"])
    assert main(["prepare", str(tmp_path / "set"), "--out", str(tmp_path / "store")]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "training on train.jsonl; evaluating on validation.jsonl; leaving alone test.jsonl" in said


def test_added_documents_move_none_to_the_other_side(tmp_path, opened):
    texts = [f"Document {i}." for i in range(2000)]
    trained, held = sides(opened(write(tmp_path / "a.jsonl", texts)))
    more = [f"New {i}." for i in range(10)]
    _, held_after = sides(opened(write(tmp_path / "a.jsonl", more[:5] + texts + more[5:])))
    assert not set(held_after) & set(trained) and set(held) <= set(held_after) and 10 <= len(held) <= 30


def test_duplicates_are_on_one_side(tmp_path, opened):
    trained, held = sides(opened(write(tmp_path / "a.jsonl", [f"Document {i % 997}." for i in range(2991)])))
    assert not set(held) & set(trained) and set(collections.Counter(held).values()) == {3}


def test_languages_in_rotation_are_all_held_out(tmp_path, opened):
    words = ("Hello", "Hallo", "Salut", "Hola")
    _, held = sides(opened(write(tmp_path / "a.jsonl", [f"{words[i % 4]} {i}" for i in range(2000)])))
    counts = collections.Counter(text.split()[0] for text in held)
    assert all(2 <= counts[word] <= 10 for word in words), counts


@pytest.mark.parametrize(("steps", "warned"), [(3, False), (300, True)])
def test_a_run_states_its_epochs_and_warns_above_a_few(tmp_path, capsys, monkeypatch, steps, warned):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "a.jsonl", [f"Document {i:04d}." for i in range(100)])
    keys = {"data.path": path, "data.held_out": 0, "train.batch_size": 2, "train.seq_len": 75}
    flags = [f"--config.{key}={value}" for key, value in (keys | {"train.steps": steps}).items()]
    assert main(["train", "--config=smoke", "--check", *flags]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert f"{steps / 10:.2f}" in said and ("reads a.jsonl 30.0 times" in said) == warned


@pytest.mark.parametrize(("other", "share", "code"), [("val", 0.2, 2), ("val", 0, 0), ("test", 0.2, 0)])
def test_a_held_out_share_that_no_source_uses_is_refused(tmp_path, capsys, monkeypatch, other, share, code):
    monkeypatch.chdir(tmp_path)
    for split in ("train", other):
        write(tmp_path / "set" / f"{split}.jsonl", [f"{split} {i}" for i in range(100)])
    flags = "--config.data.path=set", f"--config.data.held_out={share}"
    assert main(["train", "--config=smoke", "--check", *flags]) == code
    assert ("data.held_out: has no effect" in capsys.readouterr().err) == bool(code)


@pytest.mark.parametrize("failures", [1, 99])
def test_a_passing_fault_of_a_store_is_retried_and_then_restartable(tmp_path, monkeypatch, failures):
    out = str(tmp_path / "store")
    assert main(["prepare", write(tmp_path / "a.jsonl", ["Some text."] * 9), "--out", out]) == 0
    monkeypatch.setattr(store, "_READ_WHOLE", 0)
    stream = Corpus(DataConfig(path=out, held_out=0), 272).stream(batch_size=1, seq_len=11, seed=0)
    request, calls = store.ShardedArray._request, itertools.count()

    def failing(self, start, stop):
        if next(calls) < failures:  # As TensorStore words it.
            raise ValueError(f"UNAVAILABLE: {os.strerror(errno.ECONNRESET)} [source locations='x.cc:1']")
        return request(self, start, stop)

    monkeypatch.setattr(store.ShardedArray, "_request", failing)
    if failures == 1:
        assert BYTES.decode(stream.batch(0).inputs[0]) == "Some text.[EOS]"
        return
    with pytest.raises(K3Error) as error:
        stream.batch(0)
    assert error.value.exit_code == 75
