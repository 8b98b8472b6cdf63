"""A batch of preference pairs, and sums over each side of one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.data.batch import Batch


class Pairs(NamedTuple):
    inputs: Any
    targets: Any
    segment_ids: Any
    weights: Any
    starts: Any  # float32: 1 at each pair's first token
    reference: Any  # float32: over a side's scored targets, it adds up to the reference's log-probability


def as_pairs(batch: Batch, reference_BT: np.ndarray) -> Pairs:
    ids_BT = batch.segment_ids
    starts_BT = (np.diff(ids_BT, prepend=0) != 0) & (ids_BT % 2 == 1)
    return Pairs(*batch[:4], starts_BT.astype(np.float32), reference_BT)


def sums_by_side(x_BT: Array, segment_ids_BT: Array, mesh: MeshConfig) -> tuple[Array, Array]:
    """At each token of a chosen side: the sums of `x` over that side, and over the rejected one."""
    segments = x_BT.shape[1] * mesh.context + 2
    sums_BS = jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, segments))(x_BT, segment_ids_BT)
    sums_BS = jax.lax.psum(sums_BS, "context") if mesh.context > 1 else sums_BS
    chosen_BT, rejected_BT = (jnp.take_along_axis(sums_BS, segment_ids_BT + side, 1) for side in (0, 1))
    return chosen_BT, rejected_BT
