"""Changing the mesh changes speed and nothing else."""

import functools
import itertools

import jax
import numpy as np
import pytest

import k3train
from k3train.checks.equivalence import STEPS, compare, routing_flips, run_steps
from k3train.core.mesh import AXES, device_count
from k3train.execution import stream
from k3train.execution.kernels import OPS
from k3train.ops import mx
from k3train.trainer.program import Program
from tests.toys import config, random_batch, random_state
from tests.vectors import REFERENCE, error, vectors

BATCHES = [random_batch(8, 64, 288, seed) for seed in range(STEPS)]
# These models are so small that their weights would be kept.
STREAM = {"keep_weights": False}


@functools.lru_cache(2)
def program(**overrides):
    # The threshold is low enough that QK-Clip acts.
    cfg = config(optimizer__qk_clip=3.0, **overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


@functools.cache
def trajectory(**overrides):
    return run_steps(program(**overrides), random_state(program(**overrides)), BATCHES)


def case(long=False, **sizes):
    overrides = {name if "__" in name else f"mesh__{name}": size for name, size in sizes.items()}
    name = "-".join(f"{key.split('__')[-1]}={value}" for key, value in sizes.items())
    return pytest.param(overrides, id=name, marks=[pytest.mark.long] * long)


def pairs():
    """On 8 devices. The stages get microbatches that fill the pipeline, or do not."""
    for a, b in itertools.combinations(AXES, 2):
        sizes = {a: 2, b: 4} if b != "stage" else {a: 4, b: 2}
        if "stage" in sizes:
            sizes["train__microbatches"] = 1 if "data" in sizes else 2
        yield case(long=True, **sizes)


@pytest.mark.parametrize(
    "overrides",
    [
        case(stage=2, data=2, expert=2, context=2, train__microbatches=2),
        case(expert=4, domain=2, train__microbatches=2, compute__offload_activations=True, **STREAM),
        case(long=True, data=2, expert=2, context=2, domain=4, gradient_dtype="float32", **STREAM),
        case(long=True, data=2, in_flight=3, train__microbatches=4, compute__remat="full", **STREAM),
        case(long=True, expert=8, domain=4, loans=0, compute__remat="matmuls", **STREAM),
        case(long=True, expert=2, domain=1, compute__scan_layers=False, **STREAM),
        case(long=True, data=2, train__microbatches=2, compute__remat="none", **STREAM),
        case(long=True, stage=2, expert=4, domain=2, train__microbatches=2, **STREAM),
        case(long=True, expert=4, context=2, dispatch="plain", compute__remat="none"),
        case(
            long=True,
            train__microbatches=4,
            compute__offload_activations=True,
            compute__offload_optimizer=True,
        ),
        *(case(long=True, **{axis: 8}) for axis in ("replica", "data", "expert", "context")),
        *pairs(),
        case(long=True, stage=2, expert=2, train__microbatches=2, compute__offload_activations=True),
        case(long=True, expert=2, context=2, **{f"compute__{op}": "pallas_interpret" for op in OPS[:3]}),
    ],
)
def test_matches_one_device(overrides):
    got, want = trajectory(**overrides), trajectory()
    assert [check for check in compare(got, want) if not check.passed] == []
    assert_same_statistics(got, want)
    assert want.reports[0]["stack.mla.max_logit"].max() > 3


# Random adapters at the default scale would double the weights, and rounding would decide the gradients.
PACKED = {"lora__rank": 4, "lora__alpha": 1, "lora__token_ids": (3, 200), "qat__start_step": 0}
PACKED["model__num_hidden_layers"] = 3
ON_EXPERTS = PACKED | {"qat__start_step": None, "lora__targets": ("attention", "routed_experts")}
ON_EXPERTS["model__mtp_layers"] = 1


@pytest.mark.parametrize(
    ("tuning", "overrides"),
    [
        pytest.param(tuning, each.values[0], id=f"{name}-{each.id}", marks=pytest.mark.long)
        for name, tuning, each in [
            ("packed", PACKED, case(stage=2, expert=2, context=2, train__microbatches=2)),
            ("packed", PACKED, case(data=2, expert=4, domain=2, train__microbatches=1, **STREAM)),
            ("experts", ON_EXPERTS, case(data=2, expert=2, train__microbatches=2, **STREAM)),
        ]
    ],
)
def test_adapters_match_one_device(tuning, overrides, monkeypatch):
    """The experts' inputs are not rounded to 8 bits: one that lies on a tie moves a gradient by 1%."""
    monkeypatch.setattr(mx, "fake_quantize", lambda x, element, rule: x)
    got, want = trajectory(**tuning, **overrides), trajectory(**tuning)
    assert [check for check in compare(got, want) if not check.passed] == []
    assert all(x.any() == ("_lora_" in path) for path, x in got.changes.items())


@pytest.mark.long
def test_the_order_of_a_gpus_transfers_matches_one_device(monkeypatch):
    monkeypatch.setattr(stream, "SEALING", ("cpu",))
    overrides = case(data=2, expert=4, domain=2, compute__offload_activations=True, **STREAM).values[0]
    assert "trip-count-one" in program(**overrides).lower().as_text()
    test_matches_one_device(overrides)


@pytest.mark.long
def test_triton_kernels_on_a_mesh_match_one_device():
    """The interpreter is slow, so this is two steps on two rows, with one layer of each kind."""
    small = {"model__num_hidden_layers": 2, "train__batch_size": 2}
    kernels = {f"compute__{op}": "triton" for op in OPS}
    programs = program(**small, **kernels, mesh__expert=2, mesh__context=2), program(**small)
    assert all(programs[0].config.model.layers_of(kind) for kind in ("kda", "mla", "moe"))
    batches = [random_batch(2, 64, 288, seed) for seed in range(2)]
    got, want = (run_steps(each, random_state(each), batches) for each in programs)
    assert [check for check in compare(got, want) if not check.passed] == []
    assert_same_statistics(got, want, batches[0])


def assert_same_statistics(got, want, batch=BATCHES[0]):
    """So bubbles, padding layers, recomputation and copies count for nothing."""
    assert (want.reports[0]["stack.moe.load"].sum(1) == 2 * (batch.segment_ids != 0).sum()).all()
    for name, expected in want.reports[0].items():
        exact = not np.issubdtype(expected.dtype, np.floating)
        assert error(got.reports[0][name], expected) <= (0 if exact else 5e-3 if "bias" in name else 1e-4), (
            name
        )


DEEP = {"model__num_hidden_layers": 13, "model__attn_res_block_size": 3, "model__first_k_dense_replace": 2}


@pytest.mark.parametrize(
    "overrides",
    [
        case(long=True, data=2, train__microbatches=2, **STREAM),
        case(long=True, stage=8, train__microbatches=8),
        case(long=True, stage=2, interleave=3, in_flight=4, train__microbatches=8),
    ],
)
def test_deep_stacks_match_one_device(overrides):
    """An expert here sees 100 tokens, so one near-tie that rounding flips moves its update by a tenth.

    So it takes the first of several sets of batches on which no route flips.
    """
    programs = program(**DEEP, **overrides), program(**DEEP)
    fresh = jax.device_get(programs[1].initial_state())
    for seed in range(24):
        batches = [BATCHES[0], *(random_batch(8, 64, 288, STEPS * seed + step) for step in range(1, STEPS))]
        got, want = (
            run_steps(each, jax.device_put(fresh, each.state_shardings), batches) for each in programs
        )
        checks, flips = compare(got, want), routing_flips(got, want)
        print(f"Seed {seed}: flips by step {flips}; {checks}")
        if not any(flips):
            break
    assert [check for check in checks if not check.passed] == []
    assert_same_statistics(got, want)


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides", [case(), case(compute__offload_activations=True), case(data=2, **STREAM)]
)
def test_fp8_activations_keep_the_loss_and_nearly_the_gradients(overrides):
    got, want = trajectory(compute__saved_activations="fp8", **overrides), trajectory()
    assert abs(got.losses[0] - want.losses[0]) < 1e-5
    a, b = (np.concatenate([x.ravel() for x in run.first_gradients.values()]) for run in (got, want))
    assert 1e-3 < np.linalg.norm(a - b) / np.linalg.norm(b) < 0.2


