"""Reads a Variable from released tensors so that no two hosts of a replica fetch the same bytes.

A device's shard is mostly a few columns of each matrix, which lie all over a file. So each device is given a
run of whole rows, and the devices that share a matrix then exchange them, one layer at a time.
"""

import itertools
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from k3train.checkpoint.hf.layout import Tensor
from k3train.errors import K3Error
from k3train.runtime import hosts


def read_together(
    tensors: Mapping[tuple[int, ...], Tensor],
    read: Callable[[Tensor, range], np.ndarray],
    convert: Callable[[Array], Array],
    like: jax.ShapeDtypeStruct,
    sharding: NamedSharding,
) -> Array:
    """Every host calls this, and all raise if the reading fails on any.

    Args:
        tensors: By their place along the Variable's stacked axes.
        read: Gives some rows of a tensor.
        convert: Takes one tensor from the released layout to ours.
    """
    mesh, shape, local = sharding.mesh, like.shape, sharding.shard_shape(like.shape)
    depth, (height, *rest) = next((len(place), tensor.shape) for place, tensor in tensors.items())
    axes = [jax.tree.leaves(names) for names in (*sharding.spec, *[None] * (len(shape) - len(sharding.spec)))]
    # Replicas may be joined by slow links, so each reads for itself.
    apart = {"replica", *itertools.chain(*axes[:depth])}
    group = tuple(name for name in mesh.axis_names if name not in apart)
    layers, experts = (*local[:depth], 1, 1)[:2]
    run = -(-experts * height // math.prod(mesh.shape[name] for name in group))
    regions = sharding.addressable_devices_indices_map(shape)
    failures: list[K3Error] = []

    def rows_of(device: int) -> np.ndarray:
        at = np.unravel_index(device, mesh.axis_sizes)
        position = dict(zip(mesh.axis_names, at, strict=True))
        rank = np.ravel_multi_index([position[name] for name in group], [mesh.shape[name] for name in group])
        start, block = run * int(rank), np.zeros((layers, run, *rest), like.dtype)
        cuts = regions[mesh.devices[at]] or (slice(None),) * depth
        own = (range(size)[cut] for size, cut in zip(shape[:depth], cuts, strict=False))
        for number, place in enumerate(itertools.product(*own)):
            layer, expert = divmod(number, experts)
            skipped = start - expert * height
            if (rows := range(max(skipped, 0), min(skipped + run, height))) and not failures:
                try:
                    block[layer, rows.start - skipped : rows.stop - skipped] = read(tensors[place], rows)
                except K3Error as error:
                    failures.append(error)
        return block

    def exchange(rows: Array) -> Array:
        whole = jax.lax.all_gather(rows, group, tiled=True)[: experts * height]
        x = jax.vmap(convert)(whole.reshape(experts, height, *rest))
        for axis, (names, size) in enumerate(zip(axes[depth:], local[depth:], strict=True), 1):
            if names:
                x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(tuple(names)) * size, size, axis)
        return x

    spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    staged = jax.make_array_from_callback(
        (mesh.size * layers, run, *rest),
        spread,
        lambda index: rows_of((index[0].start or 0) // layers),  # type: ignore[index]
    )
    with hosts.sync_errors():
        if failures:
            raise failures[0]
    shards = jax.shard_map(
        lambda block: jax.lax.map(exchange, block).reshape(local),
        mesh=mesh,
        in_specs=spread.spec,
        out_specs=sharding.spec,
        check_vma=False,
    )
    return jax.jit(shards, out_shardings=sharding)(staged)
