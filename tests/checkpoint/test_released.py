import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import k3train
from k3train.checkpoint.export.write import export
from k3train.checkpoint.hf.config import read_model_config
from k3train.errors import InputError
from tests.checkpoint.sources import stored
from tests.toys import config
from tests.vectors import REFERENCE, vectors

TENSORS = vectors(file="tiny/model.safetensors")
HEAD = "language_model.lm_head.weight"
EXPERT = "language_model.model.layers.2.block_sparse_moe.experts.5.w2.weight"
MXFP4 = json.loads((REFERENCE / "k3-config.json").read_text())["text_config"]["quantization_config"]


def quantization(old, new):
    return {"quantization_config": json.loads(json.dumps(MXFP4).replace(old, new))}


def write(directory, tensors=TENSORS, **changes):
    released = json.loads((REFERENCE / "tiny" / "config.json").read_text())
    released["text_config"] |= changes
    (directory / "config.json").write_text(json.dumps(released))
    save_file(tensors, directory / "model.safetensors")
    return directory


def test_the_same_names_shapes_and_bits_come_back():
    got = k3train.hf_tensors(k3train.load(str(REFERENCE / "tiny")))
    assert got.keys() == TENSORS.keys()
    for name, want in TENSORS.items():
        np.testing.assert_array_equal(got[name], want, strict=True, err_msg=name)


def test_bfloat16_shards_with_an_index(tmp_path):
    shutil.copy(REFERENCE / "tiny" / "config.json", tmp_path)
    narrow = {name: x.astype(ml_dtypes.bfloat16) for name, x in TENSORS.items()}
    where = {name: f"model-0000{index % 2 + 1}-of-000002.safetensors" for index, name in enumerate(narrow)}
    for shard in set(where.values()):
        save_file({name: x for name, x in narrow.items() if where[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    for name, got in k3train.hf_tensors(k3train.load(tmp_path)).items():
        np.testing.assert_array_equal(got, np.float32(narrow[name]))
    (tmp_path / where[HEAD]).unlink()
    with pytest.raises(InputError, match=where[HEAD]):
        k3train.load(tmp_path)


def test_the_released_config_is_the_k3_preset():
    assert read_model_config(REFERENCE / "k3-config.json", tower=False) == config("k3").model


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({name: x for name, x in TENSORS.items() if name != HEAD}, {}, f"{HEAD} is missing"),
        (TENSORS | {HEAD: TENSORS[HEAD][1:]}, {}, rf"{HEAD} has shape \(207, 40\)"),
        (TENSORS | {"language_model.extra": TENSORS[HEAD]}, {}, "language_model.extra has no place"),
        (TENSORS | {"w1.weight_packed": np.zeros(1, np.uint8)}, {}, "experts.0.w1.weight_packed is missing"),
        (TENSORS | {HEAD: np.int8(TENSORS[HEAD])}, {}, f"{HEAD} is I8"),
        (TENSORS, {"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
        (TENSORS, {"quantization_config": "mxfp4"}, "quantization_config must be"),
        (TENSORS, quantization("mxfp4-", "nvfp4-"), 'quantization_config.format is "nvfp4'),
        (TENSORS, quantization("32", "16"), "group_0.weights.group_size is 16"),
        (TENSORS, quantization('input_activations": null', 'input_activations": {"a": 1}'), "input_activ"),
        (TENSORS, {"mla_use_nope": False}, "mla_use_nope is false"),
        (TENSORS, {"sliding_window": 64}, "sliding_window is 64"),
        (TENSORS, {"model_type": "llama"}, "not a Kimi model"),
        (TENSORS | {HEAD: TENSORS[HEAD] * np.nan}, {}, f"{HEAD} holds NaN"),
        (TENSORS, {"q_lora_rank": None}, "q_lora_rank: must be an integer"),
        (TENSORS, {"num_hidden_layers": 10}, "kda_layers"),
    ],
)
def test_refused_by_name(tmp_path, tensors, changes, message):
    with pytest.raises(InputError, match=message):
        k3train.load(write(tmp_path, tensors, **changes))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    export(REFERENCE / "tiny", directory := tmp_path_factory.mktemp("packed"), "mxfp4")
    return stored(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scale: None, "is missing"),
        (lambda scale: scale[1:], "has shape"),
        (np.float32, "is F32, not U8"),
        (lambda scale: scale | 255, "holds 255"),
    ],
)
def test_bad_scales_are_refused_by_name(tmp_path, packed, change, message):
    tensors = packed | {f"{EXPERT}_scale": change(packed[f"{EXPERT}_scale"])}
    with pytest.raises(InputError, match=f"{EXPERT}_scale {message}"):
        k3train.load(write(tmp_path, {name: x for name, x in tensors.items() if x is not None}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "bytes, not"),
        (lambda data: b"", "no safetensors header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: data.replace(b'"dtype"', b'"dtypo"', 1), "bad header"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "offsets"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, change, message):
    shard = write(tmp_path) / "model.safetensors"
    shard.write_bytes(change(shard.read_bytes()))
    with pytest.raises(InputError, match=f"model.safetensors: .*{message}"):
        k3train.load(tmp_path)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"format_version": 2}, "format_version is 2.*Upgrade"),
        ({"format_version": 1, "qat": {"weight_rule": "up"}}, "qat.weight_rule"),
    ],
)
def test_our_own_section_is_checked(tmp_path, section, message):
    path = write(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"k3train": section}))
    with pytest.raises(InputError, match=message):
        k3train.load(tmp_path)


def test_vision_tensors_are_left_and_a_log_may_be_unpadded(tmp_path):
    unpadded = {name: x[:4] for name, x in TENSORS.items() if name.endswith("A_log")}
    write(tmp_path, TENSORS | unpadded | {"vision_tower.encoder.final_layernorm.weight": TENSORS[HEAD]})
    export(tmp_path, tmp_path / "out", "f32")
    np.testing.assert_equal(stored(tmp_path / "out"), TENSORS)
