"""`examples/loop.py`, and the public functions that it uses."""

import argparse
import pathlib
import runpy

import jax
import numpy as np
import pytest

import k3train
from k3train.core.params import fill, values
from k3train.execution.model import Model
from tests.toys import config, random_weights

SMALL = {"model__num_hidden_layers": 2, "model__full_attn_interval": 1}


def test_updated_biases_balance_the_experts():
    model = Model(config(**SMALL).model)
    model = fill(model, random_weights(model))
    ids = np.random.default_rng(0).integers(0, 256, (8, 64))
    update, peaks = jax.jit(k3train.update_router_biases), []
    for _ in range(4):
        stats = model(ids, return_stats=True)[1]
        peaks.append(stats["stack.moe.load"].max() / stats["stack.moe.load"].mean())
        model = update(model, stats)
    assert peaks[0] > 1.3 and peaks[-1] - 1 < (peaks[0] - 1) / 4


@pytest.mark.long
def test_a_built_model_has_the_weights_that_train_starts_from_on_any_mesh(tmp_path):
    frozen = config(
        **SMALL, train__steps=1, train__seed=3, optimizer__peak_lr=1e-30, optimizer__balancing="none"
    )
    k3train.train(frozen, tmp_path, devices=jax.devices()[:1])
    want = values(k3train.load(tmp_path))
    mesh = jax.make_mesh((2, 2), ("data", "expert"), devices=jax.devices()[:4])
    for model in (k3train.build(frozen), k3train.build(config(**SMALL), seed=3, mesh=mesh)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), values(model), want)
    assert not np.allclose(k3train.build(frozen, seed=0).lm_head[...], want["lm_head"])


@pytest.mark.long
def test_the_example_learns_and_its_model_is_saved(tmp_path):
    example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples" / "loop.py"))
    example["main"](argparse.__file__, tmp_path / "model", 60)
    ids = np.frombuffer(pathlib.Path(argparse.__file__).read_bytes()[20000:20256], np.uint8).reshape(4, 64)
    log_probs = jax.nn.log_softmax(k3train.load(tmp_path / "model")(ids[:, :-1]))
    assert -np.take_along_axis(np.array(log_probs), ids[:, 1:, None], -1).mean() < 3
