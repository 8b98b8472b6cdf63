"""Multi-token prediction, and the switches for ablations, against plain NumPy."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

from k3train.checkpoint.hf.layout import hf_tensors
from k3train.checks.equivalence import compare, run_steps
from k3train.core.mesh import device_count
from k3train.core.params import fill
from k3train.execution.model import Model
from k3train.trainer.program import Program
from tests import plain_model as plain
from tests.toys import config, random_batch, random_state, random_weights

SMALL = {"model__num_hidden_layers": 2, "model__first_k_dense_replace": 0, "train__seq_len": 24}
BATCHES = [random_batch(8, 24, 288, seed) for seed in range(3)]


@functools.cache
def program(**overrides):
    cfg = config(**SMALL, model__mtp_layers=1, optimizer__qk_clip=2.0, **overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


@functools.cache
def run(**overrides):
    return run_steps(program(**overrides), random_state(program(**overrides)), BATCHES)


def plain_mtp_losses(cfg, weights, ids):
    """For one document. The layer's sub-layers get released names by standing in for the stack's last."""
    backbone = dataclasses.replace(cfg, mtp_layers=0, full_attn_layers=(2,))
    tensors = hf_tensors(fill(Model(backbone), weights))
    moved = dict(weights)
    for path, x in weights.items():
        if path.startswith(("mtp.mla.", "mtp.ffn.")):
            stacked = path.replace("mtp.mla", "stack.mla").replace("mtp.ffn", "stack.moe")
            moved[stacked] = np.broadcast_to(x, weights[stacked].shape)
    own, eps = hf_tensors(fill(Model(backbone), moved)), cfg.rms_norm_eps
    features = plain.document_features(backbone, tensors, ids[:-2])
    both = (weights["embed_tokens"][ids[1:-1]], weights["mtp.enorm"]), (features, weights["mtp.hnorm"])
    a = np.concatenate([plain.rms(np.float64(x), gain, eps) for x, gain in both], -1) @ weights["mtp.eh_proj"]
    for layer, name, prefix in ((plain.mla, "mla", "self_attn"), (plain.moe, "ffn", "block_sparse_moe")):
        x = plain.rms(a, weights[f"mtp.{name}.read.norm"], eps)
        a = a + layer(cfg, plain.under(own, f"model.layers.1.{prefix}."), x)
    p = plain.softmax(plain.rms(a, weights["mtp.read.norm"], eps) @ weights["lm_head"], -1)
    return -np.log(p[np.arange(len(p)), ids[2:]])


def test_the_loss_of_packed_rows_is_that_of_each_document_alone():
    ours, batch, losses = program(), BATCHES[0], []
    weights = random_weights(ours.model)
    for inputs, targets, segment_ids, counted in zip(*batch[:4], strict=True):
        edges = [0, *(np.flatnonzero(np.diff(segment_ids)) + 1), len(inputs)]
        for start, stop in itertools.pairwise(edges):
            ids = np.append(inputs[start:stop], targets[stop - 1])[: stop - start + int(counted[stop - 1])]
            if segment_ids[start] and len(ids) > 2:
                losses += plain_mtp_losses(ours.config.model, weights, ids).tolist()
    assert len(losses) > 100
    assert run().reports[0]["terms.mtp_loss"] == pytest.approx(np.mean(losses), rel=2e-5)


def test_it_has_its_own_balancing_and_clipping():
    ours, first = program(), run().reports[0]
    assert first["mtp.ffn.load"].sum() == 2 * (BATCHES[0].segment_ids != 0).sum()
    state, reports = random_state(ours), []
    for _ in range(5):
        state, report = ours.train_step(state, ours.put(BATCHES[0]), np.float32(0))
        reports.append(jax.device_get(report))
    before, after = (r["mtp.ffn.load"].max() / r["mtp.ffn.load"].mean() for r in (reports[0], reports[-1]))
    assert before > 1.3 and after < 1.15
    assert first["mtp.mla.max_logit"].max() > 4
    assert reports[-1]["mtp.mla.max_logit"].max() == pytest.approx(2, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        {"mesh__stage": 2, "mesh__expert": 2, "mesh__context": 2, "train__microbatches": 4},
        {"train__microbatches": 4, "compute__remat": "none"},
        {"mesh__replica": 2, "mesh__data": 2, "mesh__context": 4, "mesh__keep_weights": False},
    ],
    ids=str,
)
def test_accumulation_and_meshes_change_nothing(overrides):
    got, want = run(**overrides), run()
    assert [check for check in compare(got, want) if not check.passed] == []
    for ours, theirs in zip(got.reports, want.reports, strict=True):
        assert ours["terms.mtp_loss"] == pytest.approx(theirs["terms.mtp_loss"], abs=1e-3)
    np.testing.assert_array_equal(got.reports[0]["mtp.ffn.load"], want.reports[0]["mtp.ffn.load"])


@pytest.mark.long
def test_its_weight_scales_its_gradient_and_zero_leaves_the_layer_alone():
    off, usual, double = (run(train__mtp_weight=weight) for weight in (0, 0.3, 0.6))
    assert not any(x.any() for path, x in off.changes.items() if path.startswith("mtp."))
    for path, x in usual.first_gradients.items():
        main = off.first_gradients.get(path, 0)
        np.testing.assert_allclose(
            double.first_gradients[path] - main, 2 * (x - main), atol=1e-4 * abs(x).max()
        )


def test_a_plain_residual_stream_is_the_textbook_one():
    cfg = config(model__attention_residuals=False, model__full_attn_interval=2).model
    assert [kind for kind, _ in cfg.layers] == ["kda", "mla", "kda", "mla"]
    model, batch = fill(Model(cfg), random_weights(Model(cfg))), BATCHES[0]
    want = plain.logits(cfg.simplified(), hf_tensors(model), batch.inputs[:2], batch.segment_ids[:2])
    got = model(batch.inputs[:2], segment_ids=batch.segment_ids[:2])
    np.testing.assert_allclose(*(x[batch.segment_ids[:2] != 0] for x in (got, want)), atol=2e-4)
