"""Exports in transformers, which comes with the `oracles` extra, and in llama.cpp.

K3TRAIN_TEST_TRANSFORMERS may name another Python for the first. For the second, K3TRAIN_TEST_LLAMA_CONVERT
must name `convert_hf_to_gguf.py`, and K3TRAIN_TEST_LLAMA_BIN the folder of `llama-completion`.
"""

import json
import os
import pathlib
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

import k3train
from k3train.chat.xtml import parse_reply, render
from k3train.checkpoint.export.write import export
from k3train.tokenizers.base import ByteTokenizer
from tests.checkpoint.conversations import CASES, from_the_hub, ranked, template_arguments
from tests.checkpoint.sources import save, toy
from tests.trainer import runs
from tests.vectors import REFERENCE, error, vectors

pytestmark = pytest.mark.long

IDS = np.random.default_rng(0).integers(200, size=(2, 37))
GPT2 = "openai-community/gpt2"
ANSWERS = {"What is the capital of Peru?": "Lima, on the coast.", "Say hello.": "Hello there!"}
QUESTIONS = [[{"role": "user", "content": question}] for question in ANSWERS]


def run(folder, *command):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules")}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "check": True}
    return subprocess.run(command, cwd=folder, env=env, **options).stdout


def ask(folder, *questions):
    """Each is the name of a function in `in_transformers.py`, and its arguments."""
    (folder / "questions.json").write_text(json.dumps(questions, default=str))
    python = os.environ.get("K3TRAIN_TEST_TRANSFORMERS", sys.executable)
    run(folder, python, "-I", pathlib.Path(__file__).with_name("in_transformers.py"), "questions.json")
    return pickle.loads((folder / "questions.json.pickle").read_bytes())


def test_the_reference_with_the_releases_other_keys(tmp_path):
    source, want = (
        shutil.copytree(REFERENCE / "tiny", tmp_path / "tiny"),
        vectors(file="tiny/expected.safetensors"),
    )
    released, own = (
        json.loads(x.read_text()) for x in (REFERENCE / "k3-config.json", source / "config.json")
    )
    del released["vision_config"], released["text_config"]["quantization_config"]
    own["text_config"] = released["text_config"] | own["text_config"]
    (source / "config.json").write_text(json.dumps(released | own))
    export(source, out := tmp_path / "out", "f32", 10**6)
    prompts = [IDS[0, :20].tolist(), IDS[1, :2].tolist(), IDS[1, 2:9].tolist()]
    got, made = ask(tmp_path, ("logits", out, want["input_ids"].tolist()), ("generation", out, prompts))
    model = k3train.load(source)
    errors = [
        error(got[name], x)
        for name in ("whole", "cached")
        for x in (want["logits"], model(want["input_ids"]))
    ]
    print("reference", errors)
    assert max(errors) < 1e-4 and error(got["loss"], want["loss"]) < 1e-5
    assert made["greedy", True] == [
        list(x) for x in k3train.generate(model, prompts, max_tokens=6, temperature=0)
    ]
    assert all(made[name, True] == made[name, False] for name in ("greedy", "sampled", "beams"))
    assert made["greedy", True] not in (made["sampled", True], made["beams", True])
    assert made["lengths"] == [20, 1, 1, 1, 1, 1]
    assert ["gap" in made["errors"][0], "pixel_values" in made["errors"][1]] == [True, True]


def test_every_format_and_shape_of_model(tmp_path):
    odd = {"num_shared_experts": 0, "num_experts_per_token": 1, "short_conv_kernel_size": 1}
    odd |= {"first_k_dense_replace": 0, "routed_scaling_factor": 2.5, "gate_lower_bound": -2}
    sources = {
        "plain": (toy(), "f32", "bf16"),
        "odd": (toy(**{f"model__{key}": value for key, value in odd.items()}), "f32"),
        "floor": (toy(qat__start_step=1), "f32", "bf16", "mxfp4"),
        "even": (toy(qat__start_step=1, qat__weight_rule="even", qat__activation_rule="floor"), "f32"),
    }
    outs = [export(REFERENCE / "tiny-vision", tmp_path / "vision", "f32").out]
    for name, (config, *formats) in sources.items():
        save(tmp_path / name, config)
        outs += [export(tmp_path / name, tmp_path / f"{name}-{x}", x).out for x in formats]
    outs.append(export(tmp_path / "floor", tmp_path / "vllm", "mxfp4", layout="vllm").out)
    ids = IDS % 60
    for out, got in zip(outs, ask(tmp_path, *(("logits", out, ids.tolist()) for out in outs)), strict=True):
        model = k3train.load(out)
        want = np.asarray(model(ids))
        errors = {name: float(np.abs(got[name] - want).max()) for name in ("whole", "cached")}
        # In bfloat16 a few tokens change experts.
        typical = np.median(np.abs(got["as_stored"] - want).max(-1)) / np.abs(want).max()
        print(os.path.basename(out), errors, typical)
        assert max(errors.values()) < 1e-4 and typical < 0.05
        saved = k3train.hf_tensors(k3train.load(f"{out}-saved"))
        np.testing.assert_equal(
            saved, {k: x for k, x in k3train.hf_tensors(model).items() if k.startswith("lang")}
        )


