"""`examples/mixer.py`, used as its docstring says."""

import json
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

import k3train
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.core.params import fill
from k3train.execution.model import Model
from k3train.model.setup import Setup, Tokens
from tests.toys import random_weights, segments

CODE = f"{pathlib.Path(__file__).parents[2]}/examples/mixer.py:SlidingWindow"
ENTRIES = [{"code": CODE, "layers": [2, 3], "options": {"window": 5, "heads": 2}}]
FLAGS = ["--config", "smoke", f"--config.model.sublayers={json.dumps(ENTRIES)}"]


def run(*words):
    subprocess.run([sys.executable, "-m", "k3train", *map(str, words)], check=True)


def mixed(**keys):
    model = Model(load_config("smoke", {"model.sublayers": ENTRIES, **keys}).model)
    return fill(model, random_weights(model))


def test_it_is_a_loop_over_each_window():
    module = jax.tree.map(lambda x: x[0], mixed().stack["sliding_window"])
    ids = segments([9, 3], length=12)
    x = np.random.default_rng(0).normal(size=(1, 12, module.cfg.hidden_size)).astype(np.float32)
    got = jax.jit(lambda module: module(x, Tokens(ids, Setup()))[0][0])(module)
    q, kv = (np.einsum("td,dhk->thk", x[0], w[...]) for w in (module.q_proj, module.kv_proj))
    for t in range(12):
        seen = kv[max(t - 4, 0 if t < 9 else 9) : t + 1]
        weights = np.exp(np.einsum("hk,shk->hs", q[t], seen[:, :2]) / np.sqrt(module.size))
        o = np.einsum("hs,shk->hk", weights / weights.sum(1, keepdims=True), seen[:, 2:])
        np.testing.assert_allclose(got[t], o.ravel() @ module.o_proj[...], atol=1e-5)


def test_it_generates_through_the_cache_as_by_the_full_pass():
    model = mixed(**{"model.num_hidden_layers": 3, "model.first_k_dense_replace": 3})
    prompts = [list(range(30, 50)), [1, 2, 3]]
    new = k3train.generate(model, prompts, max_tokens=8)
    rows = np.array([(prompt + ids + [0] * 20)[:28] for prompt, ids in zip(prompts, new, strict=True)])
    best = np.argmax(model(rows), -1)
    assert [best[row, len(prompt) - 1 :][:8].tolist() for row, prompt in enumerate(prompts)] == new
    assert len(set(new[0])) > 3


def test_plan_counts_it(capsys):
    def plan(window):
        entries = [ENTRIES[0] | {"options": {"window": window, "heads": 2}}]
        assert (
            main(["plan", "--config", "smoke", f"--config.model.sublayers={json.dumps(entries)}", "--json"])
            == 0
        )
        return json.loads(capsys.readouterr().out)

    narrow, wide, model = plan(8), plan(64), mixed()
    assert narrow["total_params"] == sum(x.size for x in jax.tree.leaves(model))
    # Two layers, two products of two FLOPs for each key that a token sees, and twice that again backward.
    keys = [np.minimum(np.arange(64) + 0.5, window).mean() for window in (8, 64)]
    added = 3 * 2 * 4 * model.cfg.hidden_size * (keys[1] - keys[0])
    assert wide["flops_per_token"] - narrow["flops_per_token"] == pytest.approx(added)


@pytest.mark.long
@pytest.mark.parametrize("mesh", [("data=2", "expert=2", "keep_weights=False"), ("stage=2", "data=2")])
def test_a_mesh_trains_as_one_device_and_a_resumed_run_as_an_unbroken_one(mesh):
    axes = [f"--config.mesh.{axis}" for axis in mesh]
    run("verify", *FLAGS, *axes, "--config.train.microbatches=2", "--cpu-devices", "4")


@pytest.mark.long
def test_its_checkpoint_needs_trust_and_is_not_exported(tmp_path, capsys):
    run("train", *FLAGS, "--workdir", tmp_path / "run")
    sample = ["generate", str(tmp_path / "run"), "--prompt", "def ", "--max-tokens", "4"]
    assert main(sample) == 2 and "--trust-code" in capsys.readouterr().err
    assert main([*sample, "--trust-code"]) == 0
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 2
    assert "SlidingWindow" in capsys.readouterr().err and not (tmp_path / "out").exists()
