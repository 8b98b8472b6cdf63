"""`examples/objective.py` and `examples/optimizer.py`, in one run on two devices, to compile only once."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import k3train
from k3train.config.files import load_config
from k3train.core.params import fill, values
from k3train.data.loader import Loader
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]
pytestmark = pytest.mark.usefixtures("quick")

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
KEYS = {
    "objective": f"{EXAMPLES}/objective.py:ZLoss",
    "objective_options.weight": 0.5,
    "optimizer.name": f"{EXAMPLES}/optimizer.py:adafactor",
    "optimizer.options.weight_decay": 0.3,
}


@pytest.fixture(scope="module")
def config(corpus):
    changes = {"train": {"steps": 2}, "checkpoint": {"every": 1}, "model": {"num_hidden_layers": 1}}
    return load_config(runs.toy(corpus, optimizer={"clip_norm": None}, **changes), KEYS)


@pytest.fixture(scope="module")
def workdir(config, quick, tmp_path_factory):
    runs.train(config, path := tmp_path_factory.mktemp("examples"), devices=2)
    return path


@pytest.fixture(scope="module")
def by_hand(config, workdir):
    """The second step's two terms and its gradient, from the whole logits on one device."""
    model, batch = k3train.load(workdir / "checkpoints/1"), Loader(config).stream().batch(1)

    def total(weights):
        logits = fill(model, weights)(batch.inputs, segment_ids=batch.segment_ids)
        log_z = jnp.log(jnp.exp(logits).sum(-1))
        loss = log_z - (logits * jax.nn.one_hot(batch.targets, 288)).sum(-1)
        terms = [jnp.average(x, weights=batch.weights) for x in (loss, log_z**2)]
        return terms[0] + 0.5 * terms[1], terms

    return jax.device_get(jax.jit(jax.grad(total, has_aux=True))(values(model)))


def test_the_z_loss_is_reported_and_minimised(workdir, by_hand):
    (gradients, terms), row = by_hand, runs.rows(workdir)[1]
    assert [row["loss"], row["z_loss"]] == pytest.approx(np.array(terms), rel=1e-5)
    norm = np.sqrt(sum(np.square(x).sum() for x in gradients.values()))
    assert row["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_the_update_is_adafactor_s(workdir, by_hand):
    before, after = runs.arrays(workdir, 1), runs.arrays(workdir, 2)
    gradient, kept = by_hand[0]["lm_head"].astype(float), 1 - 2**-0.8
    rows = kept * before["optimizer.0.v_row.lm_head"] + (1 - kept) * (gradient**2).mean(1)
    columns = kept * before["optimizer.0.v_col.lm_head"] + (1 - kept) * (gradient**2).mean(0)
    step = gradient / np.sqrt(np.outer(rows, columns) / rows.mean()) + 0.3 * before["lm_head"]
    change = (before["lm_head"] - after["lm_head"]) / runs.rows(workdir)[1]["lr"]
    np.testing.assert_allclose(change, step, atol=1e-3)


def test_a_resumed_run_equals_an_unbroken_one(config, workdir, tmp_path):
    for stop in (1, None):
        runs.train(config, tmp_path, devices=2, overrides={"train.stop_step": stop})
    runs.assert_same_run(tmp_path, workdir)
