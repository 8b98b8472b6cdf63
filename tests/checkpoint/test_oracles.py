"""Other people's programs read our exports. They come with the `oracles` extra.

They run in a process of their own, with the hub switched off: this file, as a script.
"""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.long
pytest_plugins = ["tests.trainer.fixtures"]

TEXT = "the cat sat on a mat and then the dog ran under a log, naïvely: 你好"


def ask(oracle, *directories):
    """What the oracle made of each directory."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, __file__, oracle.__name__, *directories]
    subprocess.run(command, env=offline, stdin=subprocess.DEVNULL, check=True)  # Or it asks to run our code.
    return [dict(np.load(f"{directory}.npz")) for directory in directories]


def run_mlx_lm(directory):
    import mlx.core as mx
    import mlx_lm

    mx.set_default_device(mx.cpu)
    mx.disable_compile()  # On a CPU it needs a C++ compiler.
    model, tokenizer = mlx_lm.load(str(directory))
    assert type(model).__module__ == "mlx_lm.models.kimi_k3"
    ids = mx.array([tokenizer.encode(TEXT)])
    as_stored = np.array(model(ids).astype(mx.float32))
    model.set_dtype(mx.float32)
    return {"ids": ids, "eos": tokenizer.eos_token_id, "as_stored": as_stored, "in_f32": np.array(model(ids))}


def decode_with_compressed_tensors(directory):
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from safetensors.torch import load_file

    text = json.loads((directory / "config.json").read_text())["text_config"]
    scheme = QuantizationConfig.model_validate(text["quantization_config"]).config_groups["group_0"]
    tensors = {name: x for file in directory.glob("*.safetensors") for name, x in load_file(file).items()}
    decoded = {}
    for module in (name.removesuffix("weight_packed") for name in tensors if name.endswith("weight_packed")):
        parts = {part: tensors[module + part] for part in ("weight_packed", "weight_scale")}
        decoded[f"{module}weight"] = MXFP4PackedCompressor.decompress(parts, scheme)["weight"].float().numpy()
    return decoded


def test_compressed_tensors_decodes_what_qat_trained_against(tmp_path):
    import k3train
    from k3train.checkpoint.export.write import export
    from tests.checkpoint.sources import save, toy

    rules = ("floor", "even", "rceil")
    for rule in rules:
        run = save(tmp_path / f"run-{rule}", toy(qat__start_step=1, qat__weight_rule=rule))
        export(run, tmp_path / rule, "mxfp4")
    answers = ask(decode_with_compressed_tensors, *(tmp_path / rule for rule in rules))
    for rule, got in zip(rules, answers, strict=True):
        want = k3train.hf_tensors(k3train.load(tmp_path / f"run-{rule}").quantized())
        np.testing.assert_equal(got, {name: x for name, x in want.items() if ".experts." in name})
    assert len({b"".join(x.tobytes() for x in got.values()) for got in answers}) == len(rules)


def test_mlx_lm_gives_the_logits_of_a_model_that_we_trained(corpus, tmp_path):
    import k3train
    from k3train.checkpoint.export.write import export
    from k3train.core.params import fill, values
    from k3train.execution.model import Model
    from tests.trainer import runs
    from tests.vectors import error

    changes = {"train": {"steps": 60}, "optimizer": {"peak_lr": 0.03}, "checkpoint": {"every": 0}}
    runs.train(runs.toy(corpus, **changes, qat={"start_step": 41}), tmp_path / "run")
    formats = ("f32", "bf16", "mxfp4")
    for format in formats:
        export(tmp_path / "run", tmp_path / format, format, shard_bytes=20_000)
    for format, got in zip(formats, ask(run_mlx_lm, *(tmp_path / name for name in formats)), strict=True):
        assert got["ids"].tolist() == [list(TEXT.encode())] and got["eos"] == 257
        model = k3train.load(tmp_path / ("run" if format == "f32" else format))
        # mlx-lm does not round the experts' inputs.
        want = fill(Model(model.cfg, dataclasses.replace(model.setup, qat=None)), values(model))(got["ids"])
        errors = {name: error(got[name], want) for name in ("in_f32", "as_stored")}
        errors["the run"] = error(got["in_f32"], k3train.load(tmp_path / "run")(got["ids"]))
        print(format, errors)
        assert format == "f32" or errors["the run"] < 0.1
        assert errors["in_f32"] < 1e-4 and errors["as_stored"] < (1e-4 if format == "f32" else 0.1)


if __name__ == "__main__":
    for directory in sys.argv[2:]:
        np.savez(f"{directory}.npz", **globals()[sys.argv[1]](pathlib.Path(directory)))
