"""The draft model's objective against a plain loop that drafts from one position at a time."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.checks.equivalence import compare, run_steps
from k3train.core.mesh import device_count
from k3train.core.params import fill
from k3train.execution import mtp
from k3train.execution.model import Model
from k3train.model.setup import Tokens
from k3train.objectives.draft import log_overlap
from k3train.trainer.program import Program
from tests import plain_draft
from tests.toys import config, random_batch, random_state, random_weights, segments

SMALL = {
    "objective": "draft",
    "draft__unroll": 3,
    "model__mtp_layers": 1,
    "model__draft": True,
    "model__num_hidden_layers": 2,
    "model__attn_res_block_size": 1,
    "model__first_k_dense_replace": 0,
    "train__seq_len": 24,
    "optimizer__qk_clip": 2.0,
}


def masked(batch):
    """As in a chat, only some targets count."""
    return batch._replace(weights=batch.weights * (batch.targets % 4 != 0))


BATCHES = [masked(random_batch(8, 24, 288, seed)) for seed in range(3)]


@functools.cache
def program(**overrides):
    cfg = config(**SMALL | overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


@functools.cache
def run(**overrides):
    return run_steps(program(**overrides), random_state(program(**overrides)), BATCHES)


def test_the_terms_of_packed_rows_are_those_of_drafting_from_each_position_alone():
    ours, overlaps, losses, drafted = program(), [], [], 0
    plain = plain_draft.Plain(ours.config.model, random_weights(ours.model), taps=(1, 2))
    for inputs, targets, segment_ids, counted in zip(*BATCHES[0][:4], strict=True):
        edges = [0, *(np.flatnonzero(np.diff(segment_ids)) + 1), len(inputs)]
        for start, stop in itertools.pairwise(edges):
            if not segment_ids[start]:
                continue
            ids, scored = inputs[start:stop], counted[start:stop] > 0
            features, p = plain.target(ids)
            losses += (-np.log(p[np.arange(len(p)), targets[start:stop]]))[scored].tolist()
            for t, step in itertools.product(range(len(ids)), (1, 2, 3)):
                drafted += t + step < len(ids)
                if t + step < len(ids) and scored[t + step]:
                    q = plain.draft(features[: t + 1], ids[: t + step + 1])
                    overlaps.append(np.minimum(p[t + step], q).sum())
    first = run().reports[0]
    assert len(overlaps) > 200
    assert first["terms.draft_loss"] == pytest.approx(-np.log(overlaps).mean(), rel=2e-5)
    assert first["terms.acceptance_rate"] == pytest.approx(np.mean(overlaps), rel=2e-5)
    assert first["loss"] == pytest.approx(np.mean(losses), rel=2e-5)
    padding = (BATCHES[0].segment_ids == 0).sum()
    assert padding and first["mtp.ffn.load"].sum() == 2 * drafted


def test_only_the_draft_changes_and_all_of_it():
    before = random_weights(program().model)
    changes = run().changes | {path: x - before[path] for path, x in run().biases.items()}
    assert {path for path, x in changes.items() if x.any()} == {x for x in before if x.startswith("mtp.")}


def test_it_learns_and_is_clipped():
    ours, reports = program(), []
    state = random_state(ours)
    for _ in range(30):
        state, report = ours.train_step(state, ours.put(BATCHES[0]), np.float32(0.02))
        reports.append(jax.device_get(report))
    first, last = reports[0], reports[-1]
    assert last["terms.acceptance_rate"] > first["terms.acceptance_rate"] + 0.1
    assert last["loss"] == first["loss"]
    assert first["mtp.mla.max_logit"].max() > 4 and last["mtp.mla.max_logit"].max() < 2.5


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(each, marks=pytest.mark.long)
        for each in (
            {"mesh__stage": 2, "mesh__expert": 2, "mesh__context": 2, "train__microbatches": 4},
            {"mesh__replica": 2, "mesh__data": 2, "mesh__context": 4, "compute__remat": "none"},
            {"mesh__data": 2, "mesh__keep_weights": False, "train__microbatches": 2},
        )
    ],
    ids=str,
)
def test_accumulation_and_meshes_change_nothing(overrides):
    got, want = run(**overrides), run()
    assert [check for check in compare(got, want) if not check.passed] == []
    for name in ("terms.draft_loss", "terms.acceptance_rate", "mtp.ffn.load", "mtp.mla.max_logit"):
        np.testing.assert_allclose(got.reports[0][name], want.reports[0][name], rtol=1e-4)


def test_the_overlaps_gradient_is_that_of_the_formula():
    rng = np.random.default_rng(0)
    shapes = (11, 8), (11, 8), (8, 30), (11,)
    draft, target, head, weights = (np.float32(rng.standard_normal(shape)) for shape in shapes)

    def formula(x):
        return jnp.log(jnp.minimum(jax.nn.softmax(x @ head), jax.nn.softmax(target @ head)).sum(-1))

    got, want = (
        jax.jit(jax.value_and_grad(lambda x, f=f: f(x) @ weights))(draft)
        for f in (lambda x: log_overlap(x, target, head, chunk=4), formula)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, want)


def test_the_attentions_gradient_is_that_of_one_masked_softmax(monkeypatch):
    """Over several blocks, the last of them partly filled."""
    monkeypatch.setattr(mtp, "_BLOCK", 4)
    model, rng = Model(program().config.model), np.random.default_rng(0)
    mla, ids = fill(model, random_weights(model)).mtp.mla, segments([6, 4], [1, 7], length=10)
    a, latents, weights = (np.float32(rng.normal(size=(2, 10, *x))) for x in ((32,), (4, 24), (32,)))
    earlier = (ids[:, :, None] == ids[:, None]) & np.tri(10, dtype=bool)
    visible = np.concatenate([earlier, *[np.broadcast_to(np.eye(10, dtype=bool), earlier.shape)] * 2], -1)

    def ours(a, mla, latents):
        return mtp._attention(a, mla, latents, 2, ids, Tokens(ids, model.setup))[0]

    def dense(a, mla, latents):
        q, own, expanding = mla.inputs(x := mla.read.normalize(a))
        k, v = mtp.expand_latent(expanding, jnp.concatenate([latents[:, :, 0], latents[:, :, 1], own], 1))
        logits = jnp.einsum("bthk,bshk->bhts", q, k) / np.sqrt(q.shape[-1])
        p = jax.nn.softmax(jnp.where(visible[:, None], logits, -jnp.inf))
        return a + mla.output(jnp.einsum("bhts,bshv->bthv", p, v), x)

    got, want = (
        jax.jit(jax.value_and_grad(lambda x, f=f: (f(*x) * weights).sum()))((a, mla, latents))
        for f in (ours, dense)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, want)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.long
def test_a_long_quantised_step_has_no_large_array_and_no_backward_pass_of_the_target():
    sizes = {"train__seq_len": 8192, "train__batch_size": 1, "model__vocab_size": 8192, "draft__unroll": 7}
    step = program(**sizes, qat__start_step=1, compute__dtype="bfloat16").trace()
    found = list(equations(step.jaxpr.jaxpr))
    assert max(np.prod(x.aval.shape) for each in found for x in each.outvars) <= 8192**2 / 4
    functions = {
        frame.function_name
        for each in found
        if "transpose" in str(each.source_info.name_stack) and each.source_info.traceback
        for frame in each.source_info.traceback.frames
    }
    assert "_attention" in functions and "_sublayer" not in functions


@pytest.mark.parametrize(
    ("blocks", "taps"), [(1, (1, 1)), (2, (1, 2)), (3, (1, 2)), (4, (1, 4)), (8, (1, 4))]
)
def test_it_reads_the_first_and_fourth_blocks_if_there_are_so_many(blocks, taps):
    assert Model(dataclasses.replace(program().config.model, num_hidden_layers=blocks)).mtp.taps == taps


@pytest.mark.long
def test_under_lora_only_the_mtp_layers_adapters_and_its_fusion_train():
    tuned = program(lora__rank=2, qat__start_step=0)
    changes = run_steps(tuned, random_state(tuned), BATCHES[:1]).changes
    changed = {path for path, x in changes.items() if x.any()}
    assert changed == {x for x in changes if x.startswith("mtp.") and "_lora_" in x} | {"mtp.fuse"}
