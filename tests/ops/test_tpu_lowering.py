"""The Pallas KDA kernel lowers to Mosaic at K3's sizes. Unlike compiling it, that needs no libtpu."""

import jax
import pytest
from jax.sharding import PartitionSpec as P

from scripts.compile_tpu_kernels import CASES, CHIPS


@pytest.mark.parametrize("name", ["KDA", pytest.param("KDA, context shard", marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["TPU v5p", pytest.param("TPU v6 lite", marks=pytest.mark.long)])
def test_kda_and_its_gradient_lower(name, kind):
    case = CASES[name]
    fields = {"device_kind": kind, "num_cores": 1, "platform": "tpu"}
    mesh = jax.sharding.AbstractMesh(
        (CHIPS,), ("context",), abstract_device=jax.sharding.AbstractDevice(**fields)
    )
    step = jax.shard_map(case.value_and_gradients, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(step).trace(case.floats, case.others).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == case.kernels
