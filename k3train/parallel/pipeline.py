"""The interleaved pipeline schedule, over the `stage` axis.

The layers are cut into `stages * interleave` chunks, and chunk `c` lives on stage `c % stages`, as its
virtual stage `c // stages`. Microbatches enter in groups of `stages`, and each group goes round the ring
`interleave` times. The backward pass is the same schedule in reverse.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.stats import empty_like, merge
from k3train.ops.buffers import choose


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How a step's microbatches are run: `rounds` times, each stage feeds `per_stage` of them in.

    With one stage, those go through a layer together.
    """

    mesh: MeshConfig
    microbatches: int

    @property
    def per_stage(self) -> int:
        return -(-min(self.mesh.in_flight or self.microbatches, self.microbatches) // self.mesh.stage)

    @property
    def rounds(self) -> int:
        return -(-self.microbatches // (self.per_stage * self.mesh.stage))

    @property
    def ticks(self) -> int:
        """In one round."""
        return self.mesh.stage * (self.per_stage * self.mesh.interleave + 1) - 1

    @property
    def bubble(self) -> float:
        """A stage's idle ticks over its useful ones."""
        return self.rounds * self.ticks / (self.microbatches * self.mesh.interleave) - 1

    def own_rows(self, rows: Array) -> Array:
        """`[rounds, rows, ...]`: this stage's share of the rows. Rows of zeros, all padding, fill it up."""
        size, stages = len(rows) // self.microbatches, self.mesh.stage
        missing = self.rounds * stages * self.per_stage * size - len(rows)
        rows = jnp.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1))
        rows = rows.reshape(self.rounds, stages, -1, *rows.shape[1:])
        return rows[:, jax.lax.axis_index("stage") if stages > 1 else 0]


def run_pipeline(
    schedule: Schedule,
    enter: Callable[[Array], Any],
    run_chunk: Callable[[Any, Array, Array, Array], tuple[Any, Any]],
    leave: Callable[[Any], Array],
) -> tuple[Array, Any]:
    """One round: the results of this stage's own microbatches, and its statistics by virtual stage.

    Args:
        enter: microbatch -> the carry that enters the first chunk.
        run_chunk: (carry, microbatch, virtual, busy) -> carry, and statistics that are empty unless busy.
        leave: the carry that leaves the last chunk -> the result.
    """
    stages, interleave = schedule.mesh.stage, schedule.mesh.interleave
    count, stage = stages * schedule.per_stage, jax.lax.axis_index("stage")
    ring = [(rank, (rank + 1) % stages) for rank in range(stages)]

    def tick(state: tuple[Any, Array, Any], time: Array) -> tuple[tuple[Any, Array, Any], None]:
        carry, results, totals = state
        local = jnp.clip(time - stage, 0, count * interleave - 1)
        busy, virtual = local == time - stage, local // stages % interleave
        microbatch = local // (stages * interleave) * stages + local % stages
        fresh, done = (
            (stage == 0) & (virtual == 0),
            busy & (stage == stages - 1) & (virtual == interleave - 1),
        )
        carry = jax.tree.map(functools.partial(choose, fresh), enter(microbatch), carry)
        carry, stats = run_chunk(carry, microbatch, virtual, busy)
        results = results.at[microbatch].add(choose(done, leave(carry), 0))
        stats = merge(jax.tree.map(lambda x: x[virtual], totals), stats)
        totals = jax.tree.map(lambda x, new: x.at[virtual].set(new), totals, stats)
        return (jax.lax.ppermute(carry, "stage", ring), results, totals), None

    zero = jnp.zeros((), jnp.int32)
    carry, stats = jax.eval_shape(lambda: run_chunk(enter(zero), zero, zero, zero > 0))
    result = jax.eval_shape(leave, carry)
    start = (
        jax.tree.map(jnp.zeros_like, carry),
        jnp.zeros((count, *result.shape), result.dtype),
        empty_like(jax.tree.map(lambda x: jax.ShapeDtypeStruct((interleave, *x.shape), x.dtype), stats)),
    )
    (_, results, totals), _ = jax.lax.scan(tick, start, jnp.arange(schedule.ticks))
    return jax.lax.psum_scatter(results, "stage", tiled=True), totals
