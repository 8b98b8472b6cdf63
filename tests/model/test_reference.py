"""Against Moonshot's released code, on a model with random weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import k3train
from k3train.core.params import fill, values
from k3train.execution.model import Model
from k3train.model.setup import Setup, Tokens
from tests.vectors import REFERENCE, error, vectors

WANT = vectors(file="tiny/expected.safetensors")
IDS, PACKED = WANT["input_ids"], WANT["packed.segment_ids"]
WHOLE = np.ones_like(IDS)


@pytest.fixture(scope="module")
def model():
    return k3train.load(REFERENCE / "tiny")


@jax.jit
def run(model, ids, segment_ids, weights):
    """The weighted mean loss, the logits, and the gradient as a model."""
    structure, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        logits = nnx.merge(structure, params, rest)(ids, segment_ids=segment_ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        return (losses * weights).sum() / weights.sum(), logits

    (value, logits), grads = jax.value_and_grad(loss, has_aux=True)(params)
    return value, logits, nnx.merge(structure, grads, rest)


def inside(segment_ids):
    return segment_ids[:, 1:] == segment_ids[:, :-1]


def test_logits_loss_and_every_gradient(model):
    loss, logits, grads = run(model, IDS, WHOLE, inside(WHOLE))
    assert error(logits, WANT["logits"]) < 2e-4
    assert error(loss, WANT["loss"]) < 1e-5
    got, want = k3train.hf_tensors(grads), vectors("grad.", "tiny/expected.safetensors")
    assert len(want) > 250
    for name, expected in want.items():
        assert error(got[name][: len(expected)], expected) < 1e-3, name


def test_packed_rows(model):
    loss, logits, _ = run(model, IDS, PACKED, inside(PACKED))
    assert error(logits, WANT["packed.logits"]) < 2e-4
    assert error(loss, WANT["packed.loss"]) < 1e-5


@pytest.mark.parametrize("length", [1, 2, 3, 21])
def test_a_document_neither_sees_nor_trains_its_neighbour(model, length):
    """The same id on both sides of A must not join them, either."""
    segment_ids, a = WHOLE.copy(), np.s_[:, 18 : 18 + length]
    segment_ids[a] = 2
    ids, changed = IDS % 200, IDS % 200
    ids[:, :18], changed[:, :18], ids[a], changed[a] = 200, 201, 202, 203
    b = np.arange(77) >= 18 + length
    _, logits, grads = run(model, ids, segment_ids, inside(segment_ids) & b[:-1])
    _, other, _ = run(model, changed, segment_ids, inside(segment_ids) & b[:-1])
    np.testing.assert_array_equal(other[:, b], logits[:, b])
    assert error(other[a], logits[a]) > 0.1
    assert grads.embed_tokens[:200].any() and not grads.embed_tokens[200:].any()


def test_each_sublayer_and_its_routes(model):
    tokens = Tokens(WHOLE, model.setup)
    forward = jax.jit(lambda module, x: module(x, tokens))
    hidden = model.hidden_states(IDS)
    assert len(hidden) == len(model.cfg.layers) + 1 and error(hidden[-1], WANT["final_hidden"]) < 2e-4
    blocks, partial = [], model.embed_tokens[...][IDS]
    for layer, kinds in enumerate(model.cfg.layers):
        want = vectors(f"layers.{layer}.", "tiny/expected.safetensors")
        for kind, name in zip(kinds, ("attn_out", "mlp_out"), strict=True):
            index = model.cfg.layers_of(kind).index(layer)
            module = jax.tree.map(lambda x, index=index: np.asarray(x)[index], model.stack[kind])
            bank = np.reshape(blocks, (-1, *partial.shape))
            x = module.read.mix(bank, partial, jnp.ones(len(bank) + 1, bool))[0]
            assert name == "mlp_out" or error(hidden[layer], x) < 1e-4
            x = module.read.normalize(x)
            if name == "attn_out" and layer % model.cfg.attn_res_block_size == 0:
                blocks, partial = [*blocks, partial], 0
            y, stats = forward(module, x)
            partial = partial + y
            assert error(y, want[name]) < 3e-4, (layer, name)
            if kind == "mla":
                assert error(stats["max_logit"].value, want["max_logit"]) < 2e-4
            if kind == "moe":
                experts, weights, _ = module.route(x.reshape(-1, x.shape[-1]), tokens)
                experts, weights = (x.reshape(2, 77, 2) for x in jax.lax.sort_key_val(experts, weights))
                np.testing.assert_array_equal(experts, want["topk_ids"])
                assert error(weights, want["topk_weights"]) < 2e-4
    final = model.read.normalize(model.read.mix(np.stack(blocks), partial, jnp.ones(4, bool))[0])
    assert error(final, WANT["final_hidden"]) < 2e-4


def test_bfloat16_keeps_float32_weights_and_stays_close():
    model = k3train.load(REFERENCE / "tiny", dtype=jnp.bfloat16)
    assert {x.dtype for x in jax.tree.leaves(model)} == {np.dtype("float32")}
    # One flipped route changes the rest of a row far more than rounding does, so every expert is chosen.
    cfg = dataclasses.replace(model.cfg, num_experts_per_token=model.cfg.num_experts)
    got, want = (fill(Model(cfg, setup), values(model))(IDS) for setup in (model.setup, Setup()))
    difference = np.abs(got - want).max(-1) / np.abs(want).max()
    assert 1e-4 < np.median(difference) < 0.1


def test_padding_may_hold_any_id_and_ids_may_be_closed_over(model):
    ids, segment_ids = jnp.array([[1, 2, 3, -1]]), jnp.array([[1, 1, 1, 0]])
    logits = jax.jit(lambda model: model(ids, segment_ids=segment_ids))(model)
    assert np.isfinite(logits).all()


def test_bad_inputs_are_named(model):
    with pytest.raises(ValueError, match="from 0 to 207"):
        model(IDS + 208)
    with pytest.raises(ValueError, match=r"integers \[B, T\]"):
        model(IDS[0])
    with pytest.raises(ValueError, match="segment_ids"):
        model(IDS, segment_ids=WHOLE[:1])
