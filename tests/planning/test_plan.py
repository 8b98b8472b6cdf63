import dataclasses
import functools
import json
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.interpreters import partial_eval

import k3train
from k3train.checks.costs import collective_bytes, matmul_flops
from k3train.cli.main import main
from k3train.config.execution import MeshConfig
from k3train.config.files import load_config
from k3train.core.hardware import HARDWARE
from k3train.core.mesh import STORAGE_AXES, device_count, place
from k3train.core.params import fill
from k3train.execution.model import Model
from k3train.model.setup import Setup
from k3train.objectives.registry import objective_for
from k3train.planning.plan import plan_as_given, suggest
from k3train.trainer.program import Program
from k3train.trainer.step import gradients
from tests.toys import UNSHARDED, config, random_batch


def plan(capsys, *arguments):
    assert main(["plan", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def on_its_mesh(preset="smoke", **overrides):
    cfg = config(preset, **overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


@pytest.mark.parametrize(
    ("preset", "hardware", "devices"),
    [
        ("one_gpu", "h100", 1),
        ("one_node", "h100", 8),
        ("pod", "v5p", 256),
        ("k3", "v5p", 2048),
        ("k3", "h100", 2048),
    ],
)
def test_each_presets_own_mesh_fits(preset, hardware, devices):
    assert (
        plan_as_given(config(preset), devices, HARDWARE[hardware]).bytes_per_device
        < HARDWARE[hardware].memory_bytes
    )


def test_the_command(capsys):
    found = plan(
        capsys,
        "--config",
        "one_node",
        "--hardware",
        "H100",
        "--devices",
        "16",
        "--config.train.microbatches=8",
    )
    assert found["mesh"] == {"replica": 1, "stage": 1, "data": 2, "expert": 8, "context": 1}
    assert found["fits"] and found["bytes_per_device"] == sum(found["bytes_by_kind"].values())
    found = plan(capsys, "--config", "k3", "--hardware", "h100", "--devices", "8")
    assert math.prod(found["mesh"].values()) == 8 and not found["fits"] and found["suggested"] is None
    assert main(["plan", "--config", "smoke", "--config.mesh.stage=2", "--config.train.microbatches=4"]) == 0
    assert "25.0%" in capsys.readouterr().out
    assert main(["plan", "--config", "smoke", "--hardware", "abacus"]) == 2
    assert main(["plan", "--config", "smoke", "--devices", "3"]) == 2


def test_a_suggestion_can_be_pasted_and_respects_tpu_slices(capsys):
    arguments = "--config", "pod", "--hardware", "v6e", "--devices", "512"
    found = plan(capsys, *arguments)
    assert found["mesh_is_suggested"] and found["mesh"]["replica"] == 2
    arguments = *arguments[:3], "v5p", *arguments[4:]
    pasted = plan(capsys, *arguments, *plan(capsys, *arguments)["suggested"].split())
    assert pasted["fits"] and not pasted["mesh_is_suggested"]
    assert main(["plan", *arguments, "--config.mesh.stage=5"]) == 2


def test_accelerators_get_the_real_ragged_exchange_and_narrow_weights():
    program = on_its_mesh(mesh__expert=2, compute__dtype="bfloat16", model__num_hidden_layers=2)
    model = Model(program.config.model, dataclasses.replace(program.setup, platform="tpu"), program.mesh)
    batch = program.put(random_batch(8, 64, 288))
    text = str(
        jax.make_jaxpr(functools.partial(gradients, program.objective))(
            fill(model, program.abstract_state.params | program.abstract_state.biases), batch
        )
    )
    assert "ragged_all_to_all" in text
    assert {kind for kind in re.findall(r"(\w+)\[[\d,]*288[\d,]*\] = all_(?:gather|to_all)", text)} == {
        "bf16"
    }
    assert set(re.findall(r"(\w+)\[[\d,]*\] = reduce_scatter", text)) == {"f32"}


@settings(max_examples=10)
@given(st.sampled_from(sorted(HARDWARE)), st.sampled_from([1, 2, 4, 8, 16, 64, 512]))
def test_a_suggestion_is_a_valid_config_for_those_devices(name, devices):
    found = suggest(config("one_gpu"), HARDWARE[name], devices)
    assert plan_as_given(found.config, devices, HARDWARE[name]) == found


@given(st.tuples(*[st.integers(1, 6)] * 4), st.tuples(*[st.integers(1, 48)] * 3))
def test_a_placement_divides_the_tensor_and_uses_each_axis_once(sizes, shape):
    mesh = MeshConfig(replica=2, **dict(zip(STORAGE_AXES, sizes, strict=True)))
    placement = place(shape, ("embed", "heads", "taps"), mesh)
    used = sum(placement, ())
    assert len(set(used)) == len(used) and "replica" not in used and placement[2] == ()
    assert all(size % device_count(mesh, axes) == 0 for size, axes in zip(shape, placement, strict=True))
    assert all("stage" not in axes[:-1] for axes in placement)


@pytest.mark.parametrize("mesh", [{"data": 8}, {"stage": 2, "data": 2, "expert": 2, "context": 2}])
def test_state_bytes_fall_in_proportion_to_the_devices(mesh):
    def state_bytes(program):
        leaves = jax.tree.leaves(program.abstract_state)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    program = on_its_mesh("bench", **{f"mesh__{axis}": size for axis, size in mesh.items()})
    assert state_bytes(program) * program.mesh.size == pytest.approx(
        state_bytes(on_its_mesh("bench")), rel=1e-3
    )
    estimate = plan_as_given(program.config, program.mesh.size).memory
    assert estimate["weights"] + estimate["optimizer"] == pytest.approx(state_bytes(program), abs=64)


@pytest.mark.parametrize("remat", ["full", pytest.param("none", marks=pytest.mark.long)])
def test_the_mtp_layer_adds_about_what_its_backward_pass_keeps(remat):
    def activations(weight):
        # A vocabulary so large that the logits are recomputed, as they are at scale.
        sizes = {"model__num_hidden_layers": 2, "train__batch_size": 512, "model__vocab_size": 4096}
        cfg = config(**sizes, model__mtp_layers=1, train__mtp_weight=weight, compute__remat=remat)

        def backward(model, batch):
            return jax.vjp(lambda model: objective_for(cfg).values(model, batch)[0], model)[1]

        kept = jax.eval_shape(backward, Model(cfg.model, Setup(cfg.compute)), random_batch(512, 64, 288))
        traced = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))
        return np.array([plan_as_given(cfg, 1).memory["activations"], traced])

    estimated, traced = activations(0.3) - activations(0)
    assert estimated == pytest.approx(traced, rel=0.3)


def test_replicas_exchange_gradients_and_never_weights():
    assert set(collective_bytes(on_its_mesh(mesh__replica=4).trace().jaxpr)) == {"psum", "pmax"}


@pytest.mark.long
@pytest.mark.parametrize(("stages", "interleave"), [(4, 3), (8, 1)])
def test_stages_share_the_work_of_k3s_93_layers(stages, interleave):
    rows = {**UNSHARDED, "train__batch_size": 16, "train__microbatches": 16}
    staged = on_its_mesh("k3", **rows | {"mesh__stage": stages, "mesh__interleave": interleave})
    each, total = (matmul_flops(program.trace().jaxpr) for program in (staged, on_its_mesh("k3", **rows)))
    bubble = plan_as_given(staged.config, stages).bubble
    print(f"{stages} stages: {each / total:.4f} of the total, against {(1 + bubble) / stages:.4f}")
    assert 1 / stages < each / total <= 1.1 * (1 + bubble) / stages


@pytest.mark.long
@pytest.mark.parametrize("stages", [1, 2])
def test_only_an_outermost_scan_stacks_offloaded_activations(stages):
    """XLA keeps on the device what an inner scan stacks, and no weight may be stacked with them."""
    sizes = {"model__num_hidden_layers": 33, "model__attn_res_block_size": 8, "train__seq_len": 40}

    def stacked(offload):
        def walk(jaxpr, depth):
            for equation in jaxpr.eqns:
                scan = equation.primitive.name == "scan"
                yield from ((depth, variable.aval) for variable in equation.outvars if scan)
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from walk(inner, depth + scan)

        cfg = config(**sizes, mesh__stage=stages, compute__offload_activations=offload)
        traced = Program(cfg, jax.devices()[:stages]).trace().jaxpr.jaxpr
        return list(walk(partial_eval.dce_jaxpr(traced, [True] * len(traced.outvars))[0], 0))

    plain, offloaded = stacked(False), stacked(True)
    on_host = [(depth, x) for depth, x in offloaded if x.memory_space == jax.memory.Space.Host]
    assert on_host and all(depth == 0 and x.shape[-2:] == (40, 32) for depth, x in on_host)
    before, after = (sum(x.size for depth, x in found if depth == 0) for found in (plain, offloaded))
    assert after < 1.05 * before
    assert sum(x.size for _, x in on_host) >= 2 * 24 * (8 * 40 * 32)  # The repeated layers' inputs.


def test_a_run_that_samples_counts_its_caches(capsys):
    from k3train.inference.runner import Runner
    from k3train.inference.sizes import rollout_sizes

    keys = {"objective": "rl", "rl.environment": "own.py", "rl.rows": 4096, "rl.cache_blocks": 8}
    cfg = load_config("smoke", keys)
    runner = Runner(k3train.build(cfg), rollout_sizes(cfg.rl, 4096, cfg.train.seq_len))
    real = sum(x.nbytes for x in jax.tree.leaves(runner.cache))
    found = plan(capsys, "--config", "smoke", *(f"--config.{key}={x}" for key, x in keys.items()))
    kinds = found["bytes_by_kind"]
    assert found["bytes_per_device"] == 3 * kinds["weights"] + kinds["optimizer"] + real
