"""What `generate` and the harness make of a scripted model's tokens, with every kind of tokenizer."""

import json
import re

import pytest

from k3train.cli.main import main
from k3train.evaluation.completion import complete
from tests.small_tokenizers import KINDS, library, ours
from tests.vectors import REFERENCE


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def script(kind, monkeypatch):
    """Makes the model say these ids, and gives a function that runs `generate`."""

    def say(ids):
        def stream(model, prompts, *, stop_ids, **_):
            for token in ids:
                if token in stop_ids:
                    return
                yield [token] * len(prompts)

        monkeypatch.setattr("k3train.cli.arguments.read_tokenizer", lambda args: ours(kind))
        monkeypatch.setattr("k3train.cli.arguments.read_weights", lambda args: None)
        monkeypatch.setattr("k3train.checkpoint.source.ModelSource.end_ids", lambda self: set())
        monkeypatch.setattr("k3train.inference.generation.stream", stream)
        monkeypatch.setattr("k3train.evaluation.completion.stream", stream)
        return lambda *flags: main(["generate", str(REFERENCE / "tiny"), *flags])

    return say


def prompt_and_rest(kind, text):
    theirs = library(kind)
    return theirs.encode("the").ids, [i for word in text.split() for i in word_ids(kind, word)]


def word_ids(kind, word):
    return library(kind).encode(f" {word}" if kind == "byte-level" else word).ids


def test_a_sample_is_spaced_from_its_prompt(kind, script, capsys):
    generate = script(prompt_and_rest(kind, "old café 東京")[1])
    assert generate("--prompt=the") == 0 and capsys.readouterr().out == "the old café 東京\n"
    assert generate("--prompt=the", "--json") == 0
    assert json.loads(capsys.readouterr().out)["samples"][0]["text"] == " old café 東京"


def test_stop_strings_are_found_in_the_text(kind, script):
    prompt, rest = prompt_and_rest(kind, "old mill opens at 9")
    script(rest)
    assert complete(None, ours(kind), [prompt], ["opens at"]) == [" old mill "]


@pytest.mark.parametrize("kind", ["sentencepiece"])
def test_a_line_end_is_one_stop_token_although_encoding_it_adds_a_space(kind, script, capsys):
    generate = script([*word_ids(kind, "old"), library(kind).token_to_id("<0x0A>"), *word_ids(kind, "mill")])
    assert generate("--prompt=the", "--stop=\n") == 0 and capsys.readouterr().out == "the old\n"


def test_a_chat_reply_is_shown_and_parsed(kind, script, capsys):
    said = (
        "at 9<|close|>think<|sep|><|open|>response<|sep|>the old café<|close|>response<|sep|>"
        "<|close|>message<|sep|>"
    )
    generate = script([i for part in re.split(r"(<\|\w+\|>)", said) for i in library(kind).encode(part).ids])
    assert generate("--chat", "--prompt=the mill") == 0
    assert tuple(capsys.readouterr()) == ("the old café\n", "thinking: at 9\n")
