"""Text through the commands, with tokenizers that are not byte-level or that lack some bytes."""

import json
import random
import subprocess
import sys

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from k3train.cli.main import main
from k3train.data.loader.factory import SourceFactory
from k3train.errors import InputError
from k3train.tokenizers.load import load_tokenizer, tokenizer_from_json
from tests.small_tokenizers import KINDS, WORDS, library, ours, saved

LOSSY = "The café 東京 opens at 9."


def lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def prepare(source, tokenizer, *flags):
    return main(
        ["prepare", str(source), f"--out={source.parent / 'store'}", f"--tokenizer={tokenizer}", *flags]
    )


def like_xlm_roberta():
    """Its special tokens are also pieces of its model, with the best score."""
    pieces = [("<s>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -5.0) for piece in "▁<>/sunk12")]
    made = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=2))
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.add_special_tokens(["<s>", "</s>", "<unk>"])
    return made


def test_a_special_tokens_spelling_is_kept():
    theirs = like_xlm_roberta()
    ids = tokenizer_from_json({"kind": "hf", "definition": theirs.to_str()}).encode("<s>12</s> <unk>")
    assert theirs.decode(ids.tolist(), skip_special_tokens=True) == "<s>12</s> <unk>"


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_text_that_would_be_dropped_is_refused(tmp_path, capsys, name):
    place = "line 2, character 8"
    source, tokenizer = lines(tmp_path / name, ["the old mill", LOSSY]), saved("lacking", tmp_path)
    if name == "a.txt":
        source.write_text(f"the old mill\n{LOSSY}\n")
    assert prepare(source, tokenizer) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert f"{name}, {place}" in said and "'é' (U+00E9)" in said
    with pytest.raises(InputError, match=place):  # As `train` and `eval` read it.
        SourceFactory(load_tokenizer(tokenizer), "text").for_eval(str(source))


def test_skip_bad_leaves_it_out_and_counts_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("k3train.data.formats.documents.BATCH_CHARACTERS", 40)
    good, found = [f"the old mill {i}" for i in range(9)], []
    for name, texts in (
        ("clean", good),
        ("mixed", [LOSSY, *good[:4], LOSSY, LOSSY, LOSSY, *good[4:], LOSSY]),
    ):
        (tmp_path / name).mkdir()
        source = lines(tmp_path / name / "a.jsonl", texts)
        assert prepare(source, saved("lacking", tmp_path), "--skip-bad", "--json") == 0
        found.append(json.loads(capsys.readouterr().out))
    assert [(each["documents"], each["skipped"]) for each in found] == [(9, 0), (9, 5)]
    clean, mixed = (
        json.loads((tmp_path / name / "store/manifest.json").read_text()) for name in ("clean", "mixed")
    )
    assert clean["fingerprint"] == mixed["fingerprint"]


def test_unknown_tokens_are_kept_and_counted(tmp_path, capsys):
    assert (
        prepare(lines(tmp_path / "a.jsonl", ["the mill", "the windmill"]), saved("word-level", tmp_path)) == 0
    )
    said = " ".join(capsys.readouterr().err.split())
    assert "line 2, character 5" in said and "'windmill'" in said and "1 of 6 tokens" in said


@pytest.mark.parametrize("kind", KINDS)
def test_words_keep_their_spaces(kind):
    tokenizer = ours(kind)
    assert tokenizer.decode(tokenizer.encode("the old mill")) == "the old mill"


@pytest.mark.parametrize(
    ("changes", "identity"),
    [
        ({}, "hf:19a280f33838d27b"),
        ({"unk_id": None}, "hf:6c49b03890a14ef8"),
        (
            {"type": "BPE", "vocab": {"<s>": 0, "</s>": 1, "<unk>": 2, "▁": 3, "s": 4}, "merges": []},
            "hf:61b255743cdfbdbf",
        ),
    ],
)
def test_identities_are_those_that_earlier_stores_hold(changes, identity):
    """Each lacks most of the probe's text: it becomes unknown, is an error, or is dropped."""
    layout = json.loads(like_xlm_roberta().to_str())
    layout["model"] = changes if "type" in changes else layout["model"] | changes
    assert tokenizer_from_json({"kind": "hf", "definition": json.dumps(layout)}).identity == identity


PEAK = """
import sys
from k3train.cli.main import main
assert main(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_document(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=1000)) for _ in range(700)]
    (tmp_path / "one.txt").write_text("\n".join(texts))
    peaks, tokens = [], []
    for source in (lines(tmp_path / "few.jsonl", texts[:5]), tmp_path / "one.txt"):
        flags = [f"--out={source}.store", f"--tokenizer={saved('byte-level', tmp_path)}", "--json"]
        out = subprocess.check_output([sys.executable, "-c", PEAK, "prepare", source, *flags], text=True)
        result, _, peak = out.strip().rpartition("\n")
        peaks.append(int(peak) / 1024)
        tokens.append(json.loads(result)["tokens"])
    assert peaks[1] - peaks[0] < 120, "MiB for a document of 3 MB"
    assert tokens[1] == len(library("byte-level").encode_batch_fast(["\n".join(texts)])[0]) + 1
