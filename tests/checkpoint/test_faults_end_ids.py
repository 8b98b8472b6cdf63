"""An export tells a server where a sample ends, and how to prompt the model."""

import json

import pytest

import k3train
from k3train.checkpoint.export.write import export
from k3train.tokenizers.base import ByteTokenizer
from tests.checkpoint.sources import save, toy

IDS = ByteTokenizer.specials


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("keys", "end"),
    [
        ({"objective": "sft"}, "<|end_of_msg|>"),
        ({"data__format": "chat"}, "<|end_of_msg|>"),
        ({"objective": "sft", "data__format": "text"}, "[EOS]"),
        ({}, "[EOS]"),
    ],
)
def test_a_chat_model_ends_with_its_message(tmp_path, keys, end):
    export(save(tmp_path / "run", toy(**keys)), tmp_path / "first", "bf16")
    export(tmp_path / "first", tmp_path / "again", "bf16")
    k3train.save(k3train.load(tmp_path / "first"), tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "last", "bf16")
    for out in (tmp_path / "first", tmp_path / "again", tmp_path / "last"):
        config = read(out, "config")
        assert config["eos_token_id"] == config["text_config"]["eos_token_id"] == IDS[end]
        assert read(out, "tokenizer_config")["eos_token"] == end
        ends = IDS[end] if end == "[EOS]" else [IDS[end], IDS["[EOS]"]]
        assert read(out, "generation_config")["eos_token_id"] == ends


def test_a_sources_template_and_sampling_settings_are_kept(tmp_path):
    export(save(tmp_path / "run", toy()), source := tmp_path / "source", "bf16")
    theirs = {"chat_template.jinja": "{{ messages }} é", "preprocessor_config.json": '{"patch_size": 14}'}
    changed = {
        "tokenizer_config.json": '{"chat_template": "{{ 1 }}"}',
        "generation_config.json": '{"temperature": 0.6, "eos_token_id": 258}',
    }
    for name, text in (theirs | changed).items():
        (source / name).write_text(text)
    export(source, out := tmp_path / "out", "f32")
    assert {name: (out / name).read_text() for name in theirs} == theirs
    assert read(out, "tokenizer_config")["chat_template"] == "{{ 1 }}"
    assert read(out, "generation_config").items() >= {"temperature": 0.6, "eos_token_id": [257, 258]}.items()
