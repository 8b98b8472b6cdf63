"""Which documents are held out, and named validation sets."""

import hashlib
import json
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.config.data import DataConfig, SourceConfig, ValidationConfig
from k3train.data.formats.interleaved import Interleaved
from k3train.data.images.rows import ImagePacking, ImageRows
from k3train.data.loader.corpus import Corpus
from k3train.data.loader.holdout import Holdout
from k3train.data.prepare.job import Job, prepare
from k3train.data.sources import base, hash_split, store
from k3train.data.sources.base import MemorySource
from k3train.data.sources.tokenizing import tokenize
from k3train.errors import InputError
from tests.data.test_faults_splits import BYTES, sides, write
from tests.vision.test_documents import PARTS, VISION, item

TEXTS = [f"Document {i}" + "." * (i % 7) for i in range(600)]
SHAPE = {"batch_size": 4, "seq_len": 64, "seed": 0}


def is_held(text, share):
    return int(hashlib.sha256(text.encode()).hexdigest()[:8], 16) < share * 2**32


@pytest.mark.parametrize("blocks", [1, 7, 599, 600])
@pytest.mark.parametrize("share", [0.05, 0.3])
def test_the_hash_alone_decides_however_the_text_is_kept(tmp_path, monkeypatch, blocks, share):
    monkeypatch.setattr(base, "MAX_BLOCKS", blocks)
    monkeypatch.setattr(hash_split, "_DOCUMENTS_AT_ONCE", 100)
    monkeypatch.setattr(store, "_INDEX_WHOLE", 0 if blocks < 599 else len(TEXTS))
    for i in range(2):
        write(tmp_path / "in" / f"{i}.jsonl", TEXTS[300 * i : 300 * i + 300])
    for shard in range(3):
        prepare(Job([str(tmp_path / "in")], str(tmp_path / "store"), shard=shard, shards=3))
    if share in store.USUAL_SHARES:  # They need no pass over the store's documents.
        raw = sides(tmp_path / "in", held_out=share)
        monkeypatch.delattr(hash_split, "held_tokens")
    else:
        raw = sides(tmp_path / "in", held_out=share)
    trained, held = sides(tmp_path / "store", held_out=share)
    assert [trained, held] == raw and sorted(trained + held) == sorted(TEXTS)
    assert held == [text for text in TEXTS if is_held(text, share)]


def test_too_few_documents_give_up_one_that_more_data_would_not_have_trained_on(tmp_path):
    texts, trained_before = [text for text in TEXTS if not is_held(text, 0.01)], set()
    for count in (20, 40, 80):
        trained, held = sides(write(tmp_path / "a.jsonl", texts[:count]))
        assert len(held) == 1 and not trained_before & set(held)
        trained_before |= set(trained)


def test_one_long_document_gives_up_its_end(tmp_path):
    (item,) = Corpus(DataConfig(path=write(tmp_path / "a.jsonl", ["x" * 999])), 272).components
    assert (item.train.size, item.held_out.starts.tolist()) == (990, [990])


