import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from k3train.checks.hlo import collectives
from k3train.config.execution import MeshConfig
from k3train.core.params import fill
from k3train.execution.model import Model
from k3train.model.setup import Setup, Tokens
from tests.toys import config, random_weights, segments
from tests.vectors import error

MODEL = Model(config(model__kda_num_heads=3).model)
ROWS = P(None, "context")


def layer(kind):
    weights = random_weights(MODEL)
    # Weak and distinct decays, so that every shard's state still matters at the row's end.
    weights["stack.kda.dt_bias"] -= np.float32([3, 4, 6])[:, None]
    weights["stack.kda.A_log"] *= 0.1
    return jax.tree.map(lambda x: x[0], fill(MODEL, weights).stack[kind])


@functools.cache
def with_gradients(shards):
    setup = Setup(mesh=MeshConfig(context=shards))

    def local(module, x, ids, cotangent):
        y, pull_back = jax.vjp(lambda module, x: module(x, Tokens(ids, setup))[0], module, x)
        d_module, dx = pull_back(cotangent)
        return y, dx, jax.lax.psum(d_module, "context")

    mesh = jax.make_mesh(
        (shards,), ("context",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:shards]
    )
    specs = {"in_specs": (P(), ROWS, ROWS, ROWS), "out_specs": (ROWS, ROWS, P())}
    return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=False, **specs))


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("kind", ["kda", "mla"])
def test_shards_match_the_whole_row_wherever_documents_end(kind, shards):
    edges = [[36 + shift, 36 - shift] for shift in range(-3, 4)]
    ids = segments([72], [17, 1, 1, 1, 30], [5, 2], *edges, length=72)
    x, cotangent = np.random.default_rng(0).standard_normal((2, *ids.shape, 32), np.float32)
    got, want = (with_gradients(n)(layer(kind), x, ids, cotangent) for n in (shards, 1))
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert error(a, b) < 2e-5, path


def test_kda_traffic_does_not_grow_with_the_row():
    def traffic(length):
        x = np.zeros((1, length, 32), np.float32)
        text = with_gradients(4).lower(layer("kda"), x, np.ones((1, length), np.int32), x).compile().as_text()
        return sorted((each.opcode, each.bytes) for each in collectives(text))

    short = traffic(128)
    assert short == traffic(1024)
    # Four ranks' (M, Z) for three heads of 16.
    assert [size for kind, size in short if kind == "all-gather"] == [4 * 3 * 2 * 16 * 16 * 4]
