"""A run goes on from a data position of version 1 with the files, the split and the batches that it had.

`positions-1.json` holds what `record` returned under release be75f94. Never make the file again.
"""

import hashlib
import json
import pathlib
import shutil

import datasets
import pytest

import k3train
from k3train.config.files import load_config
from k3train.data.loader import Loader

HERE = pathlib.Path(__file__).parent
CASES = {
    "splits and a card": {"path": "set"},
    "one text file": {"path": "set/README.md"},
    "conversations": {"path": "chat", "format": "chat"},
    "images": {"path": "inputs/captions.jsonl"},
    "megatron": {"path": "megatron/with_eod"},
    "store": {"path": "version-1"},
    "store with images": {"path": "version-2"},
}


def write_inputs(root):
    shutil.unpack_archive(HERE / "stores.zip", root)
    shutil.copytree(HERE / "megatron", root / "megatron")
    for folder in ("set", "chat"):
        (root / folder).mkdir()
        for split in ("train", "validation", "test"):
            texts = [f"{split} {i % 17} " + "word " * (i % 5) for i in range(20)]
            turns = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": x}] for x in texts)
            records = ({"messages": x} for x in turns) if folder == "chat" else ({"text": x} for x in texts)
            (root / folder / f"{split}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    (root / "set" / "README.md").write_text("".join(f"Line {i} of a card.\n" for i in range(30)))


def config_of(case):
    config = k3train.get_config("smoke")
    config.data.update(held_out=0.2, **CASES[case])
    config.train.update(batch_size=2, seq_len=256)
    tower = {"model.vision.patch_size": "2", "model.vision.media_placeholder_token_id": "268"}
    return load_config(config, tower if "images" in case else {})


def record(data, position):
    """The position after three more batches, and hashes of those and of the held-out rows."""
    stream = data.stream(0, position)
    batches = [stream.batch(stream.next_batch + i) for i in range(3)]
    (held,) = data.corpora[0].held_out(seq_len=256, batch_size=4, batches=1).values()
    hashes = [hashlib.sha256(b"".join(x.tobytes() for x in batch[:4])) for batch in (*batches, held.batch(0))]
    return {
        "position": stream.position(stream.next_batch + 3),
        "hashes": [x.hexdigest()[:16] for x in hashes],
    }


@pytest.mark.parametrize("case", CASES)
def test_a_run_goes_on_as_it_would_have(tmp_path, monkeypatch, case):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    first, second = json.loads((HERE / "positions-1.json").read_text())[case]
    assert record(Loader(config_of(case), None, first["position"]), first["position"]) == second


@pytest.mark.parametrize("case", ["splits and a card", "conversations"])
def test_only_a_source_that_the_run_has_read_is_taken_whole(tmp_path, monkeypatch, case):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    position = json.loads((HERE / "positions-1.json").read_text())[case][0]["position"]
    old, sizes = CASES[case]["path"], {"train": 9, "validation": 3, "test": 5}
    rows = [json.loads(line) for line in (tmp_path / old / "test.jsonl").read_text().splitlines()]
    parts = {split: datasets.Dataset.from_list(rows[size : 2 * size]) for split, size in sizes.items()}
    datasets.DatasetDict(parts).save_to_disk("saved")
    for split, size in sizes.items():
        datasets.Dataset.from_list(rows[:size]).to_json(f"added/{split}.jsonl")
    keys = {"data.path": "null", "data.sources": f"[{{path: {old}}}, {{path: added}}, {{path: saved}}]"}
    for seq_len in ("256", "300"):  # The second start reads what the first wrote.
        config = load_config(config_of(case), keys | {"data.allow_change": "true", "train.seq_len": seq_len})
        data = Loader(config, None, position)
        whole, *added = data.corpora[0].components
        assert whole.source.documents >= 60
        assert [(item.source.documents, item.held_out.size) for item in added] == [(9, 0), (9, 0)]
        assert [item.source.documents for item in data.corpora[0].eval_sets[1:]] == [3, 3]
        position = (stream := data.stream(0, position)).position(stream.next_batch + 1)
