import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from k3train.config.execution import MeshConfig
from k3train.core.stats import Sum
from k3train.parallel.pipeline import Schedule, run_pipeline


@pytest.mark.parametrize(("stages", "interleave", "microbatches"), [(2, 1, 2), (4, 3, 8), (3, 2, 3)])
def test_every_microbatch_meets_every_chunk_once_and_in_order(stages, interleave, microbatches):
    schedule = Schedule(MeshConfig(stage=stages, interleave=interleave), microbatches)

    def run_chunk(carry, microbatch, virtual, busy):
        chunk = virtual * stages + jax.lax.axis_index("stage")
        return 3 * carry + chunk + microbatch, Sum(busy.astype(int))

    def local():
        results, ticks = run_pipeline(schedule, lambda microbatch: 7 * microbatch, run_chunk, lambda x: x)
        return results, ticks.value

    mesh = jax.make_mesh((stages,), ("stage",), devices=jax.devices()[:stages])
    results, ticks = jax.jit(
        jax.shard_map(local, mesh=mesh, in_specs=(), out_specs=P("stage"), check_vma=False)
    )()
    want = 7 * np.arange(microbatches)
    for chunk in range(stages * interleave):
        want = 3 * want + chunk + np.arange(microbatches)
    np.testing.assert_array_equal(results, want)
    np.testing.assert_array_equal(ticks, np.full(stages * interleave, microbatches))
    assert schedule.bubble == pytest.approx((stages - 1) / (microbatches * interleave))


def test_microbatches_that_do_not_fill_a_round_count_as_bubble():
    assert Schedule(MeshConfig(stage=2), 1).bubble == 2
    assert Schedule(MeshConfig(stage=2, in_flight=2), 8).bubble == 0.5
    assert Schedule(MeshConfig(), 8).bubble == 0