@pytest.mark.long
@pytest.mark.parametrize("mesh", [case(expert=2, context=2), case(data=4, expert=2, domain=1, **STREAM)])
def test_bfloat16_on_a_mesh_is_as_close_to_float32_as_on_one_device(mesh):
    """Every expert is chosen, from a run's first weights: else flipped routes, or random weights whose
    rounding alone moves the gradient by a third, would decide the result."""
    narrow = {"compute__dtype": "bfloat16"}
    programs = (program(model__num_experts=2, **overrides) for overrides in (narrow | mesh, narrow, {}))
    runs = [run_steps(each, each.initial_state(), BATCHES) for each in programs]
    sharded, single, exact = (
        np.concatenate([x.ravel() for x in run.first_gradients.values()]) for run in runs
    )
    errors = [np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (sharded, single)]
    print(f"Relative errors of the gradient, on the mesh and on one device: {errors}")
    assert np.abs(runs[0].losses - runs[2].losses).max() < 0.03
    assert errors[0] < 1.25 * errors[1] and errors[1] < 0.05


def test_a_loaded_model_gives_the_reference_logits_on_a_mesh():
    want = vectors(file="tiny/expected.safetensors")
    mesh = jax.make_mesh((2, 2, 2), ("context", "expert", "stage"), devices=jax.devices()[:8])
    model = k3train.load(REFERENCE / "tiny", mesh=mesh)
    assert model.lm_head[...].addressable_shards[0].data.size == model.lm_head[...].size // 8
    assert (
        error(model(want["input_ids"], segment_ids=want["packed.segment_ids"]), want["packed.logits"]) < 2e-4
    )
