"""Batches, held-out rows and resuming, through the interface that the trainer uses."""

import collections
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from k3train.config.data import DataConfig, SourceConfig
from k3train.data.loader.corpus import Corpus
from k3train.data.loader.stream import EvalBatches
from k3train.data.sources.base import MemorySource
from k3train.data.sources.tokenizing import Tokenized
from k3train.errors import InputError
from k3train.tokenizers.load import load_tokenizer

BYTES = load_tokenizer("bytes")
SHAPE = {"batch_size": 4, "seq_len": 16, "seed": 0}


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def corpus(**keys):
    return Corpus(DataConfig(**keys), 272)


def same(a, b):
    return all(np.array_equal(x, y) for x, y in zip(a, b, strict=True))


@pytest.fixture
def lower(tmp_path):
    return write(tmp_path / "lower.jsonl", [chr(97 + i) * (5 + i) for i in range(26)])


@pytest.fixture
def upper(tmp_path):
    return write(tmp_path / "upper.jsonl", [chr(65 + i) * (40 - i) for i in range(26)])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 40))
def test_packing_gives_each_token_its_own_next_one(sizes, seq_len):
    # Ids count up, so a token's true target is the next id, or the separator 0 at a document's end.
    ids = np.arange(1, sum(sizes) + 1)
    tokens = np.insert(ids, np.cumsum(sizes), 0)
    source = MemorySource(Tokenized.of(tokens, 0), 0)
    rows = EvalBatches(source, source.split(0)[0], seq_len=seq_len, batch_size=3, batches=1000)
    inputs, targets, segments, weights = (
        np.concatenate(part) for part in zip(*(rows.batch(i) for i in range(len(rows))), strict=True)
    )
    real = segments > 0
    assert inputs[real].tolist() == tokens.tolist()
    assert np.array_equal(weights == 1, inputs > 0)
    assert targets[weights == 1].tolist() == tokens[1:][tokens[:-1] > 0].tolist()
    assert np.array_equal(segments[real], (1 + np.cumsum(inputs == 0, axis=1) - (inputs == 0))[real])
    assert not (real[:, 1:] & ~real[:, :-1]).any()


def test_default_data_is_mixed_and_holds_out_whole_files():
    data = corpus()
    batch = data.stream(batch_size=8, seq_len=256, seed=0).batch(0)
    assert [part.dtype for part in batch] == [np.int32, np.int32, np.int32, np.float32]
    (item,) = data.components
    assert 0.01 < item.held_out.size / item.train.size < 0.15
    assert set(item.held_out.starts) < set(item.source.edges) - set(item.train.starts)
    text = item.source.read([(0, item.source.edges[-1])])[0][0].astype(np.uint8).tobytes()
    places = [text.index(row.astype(np.uint8).tobytes()[:200]) for row in batch.inputs if row.max() < 256]
    assert len(set(np.searchsorted(item.source.edges, places))) >= 6


def test_hosts_read_parts_of_the_same_batch(lower, upper):
    data = corpus(sources=(SourceConfig(lower, 1), SourceConfig(upper, 3)))
    for rows in (data.stream(**SHAPE), *data.held_out(seq_len=4, batch_size=4, batches=2).values()):
        halves = rows.batch(0, slice(0, 2)), rows.batch(0, slice(2, 4))
        assert same(rows.batch(0), map(np.concatenate, zip(*halves, strict=True)))


def test_restoring_at_every_step_across_an_epochs_end_keeps_the_order(lower):
    stream = corpus(path=lower).stream(**SHAPE)
    for n in range(18):
        resumed = corpus(path=lower).stream(**SHAPE, resume=json.loads(json.dumps(stream.position(n))))
        batches = resumed.iterate(n)
        assert all(same(next(batches), stream.batch(n + ahead)) for ahead in range(3))
        batches.close()
        assert resumed.position(n + 3) == stream.position(n + 3)


def test_a_host_with_no_held_out_rows_still_gets_every_batch(lower):
    (rows,) = corpus(path=lower, held_out=0.1).held_out(seq_len=8, batch_size=4, batches=9).values()
    last = rows.batch(len(rows) - 1, slice(3, 4))
    assert len(rows) < 9 and last.inputs.shape == (1, 8)
    assert not last.segment_ids.any() and not last.weights.any()