def write_megatron(prefix, texts):
    tokens = [np.array([*text.encode(), 257], "<u2") for text in texts]
    sizes, count = np.array([len(own) for own in tokens], "<i4"), len(texts)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1)
    arrays = sizes, 2 * (np.cumsum(sizes, dtype="<i8") - sizes), np.arange(count + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    prefix.with_suffix(".bin").write_bytes(np.concatenate(tokens).tobytes())
    return prefix


@pytest.mark.parametrize(("runs", "blocks"), [(1000, 1000), (32, 11)])
def test_megatron_documents_keep_their_side_as_the_file_grows(tmp_path, monkeypatch, runs, blocks):
    monkeypatch.setattr(hash_split, "_GROUPS", runs)
    monkeypatch.setattr(base, "MAX_BLOCKS", blocks)
    trained, held = sides(write_megatron(tmp_path / "web", TEXTS[:401]), held_out=0.2)
    trained_after, held_after = sides(write_megatron(tmp_path / "web", TEXTS), held_out=0.2)
    assert sorted(trained_after + held_after) == sorted(TEXTS) and 60 < len(held_after) < 180
    assert set(trained) < set(trained_after) and set(held) < set(held_after)


def stream(path, saved=None, validation=(), **keys):
    sets = tuple(ValidationConfig(str(each)) for each in validation)
    config = DataConfig(path=str(path), validation=sets, **keys)
    return Corpus(config, 272, holdout=Holdout(config, saved)).stream(**SHAPE, resume=saved)


def assert_resumes(before, path, **keys):
    saved = json.loads(json.dumps(before.position(3)))
    after = stream(path, saved, **keys)
    np.testing.assert_equal([after.batch(n) for n in range(3, 9)], [before.batch(n) for n in range(3, 9)])
    return after


def test_a_renamed_megatron_file_resumes_with_the_split_that_it_had(tmp_path):
    before = stream(write_megatron(tmp_path / "web", TEXTS), held_out=0.2)
    assert_resumes(before, write_megatron(tmp_path / "renamed", TEXTS), held_out=0.2)
    assert sides(tmp_path / "web", held_out=0.2)[1] != sides(tmp_path / "renamed", held_out=0.2)[1]


def test_a_new_run_on_an_older_store_holds_out_by_number(tmp_path):
    manifest = prepare(Job([write(tmp_path / "a.jsonl", TEXTS)], str(out := tmp_path / "store")))
    del manifest["shard_documents"], manifest["held_shares"]
    (out / "manifest.json").write_text(json.dumps(manifest | {"version": 1}))
    shutil.rmtree(out / "shards/00000/draws")
    trained, held = sides(out, held_out=0.1)
    assert sorted(trained + held) == sorted(TEXTS) and 40 < len(held) < 80
    assert {TEXTS.index(text) % 10 for text in held} == set(range(10))
    assert_resumes(stream(out, held_out=0.1), tmp_path / "a.jsonl", held_out=0.1)
    with pytest.raises(InputError, match="prepare the store again"):
        stream(out, stream(tmp_path / "a.jsonl").position(3))


def test_a_validation_split_that_comes_or_goes_changes_no_batch(tmp_path):
    write(tmp_path / "train.jsonl", TEXTS)
    without = stream(tmp_path)
    write(tmp_path / "val.jsonl", ["Some other text."])
    assert_resumes(without, tmp_path)
    assert_resumes(stream(tmp_path), tmp_path / "train.jsonl")


@given(
    st.lists(st.lists(PARTS, min_size=1, max_size=3), min_size=1, max_size=40),
    st.sampled_from([0.01, 0.3]),
    st.sampled_from([3, 100]),
    st.integers(24, 90),
)
def test_rows_with_images_hold_each_document_whole_on_its_own_side(parts, share, blocks, seq_len):
    documents = [Interleaved((f"{i} ", *x)) for i, x in enumerate(([item(5, 5, 1)], *parts))]
    data = tokenize(documents, BYTES)

    def contents(rows, spans):
        runs = [
            rows.row(row)
            for a, b in zip(spans.starts, spans.stops, strict=True)
            for row in range(a // seq_len, b // seq_len)
        ]
        for run in runs:
            placed = [x.start + i for x in run.pictures for i in range(len(x.by_token()))]
            assert placed == np.flatnonzero(run.tokens == BYTES.specials["<|media_pad|>"]).tolist()
            assert len(run.tokens) <= seq_len
        return "".join(BYTES.decode(run.tokens) for run in runs).split("[EOS]")[:-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "MAX_BLOCKS", blocks)
        text = MemorySource(data, BYTES.eos_id)
        whole = ImageRows(text, data.media, ImagePacking(VISION, seq_len))
        rows = ImageRows(text, data.media, ImagePacking(VISION, seq_len, share).for_text(text))
        every, trained, held = contents(whole, whole.split(0)[0]), *(contents(rows, x) for x in rows.split(0))
    assert trained and sorted(trained + held) == sorted(every)
    by_hash = [text for text, value in zip(every, data.hashes, strict=True) if value < share * 2**32]
    assert held == by_hash or held == [every[data.hashes.argmin()]]


def test_a_validation_set_inside_a_training_folder_is_never_trained_on(tmp_path):
    write(tmp_path / "all/a.jsonl", TEXTS[:300])
    inside = write(tmp_path / "all/more/b.jsonl", TEXTS[300:])
    for named in (inside, tmp_path / "all/more", shutil.copy(inside, tmp_path / "copy.jsonl")):
        trained, scored = sides(tmp_path / "all", held_out=0, validation=(ValidationConfig(str(named)),))
        assert sorted(trained) == sorted(TEXTS[:300]) and scored == TEXTS[300:]
    dropped = assert_resumes(stream(tmp_path / "all", validation=[inside]), tmp_path / "all")
    assert_resumes(dropped, tmp_path / "all")
    with pytest.raises(InputError, match="data.validation now takes files"):
        stream(tmp_path / "all", stream(tmp_path / "all").position(3), [inside])


def test_validation_sets_may_change_on_resume(tmp_path):
    path, one, other = (write(tmp_path / f"{i}.jsonl", TEXTS[i::3]) for i in range(3))
    for sets in ([], [other], [one, other]):
        assert_resumes(stream(path, validation=[one]), path, validation=sets)


def test_a_validation_set_that_is_trained_on_is_refused(tmp_path):
    one, _ = (write(tmp_path / "in" / f"{i}.jsonl", TEXTS[i::2]) for i in range(2))
    prepare(Job([str(tmp_path / "in")], out := str(tmp_path / "store")))
    for path, named, message in ((one, one, "every file"), (out, one, "went into"), (out, out, "went into")):
        with pytest.raises(InputError, match=f"data.validation.*{message}"):
            stream(path, validation=[named])


def test_a_validation_set_that_is_a_token_store_is_never_trained_on(tmp_path):
    one, _ = (write(tmp_path / "in" / f"{i}.jsonl", TEXTS[i::2]) for i in range(2))
    prepare(Job([str(tmp_path / "in")], both := str(tmp_path / "both")))
    prepare(Job([one], named := str(tmp_path / "one")))
    trained, scored = sides(tmp_path / "in", held_out=0, validation=(ValidationConfig(named),))
    assert sorted(trained) == sorted(TEXTS[1::2]) and scored == TEXTS[::2]
    with pytest.raises(InputError, match="0.jsonl went into the token store"):
        stream(both, validation=[named])


def test_no_source_trains_on_the_validation_split_of_another(tmp_path):
    _, val = (write(tmp_path / "in" / f"{x}.jsonl", TEXTS[i::2]) for i, x in enumerate(("train", "val")))
    prepare(Job([files := str(tmp_path / "in")], out := str(tmp_path / "store")))
    for paths in ((files, val), (val, files), (out, val), (files, f"{out}#split=validation")):
        with pytest.raises(InputError, match="trains on .*val.jsonl, which .* evaluates"):
            Corpus(DataConfig(sources=tuple(SourceConfig(path=path) for path in paths)), 272)
