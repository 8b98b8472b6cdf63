"""Files written by megatron-core's builder; see make_megatron_fixture.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from k3train.config.data import DataConfig
from k3train.data.loader.corpus import Corpus
from k3train.data.sources import base, megatron
from k3train.errors import InputError

FOLDER = Path(__file__).parent / "megatron"
TEXTS = [record["text"] for record in json.loads((FOLDER / "texts.json").read_text())]


def corpus(path, **keys):
    return Corpus(DataConfig(path=str(path), **keys), 272)


@pytest.fixture
def copy(tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(FOLDER / f"with_eod{suffix}", tmp_path / f"copy{suffix}")
    return tmp_path / "copy"


@pytest.mark.parametrize("name", ["with_eod", "with_eod.bin", "with_eod.idx"])
def test_batches_equal_those_of_the_same_text(name):
    both = (corpus(FOLDER / n, held_out=0) for n in (name, "texts.json"))
    streams = [data.stream(batch_size=4, seq_len=50, seed=0) for data in both]
    for n in range(12):
        np.testing.assert_equal(*(tuple(stream.batch(n)) for stream in streams))


@pytest.mark.parametrize("blocks", [1, 5, 1000])
def test_without_a_separator_the_index_says_where_documents_end(monkeypatch, blocks):
    monkeypatch.setattr(base, "MAX_BLOCKS", blocks)
    opened = corpus(FOLDER / "sentences").components[0].source
    data = np.frombuffer("".join(TEXTS).encode(), np.uint8)
    ends = np.isin(np.arange(1, len(data) + 1), np.cumsum([len(text.encode()) for text in TEXTS]))
    ranges = [(start, min(start + size, len(data))) for start in range(len(data)) for size in (1, 90)]
    for (start, stop), (tokens, last) in zip(ranges, opened.read(ranges), strict=True):
        assert tokens.tolist() == data[start:stop].tolist() and last.tolist() == ends[start:stop].tolist()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("large_ids", r"large_ids.bin: token \d+ has id 70000.*data.tokenizer"),
        ("other_eod", "other_eod.bin: documents end with id 90.*data.tokenizer"),
        ("multimodal", "multimodal.idx is a multimodal index"),
    ],
)
def test_data_that_does_not_belong_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        corpus(FOLDER / name)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("keep", [None, 0, 20, -2])
def test_a_missing_or_cut_file_is_named(copy, suffix, keep):
    path = copy.with_suffix(suffix)
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"copy{suffix}"):
        corpus(copy)


def test_the_fingerprint_follows_the_content(copy):
    def fingerprint(path):
        return corpus(path).components[0].source.fingerprint

    assert fingerprint(copy) == fingerprint(FOLDER / "with_eod")
    np.memmap(copy.with_suffix(".bin"), np.uint16)[500] += 1
    assert fingerprint(copy) != fingerprint(FOLDER / "with_eod")


def test_a_bad_id_that_opening_missed_stops_the_batch(copy, monkeypatch):
    monkeypatch.setattr(megatron, "_SAMPLES", 2)
    monkeypatch.setattr(megatron, "_SAMPLE_TOKENS", 8)
    np.memmap(copy.with_suffix(".bin"), np.uint16)[500] = 999
    stream = corpus(copy).stream(batch_size=4, seq_len=512, seed=0)
    batches = stream.iterate(0)
    with pytest.raises(InputError, match="copy.bin: token 500 has id 999"):
        next(batches)
    batches.close()