@pytest.mark.parametrize("documents", [1, 3, 250])
def test_held_out_text_is_never_an_input_or_a_target(documents):
    tokens = np.insert(np.arange(1, 1501), np.arange(1, documents + 1) * 1500 // documents, 0)
    source = MemorySource(Tokenized.of(tokens, 0), 0)
    seen = []
    for blocks in source.split(0.02):
        batch = EvalBatches(source, blocks, seq_len=7, batch_size=300, batches=1).batch(0)
        seen.append({*batch.inputs.ravel(), *batch.targets[batch.weights > 0]} - {0})
    assert 20 <= len(seen[1]) <= 40 and not seen[0] & seen[1] and len(seen[0] | seen[1]) == 1500


@pytest.mark.parametrize("change", [{"batch_size": 2}, {"seq_len": 8}, {"seed": 1}])
def test_changed_settings_are_refused_by_name(lower, change):
    saved = corpus(path=lower).stream(**SHAPE).position(3)
    with pytest.raises(InputError, match=rf"(?s)train.{next(iter(change))} was.*data.allow_change"):
        corpus(path=lower).stream(**SHAPE | change, resume=saved)


def test_changed_data_is_refused_and_moved_data_is_not(lower, upper, tmp_path):
    stream = corpus(sources=(SourceConfig(lower, 0.1), SourceConfig(upper, 0.3))).stream(**SHAPE)
    saved = stream.position(3)
    moved = str(shutil.copy(lower, tmp_path / "moved.jsonl"))
    resumed = corpus(sources=(SourceConfig(upper, 3), SourceConfig(moved, 1))).stream(**SHAPE, resume=saved)
    assert same(resumed.batch(3), stream.batch(3))
    with pytest.raises(InputError, match="lower.jsonl had weight 25.0000% and now has 50"):
        corpus(sources=(SourceConfig(lower), SourceConfig(upper))).stream(**SHAPE, resume=saved)
    write(tmp_path / "lower.jsonl", ["something else entirely"])
    with pytest.raises(InputError, match="(?s)content of lower.jsonl has changed.*upper.jsonl is no longer"):
        corpus(path=lower).stream(**SHAPE, resume=saved)


@pytest.mark.parametrize("change", [{"tokenizer": "other"}, {"held_out": 0.2}, {"version": 99}])
def test_some_changes_are_never_allowed(lower, change):
    data = corpus(path=lower, allow_change=True)
    with pytest.raises(InputError, match=next(iter(change))):
        data.stream(**SHAPE, resume=data.stream(**SHAPE).position(3) | change)


def test_going_on_from_the_counts_reads_each_token_once(lower, upper):
    both = (SourceConfig(lower, 1), SourceConfig(upper, 2))
    seen, saved, n = collections.Counter(), None, 0

    def train(sources, batches, **shape):
        nonlocal saved, n
        stream = corpus(sources=sources, held_out=0, allow_change=True).stream(**shape, resume=saved)
        for _ in range(batches):
            seen.update(stream.batch(n).inputs.ravel().tolist())
            n += 1
        saved = json.loads(json.dumps(stream.position(n)))

    train(both, 3, batch_size=4, seq_len=16, seed=0)
    train(both, 2, batch_size=3, seq_len=7, seed=1)
    train(both, 2, batch_size=3, seq_len=7, seed=1)
    train(both[1:], 2, batch_size=2, seq_len=9, seed=1)
    (read,) = (source["tokens_read"] for source in saved["sources"] if source["name"] == "lower.jsonl")
    train(both[:1], 2 * (sum(range(5, 31)) + 26) - read, batch_size=1, seq_len=1, seed=2)
    assert [seen[97 + i] for i in range(26)] == [2 * (5 + i) for i in range(26)]


def test_counts_pass_two_to_the_31(lower):
    stream = corpus(path=lower).stream(**SHAPE)
    assert stream.position(2**33)["sources"][0]["tokens_read"] == 2**39
    assert stream.batch(2**33).segment_ids.all()


def test_a_corpus_shorter_than_a_row_repeats_and_a_few_bytes_are_refused(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("The quick brown fox jumps.")
    data = corpus(path=str(path))
    assert BYTES.decode(data.stream(batch_size=1, seq_len=64, seed=0).batch(0).inputs[0]).count("quick") == 3
    assert data.held_out(seq_len=64, batch_size=1, batches=1)["a.txt"].batch(0).weights.sum() == 1
    path.write_text("Hi")
    with pytest.raises(InputError, match="a.txt has only 3 tokens"):
        corpus(path=str(path))


def test_a_small_vocabulary_and_a_repeated_source_are_refused(lower):
    with pytest.raises(InputError, match="model.vocab_size is 256"):
        Corpus(DataConfig(path=lower), 256)
    with pytest.raises(InputError, match="same data"):
        corpus(sources=(SourceConfig(lower), SourceConfig(lower)))


def test_the_table_gives_epochs_per_source(lower, upper):
    data = corpus(sources=(SourceConfig(lower, 1, "[red]a"), SourceConfig(upper, 3)), held_out=0)
    console = Console(width=120, record=True)
    console.print(data.describe(data.stream(**SHAPE), 100))
    assert console.export_text().splitlines()[1].split() == [
        "[red]a",
        "26",
        "481",
        "0",
        "25.0%",
        "0.00",
        "3.33",
    ]
