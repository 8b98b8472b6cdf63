"""On CPU devices, a collective that could start beside a loop must not be taken for one of the loop's."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import xla

import k3train
from k3train.config.execution import MeshConfig
from k3train.core.cpu_collectives import delay_loops
from k3train.core.mesh import build_mesh
from tests.toys import config

X, Y = np.random.default_rng(0).normal(0, 0.1, (2, 64, 64)).astype(np.float32)


def compiled_text(steps):
    """The last sum does not depend on the loop, but is deeper, so XLA schedules it after the loop."""

    def local(x, y):
        total = jax.lax.scan(lambda x, _: (jax.lax.psum(jnp.sin(x), "data") / 2, None), x, length=steps)[0]
        for _ in range(8):
            y = jnp.sin(y @ y)
        return total, jax.lax.psum(y, "data")

    mesh = build_mesh(MeshConfig(), jax.devices()[:2])
    function = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))
    compiled, want = function.lower(X, Y).compile(), X
    for _ in range(steps):
        want = np.sin(want)
    np.testing.assert_allclose(compiled(X, Y)[0], want, atol=1e-6)
    return compiled.as_text()


def test_each_collective_has_a_channel_of_its_own():
    channels = re.findall(r"channel_id=(\d+)", compiled_text(3))
    assert len(set(channels)) == len(channels) == 2


def test_between_processes_a_loop_follows_the_collectives_that_do_not_need_it():
    def order(text):
        return re.findall(r" (while|all-reduce)\(", text.partition("ENTRY")[2])

    assert order(compiled_text(4)) == ["while", "all-reduce"]
    where = {"name": "test", "stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}
    xla.register_hlo_module_transformation(delay_loops, **where)
    try:
        assert order(compiled_text(5)) == ["all-reduce", "while"]
    finally:
        xla.clear_hlo_module_transformation(**where)


@pytest.mark.long
def test_a_scanned_stack_trains_on_two_devices_as_on_one(tmp_path):
    """With one channel for all, this run hung or went wrong within a few hundred steps."""
    sizes = {"num_hidden_layers": 2, "full_attn_layers": "()", "first_k_dense_replace": 2}
    cfg = config(**{f"model__{name}": x for name, x in sizes.items()}, train__steps=400, eval__every=0)
    losses = []
    for count in (1, 2):
        k3train.train(cfg, tmp_path / str(count), devices=jax.devices()[:count])
        losses.append([json.loads(line)["loss"] for line in (tmp_path / str(count) / "metrics.jsonl").open()])
    np.testing.assert_allclose(*losses, atol=1e-3)