def test_apply_chat_template_gives_our_ids(tmp_path):
    every = [
        ByteTokenizer(),
        ranked(),
        from_the_hub(GPT2),
        from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]
    outs = [
        export(save(tmp_path / f"run{i}", toy(), tokenizer=each), tmp_path / f"out{i}", "bf16").out
        for i, each in enumerate(every)
    ]
    answers = ask(tmp_path, *(("templates", out, list(map(template_arguments, CASES))) for out in outs))
    assert answers == [[render(each, **case).ids.tolist() for case in CASES] for each in every]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """Pretrained with GPT-2's own tokenizer, then taught two replies by an adapter: its folder, and those."""
    folder, tokenizer, pick = tmp_path_factory.mktemp("chat"), from_the_hub(GPT2), random.Random(0)
    pieces = [*ANSWERS, *ANSWERS.values(), "Easy.", "message", "think", "response"]
    texts = ["\n".join(pick.choices(pieces, k=12)) for _ in range(200)]
    replies = [{"role": "assistant", "reasoning_content": "Easy.", "content": x} for x in ANSWERS.values()]
    chats = [{"prompt": asked, "completion": [x]} for asked, x in zip(QUESTIONS, replies, strict=True)]
    for name, records in (("text", [{"text": text} for text in texts]), ("chat", chats * 8)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = runs.toy(
        folder / "text.jsonl",
        model={"vocab_size": 50257, "hidden_size": 32, "kda_num_heads": 2, "num_attention_heads": 2},
        data={"tokenizer": GPT2, "held_out": 0.0},
        train={"steps": 60, "batch_size": 2, "seq_len": 64},
        optimizer={"peak_lr": 0.02},
        checkpoint={"every": 0},
    )
    runs.train(config, folder / "base")
    tuning = {"objective": "sft", "lora.rank": 8, "data.path": str(folder / "chat.jsonl"), "train.epochs": 50}
    for stop in (5, None):
        runs.train(
            config, folder / "run", init_from=folder / "base", overrides=tuning | {"train.stop_step": stop}
        )
    prompts = [render(tokenizer, asked, prefix=True).ids.tolist() for asked in QUESTIONS]
    end, model = tokenizer.specials["<|end_of_msg|>"], k3train.load(folder / "run")
    greedy = k3train.generate(model, prompts, max_tokens=60, temperature=0, stop_ids=[end])
    greedy = [[int(i) for i in ids if i != end] + [end] for ids in greedy]
    assert [parse_reply(tokenizer, ids)["content"] for ids in greedy] == list(ANSWERS.values())
    for format in ("f32", "mxfp4"):
        export(folder / "run", folder / format, format)
    return folder, greedy


def test_a_fine_tune_has_new_rows_and_the_same_logits(chat):
    folder, greedy = chat
    model, ids = k3train.load(folder / "run"), [greedy[0]]
    assert model.cfg.vocab_size == 50264 and greedy[0][-1] == 50260
    (got,) = ask(folder, ("logits", folder / "f32", ids))
    errors = [float(np.abs(got[name] - model(np.array(ids))).max()) for name in ("whole", "cached")]
    print("fine-tune", errors)
    assert max(errors) < 1e-4


def test_a_chat_model_stops_by_itself(chat):
    folder, greedy = chat
    width, pad = max(map(len, greedy)), from_the_hub(GPT2).eos_id
    for got in ask(folder, *(("replies", folder / format, QUESTIONS) for format in ("f32", "mxfp4"))):
        assert got == [ids + [pad] * (width - len(ids)) for ids in greedy]


@pytest.mark.skipif(
    not os.environ.keys() >= {"K3TRAIN_TEST_LLAMA_CONVERT", "K3TRAIN_TEST_LLAMA_BIN"},
    reason="K3TRAIN_TEST_LLAMA_CONVERT and K3TRAIN_TEST_LLAMA_BIN do not name llama.cpp",
)
@pytest.mark.parametrize("format", ["f32", "mxfp4"])
def test_llama_cpp_gives_the_same_greedy_text(chat, format):
    folder, greedy = chat
    converter, binaries = (os.environ[f"K3TRAIN_TEST_LLAMA_{name}"] for name in ("CONVERT", "BIN"))
    run(folder, sys.executable, converter, format, "--outfile", f"{format}.gguf", "--outtype", "f32")
    tokenizer = from_the_hub(GPT2)
    for asked, ids in zip(QUESTIONS, greedy, strict=True):
        flags = f"-m {format}.gguf -c 256 -n 100 --temp 0 --jinja --single-turn --special --offline".split()
        text = run(folder, f"{binaries}/llama-completion", *flags, "-p", asked[0]["content"])
        whole = tokenizer.decode([*render(tokenizer, asked, prefix=True).ids, *ids])
        assert text.strip().removesuffix(" [end of text]") == whole
