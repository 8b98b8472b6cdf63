"""What an export passes on from the Hugging Face directory that its model came from."""

import json
import shutil

import pytest

from k3train.checkpoint.export.write import export
from k3train.checkpoint.source import open_source
from tests.checkpoint.sources import files, save, toy

pytest_plugins = ["tests.trainer.fixtures"]

KEPT = {
    "LICENSE": b"\xff\xfe not UTF-8\r\n",
    "modeling_theirs.py": b"x = 1\n",
    "processor_config.json": b"{}",
}
STALE = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "old.gguf",
    "adapter_config.json",
    ".gitattributes",
)
CODE = {"AutoModel": "modeling_theirs.Model", "AutoProcessor": "processing_theirs.Processor"}


def read(folder, name="config"):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    export(save(folder / "run", toy()), out := folder / "out", "mxfp4", 50_000)
    config = read(out) | {"licence": "theirs", "auto_map": CODE, "torch_dtype": "float16"}
    config["text_config"] |= {"novel": [1], "max_position_embeddings": 4096}
    config["text_config"]["linear_attn_config"]["novel"] = 2
    changed = {"config.json": json.dumps(config), "generation_config.json": '{"top_p": 0.9}'}
    changed |= dict.fromkeys((*STALE, "chat_template.jinja", "special_tokens_map.json"), "{}")
    for name, content in (KEPT | {name: text.encode() for name, text in changed.items()}).items():
        (out / name).write_bytes(content)
    (out / "figures").mkdir()
    return out


@pytest.fixture
def theirs(written, tmp_path):
    return shutil.copytree(written, tmp_path / "theirs")


def tuned(theirs, *objectives):
    """The last of several runs, each started from the one before."""
    for number, objective in enumerate(objectives):
        theirs = save(theirs.with_name(f"run{number}"), toy(objective=objective), init_from=str(theirs))
    return theirs


@pytest.mark.parametrize("objectives", [(), ("pretrain",), ("sft", "pretrain")])
def test_side_files_and_unknown_keys_pass_through(theirs, tmp_path, objectives, said):
    export(tuned(theirs, *objectives), out := tmp_path / "out", "bf16")
    found, config = files(out), read(out)
    assert found.items() >= KEPT.items() and not found.keys() & {*STALE, "special_tokens_map.json"}
    assert len(list(out.glob("*.safetensors"))) == 1 and "figures" in said.text
    text = config["text_config"]
    assert (config["licence"], text["novel"], text["linear_attn_config"]["novel"]) == ("theirs", [1], 2)
    assert text["max_position_embeddings"] == 4096
    assert "quantization_config" not in text and "torch_dtype" not in config
    assert ("k3train" in config) == (not objectives)
    assert config["source_auto_map"] == CODE and "AutoModel" not in config["auto_map"]
    assert config["auto_map"]["AutoProcessor"] == CODE["AutoProcessor"]
    assert config["auto_map"]["AutoModelForCausalLM"].partition(".")[0] + ".py" in found
    assert read(out, "generation_config")["top_p"] == 0.9
    assert (found["chat_template.jinja"] == b"{}") == ("sft" not in objectives)
    export(out, tmp_path / "again", "bf16")
    assert files(tmp_path / "again") == found


@pytest.mark.parametrize("objective", ["pretrain", "sft"])
def test_a_tokenizer_class_stays_until_the_model_learns_our_conversations(theirs, tmp_path, objective):
    (theirs / "chat_template.jinja").unlink()
    (theirs / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["theirs.Class", null]}}')
    export(tuned(theirs, objective), out := tmp_path / "out", "bf16")
    assert ("auto_map" in read(out, "tokenizer_config")) == (objective == "pretrain")
    assert (out / "chat_template.jinja").exists() == (objective == "sft")


@pytest.mark.parametrize("change", ["moved", "replaced"])
def test_a_directory_that_is_gone_gives_a_warning(theirs, tmp_path, change, said):
    run = tuned(theirs, "sft")
    if change == "moved":
        shutil.rmtree(theirs)
    else:
        config = read(theirs)
        config["text_config"]["hidden_size"] *= 2
        (theirs / "config.json").write_text(json.dumps(config))
    export(run, out := tmp_path / "out", "bf16")
    assert f"No side files are passed on from {theirs}" in said.text
    assert "LICENSE" not in files(out) and "licence" not in read(out)


def test_a_flat_config_is_nested(theirs, tmp_path):
    (theirs / "config.json").write_text(json.dumps(read(theirs)["text_config"]))
    export(theirs, out := tmp_path / "out", "bf16")
    config = read(out)
    assert config["novel"] == [1] and config["text_config"]["linear_attn_config"]["novel"] == 2
    assert config["model_type"] == "kimi_k3" and "hidden_size" not in config
    assert open_source(out).model_config() == toy().model.simplified()
