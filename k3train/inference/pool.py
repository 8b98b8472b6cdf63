"""Copies between the rows' caches and the prefix cache's pool, which is a cache whose rows are one block.

Both are split over all devices, and any row may use any slot.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from k3train.core.mesh import AXES
from k3train.execution.model import ModelCache
from k3train.inference.cache import ROWS
from k3train.model.sublayer import Cache

# An index past the end of everything: it reads zeros, and what is written to it is dropped.
NOWHERE = 2**30


def on_devices(function: Callable, mesh: Mesh | None, in_specs: Any = ROWS) -> Callable:
    """Runs `function` on each device's rows."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=ROWS, check_vma=False)


def take(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(x: Array, index: Array, new: Array) -> Array:
    return x.at[index].set(new, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def copy(
    mesh: Mesh | None, block: int, source: ModelCache, target: ModelCache, states_2N: Array, pages_2M: Array
) -> ModelCache:
    """`target` with some of `source`. Each column of an index is a place in `source` and one in `target`.

    Lengths and states are counted in rows, and entries in pages of `block` tokens.
    """

    def move(index_2N: Array, x: Array, y: Array) -> Array:
        if mesh is None:
            return put(y, index_2N[1], take(x, index_2N[0]))
        device = jax.lax.axis_index(AXES)
        found = jax.lax.psum(take(x, index_2N[0] - device * len(x)), AXES)
        return put(y, index_2N[1] - device * len(y), found)

    def local(source: ModelCache, target: ModelCache, states_2N: Array, pages_2M: Array) -> ModelCache:
        def move_pages(x: Array, y: Array) -> Array:
            return move(pages_2M, *(each.reshape(-1, block, *each.shape[2:]) for each in (x, y))).reshape(
                y.shape
            )

        def layer(x: Cache, y: Cache) -> Cache:
            state = jax.tree.map(functools.partial(move, states_2N), x.state, y.state)
            return Cache(state, jax.tree.map(move_pages, x.entries, y.entries))

        layers = {at: layer(x, target.layers[at]) for at, x in source.layers.items()}
        return ModelCache(move(states_2N, source.length_B, target.length_B), layers)

    whole = PartitionSpec()
    return on_devices(local, mesh, (ROWS, ROWS, whole, whole))(source, target, states_2N, pages_2M)
