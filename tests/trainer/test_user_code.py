"""Users' objectives and optimisers, and sub-layers' own losses. No whole model is compiled."""

import jax
import numpy as np
import pytest

from k3train.checkpoint.checksum import checksums
from k3train.cli.main import main
from k3train.core.params import fill
from k3train.core.stats import Sum
from k3train.errors import InputError
from k3train.objectives.base import Objective, Term
from k3train.planning.memory import stored_bytes
from k3train.trainer.metrics import step_figures
from k3train.trainer.program import Program
from k3train.trainer.state import from_stored, stored
from k3train.trainer.step import gradients
from tests.toys import config, random_batch, random_state, random_weights

CODE = """
import jax.numpy as jnp
import k3train
import optax

class Gain(k3train.Objective):
    def terms(self, batch, mesh):
        return {"loss": k3train.Term(batch.weights, 1.0)}

    def values(self, model, batch):
        return {"loss": model.embed(batch.inputs).sum(-1) ** 2}, {}

    def trains(self, path):
        return path == "embed_tokens"

class Abstract(k3train.Objective): ...

class Short(Gain):
    def values(self, batch): ...

class Silent(Gain):
    def values(self, model, batch):
        return {}, {}

def odd(rate):
    factored = optax.scale_by_factored_rms(min_dim_size_to_factor=8)
    return optax.chain(optax.add_noise(0.1, 0.5, key=0), factored, optax.lion(rate, mu_dtype=jnp.bfloat16))

def stuck(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)

def broken(rate):
    return 1 / 0
"""
BATCH = random_batch(8, 16, 288)
SMALL = {"model__num_hidden_layers": 1, "train__seq_len": 16, "mesh__data": 2}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "own.py").write_text(CODE)
    return path


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("objective={}:odd", "must be a subclass of k3train.Objective"),
        ("objective={}:Abstract", "abstract"),
        ("objective={}:Short", "Short.values must take (model, batch)"),
        ("objective={}:Gain objective_options.size=1", "unexpected keyword argument 'size'"),
        ("objective_options.size=1", "objective_options: has no effect"),
        ("optimizer.name={}:absent", "defines no absent"),
        ("optimizer.name={}:broken", "own.py, line 33: ZeroDivisionError"),
        ("optimizer.name={}:stuck", "holds the learning rate"),
        ("optimizer.name=math:cos", "must return an optax transformation"),
        ("optimizer.name=optax:sgd optimizer.adam_b1=0.5", "optimizer.adam_b1: has no effect"),
    ],
)
def test_wrong_code_is_refused_in_words(file, tmp_path, capsys, flags, words):
    (text := tmp_path / "a.txt").write_text("some words " * 200)
    flags = [f"--config.{flag}" for flag in (*flags.format(file).split(), f"data.path={text}")]
    assert main(["train", "--config", "smoke", "--workdir", str(tmp_path / "run"), "--check", *flags]) == 2
    assert words in " ".join(capsys.readouterr().err.split())


def test_a_term_without_values_is_refused(file):
    with pytest.raises(InputError, match="must give 'loss'"):
        Program(config(**SMALL, objective=f"{file}:Silent"), jax.devices()[:2]).trace()


def test_any_state_is_sharded_counted_stored_and_spared_by_a_bad_step(file):
    program = Program(
        config(**SMALL, objective=f"{file}:Gain", optimizer__name=f"{file}:odd"), jax.devices()[:2]
    )
    state, report = program.train_step(random_state(program), program.put(BATCH), np.float32(0.1))
    assert report["finite"] and state.optimizer[2][0].mu["embed_tokens"].any()

    moments = [x for x in jax.tree.leaves(state.optimizer) if x.ndim]
    shards = {(x.shape, x.addressable_shards[0].data.shape) for x in moments}
    assert shards == {((288, 32), (288, 16)), ((32,), (16,)), ((288,), (288,)), ((1,), (1,)), ((2,), (2,))}
    assert stored_bytes(program.config)[1] == sum(x.addressable_shards[0].data.nbytes for x in moments)
    assert len(checksums(stored(state)["training"])) == len(jax.tree.leaves(state[2:]))

    before = jax.tree.map(np.array, from_stored(program.abstract_state, stored(state)))
    bad = BATCH._replace(weights=BATCH.weights * np.nan)
    state, _ = program.train_step(state, program.put(bad), np.float32(0.1))
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), before._replace(skipped=1))


@pytest.mark.long
@pytest.mark.parametrize("name", ["adafactor", "lamb", "sm3"])
def test_optax_s_own_optimisers_lower_on_a_wide_mesh_with_their_state_offloaded(name):
    mesh = {"mesh__expert": 2, "mesh__context": 2, "compute__offload_optimizer": True}
    program = Program(config(**SMALL, **mesh, optimizer__name=f"optax:{name}"), jax.devices()[:8])
    shapes = [
        [x.shape for x in jax.tree.leaves(tree)]
        for tree in (program.lower().out_info[0], program.abstract_state)
    ]
    assert shapes[0] == shapes[1]


def test_a_sub_layer_s_loss_is_a_mean_over_real_tokens():
    class WithOwnLoss(Objective):
        def terms(self, batch, mesh):
            return {"loss": Term(batch.weights)}

        def values(self, model, batch):
            own = (model.embed(batch.inputs)[..., :2] * (batch.segment_ids != 0)[..., None]).sum((0, 1))
            return {"loss": batch.weights}, {"stack.indexer.kl_loss": Sum(own)}

    program = Program(config(**SMALL, train__microbatches=2), jax.devices()[:2])
    weights = random_weights(program.model)
    model = fill(program.model, random_state(program).params)
    found, stats = jax.jit(gradients, static_argnums=0)(
        WithOwnLoss(program.config), model, program.put(BATCH)
    )

    real, want = BATCH.inputs[BATCH.segment_ids != 0], np.zeros((288, 32))
    want[:, :2] = np.bincount(real, minlength=288)[:, None] / len(real)
    np.testing.assert_allclose(found["embed_tokens"], want, rtol=1e-5)
    row = step_figures(jax.device_get(stats) | {"grad_norm": 0, "skipped": 0, "batch_hash": np.zeros(2, int)})
    assert row["stack.indexer.kl_loss"] == pytest.approx((weights["embed_tokens"] * want).sum(), abs=1e-5)
