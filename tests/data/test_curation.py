"""Each curation stage removes what it is for, and says how much."""

import json
import random

import pytest

from k3train.cli.main import main
from k3train.config.data import DataConfig
from k3train.data.formats import documents
from k3train.data.loader.corpus import Corpus
from k3train.data.prepare import curation

pytest.importorskip("datatrove")

CLASSIFIER = """
import pathlib

def score(texts):
    print("noise")
    if pathlib.Path(__file__).with_name("crash").exists():
        raise KeyboardInterrupt
    return [0.1 if "casino" in text else 0.9 for text in texts]
"""


def prose(seed):
    rng = random.Random(seed)
    return "the and " + " ".join("".join(rng.choices("abcdefghij", k=6)) for _ in range(200))


GOOD = [prose(seed) for seed in range(12)]
UNWANTED = [
    "buy now\n" * 80,
    prose(98)[:280],
    GOOD[0],
    GOOD[1],
    GOOD[2] + " extra",
    prose(99) + " casino",
]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 1)
    monkeypatch.setattr(curation, "PART_CHARACTERS", 5000)
    records = [json.dumps({"body": text}) for text in GOOD + UNWANTED]
    (tmp_path / "a.jsonl").write_text("\n".join([*records, "oops"]))
    (tmp_path / "quality.py").write_text(CLASSIFIER)
    options = ["--text-field", "body", "--skip-bad", "--json"]
    return ["prepare", str(tmp_path / "a.jsonl"), "--out", str(tmp_path / "out"), *options]


def test_every_stage_with_a_restart(command, tmp_path, capfd):
    command += ["--curate", "all", "--classifier", f"{tmp_path}/quality.py:score"]
    (tmp_path / "crash").touch()
    assert main(command) == 1
    assert len(list(tmp_path.glob("out/**/minhash/parts/*"))) > 2
    (tmp_path / "crash").unlink()
    assert main(command) == 0
    output = capfd.readouterr()
    result = json.loads(output.out)
    assert [(row["stage"], row["documents"], row["removed"]) for row in result["curation"]] == [
        ("repetition", 18, 1),
        ("prose", 17, 1),
        ("exact", 16, 2),
        ("minhash", 14, 1),
        ("classifier", 13, 1),
    ]
    assert (result["documents"], result["skipped"]) == (12, 1) and "12.5%" in output.err
    data = Corpus(DataConfig(path=str(tmp_path / "out")), 272)
    tokens, _ = data.components[0].source.read([(0, result["tokens"])])[0]
    kept = data.tokenizer.decode(tokens).replace(" extra", "").split("[EOS]")[:-1]
    assert sorted(kept) == sorted(GOOD)
    assert not list(tmp_path.glob("out/**/curation"))


@pytest.mark.long
def test_removing_everything_or_a_broken_classifier_is_an_input_error(command, tmp_path, capfd):
    assert main([*command, "--classifier", f"{tmp_path}/quality.py:missing"]) == 2
    assert "quality.py:missing failed with KeyError" in capfd.readouterr().err
    (tmp_path / "a.jsonl").write_text('{"body": "Too short."}')
    assert main([*command, "--curate", "prose,exact,minhash"]) == 2
    assert "1 removed by prose" in capfd.readouterr().err


def test_deduplication_cannot_be_split_over_machines(command, capfd):
    assert main([*command, "--curate", "exact", "--shard", "0/2"]) == 2
    assert "--shard" in capfd.readouterr().err
