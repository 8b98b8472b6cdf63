"""Where any optimiser's state lies on the mesh, and how much room it takes there."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from k3train.config.execution import MeshConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.core.mesh import Placement, device_count
from k3train.core.params import ParamSpec
from k3train.optim.recipe import build_optimizer

Params = Mapping[str, nnx.Param]


def _placement(path: tuple, shape: tuple[int, ...], params: Params, mesh: MeshConfig) -> Placement:
    """Each axis is split as its parameter's next axis of the same size is, as suits a factored moment.

    A leaf's parameter is the one that it is stored under, or else the first of its shape.
    """
    named = [params[entry.key] for entry in path if getattr(entry, "key", None) in params]
    owners = named or [node for node in params.values() if node.get_value().shape == shape]
    if not owners:
        return ((),) * len(shape)
    sizes, found, start = owners[0].get_value().shape, [], 0
    split = owners[0].spec.placement(mesh, len(sizes))
    for size in shape:
        if matches := size in sizes[start:]:
            start = sizes.index(size, start) + 1
        found.append(split[start - 1] if matches else ())
    return tuple(found)


def state_specs(state: Any, params: Params, mesh: MeshConfig) -> Any:
    """The PartitionSpec of each leaf of `state`."""
    return jax.tree.map_with_path(
        lambda path, x: PartitionSpec(*(axes or None for axes in _placement(path, x.shape, params, mesh))),
        state,
    )


@functools.cache
def _leaves(cfg: OptimizerConfig, params: tuple[tuple[str, ParamSpec, jax.ShapeDtypeStruct], ...]) -> list:
    optimizer = build_optimizer(cfg, {path: spec for path, spec, _ in params}, 0.0, jnp.float32)
    return jax.tree.leaves_with_path(jax.eval_shape(optimizer.init, {path: x for path, _, x in params}))


def state_bytes(cfg: OptimizerConfig, params: Params, mesh: MeshConfig) -> int:
    """One device's share, without the counters. `params` hold shapes alone."""
    leaves = _leaves(cfg, tuple((path, node.spec, node.get_value()) for path, node in params.items()))
    shards = (device_count(mesh, sum(_placement(path, x.shape, params, mesh), ())) for path, x in leaves)
    sizes = (math.prod(x.shape) * x.dtype.itemsize * (x.ndim > 0) for _, x in leaves)
    return sum(size // count for size, count in zip(sizes, shards, strict=True))
