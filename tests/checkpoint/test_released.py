import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import k3train
from k3train.checkpoint.released_config import read_model_config
from k3train.errors import InputError
from tests.toys import config
from tests.vectors import REFERENCE, vectors

TENSORS = vectors(file="tiny/model.safetensors")
HEAD = "language_model.lm_head.weight"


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
    assert read_model_config(REFERENCE / "k3-config.json") == config("k3").model


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({name: x for name, x in TENSORS.items() if name != HEAD}, {}, f"{HEAD} is missing"),
        (TENSORS | {HEAD: TENSORS[HEAD][1:]}, {}, rf"{HEAD} has shape \(207, 40\)"),
        (TENSORS | {"language_model.extra": TENSORS[HEAD]}, {}, "language_model.extra has no place"),
        (TENSORS | {"w1.weight_packed": np.zeros(1, np.uint8)}, {}, "experts.0.w1.weight_packed is missing"),
        (TENSORS, {"mla_use_nope": False}, "mla_use_nope is false"),
        (TENSORS, {"q_lora_rank": None}, "q_lora_rank: must be an integer"),
        (TENSORS, {"num_hidden_layers": 10}, "kda_layers"),
    ],
)
def test_refused_by_name(tmp_path, tensors, changes, message):
    with pytest.raises(InputError, match=message):
        k3train.load(write(tmp_path, tensors, **changes))
