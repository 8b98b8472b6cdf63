"""The cache, with a row for each running request; and the prefix cache's pool, whose rows are one block.

On a mesh, every axis splits the rows. The weights stay sharded as in training, and layers gather them.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.core.mesh import AXES, in_turn
from k3train.inference.draft import DraftCache
from k3train.model.sublayer import Cache

ROWS, WHOLE = PartitionSpec(AXES), PartitionSpec()
# An index past the end of everything: it reads zeros, and what is written to it is dropped.
NOWHERE = 2**30


class RowCache(NamedTuple):
    """How many tokens each row has read, and what each layer's sub-layers and the draft keep of them."""

    length_B: Array
    layers: list[list[Cache]]
    draft: DraftCache | None


def place(mesh: Mesh | None, arrays: Any, spec: PartitionSpec) -> Any:
    return arrays if mesh is None else jax.reshard(arrays, NamedSharding(mesh, spec))


def take(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(x: Array, index: Array, new: Array) -> Array:
    return x.at[index].set(new, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _copy(mesh: Mesh | None, block: int, source: list, target: list, *indices: Array) -> list[Cache]:
    def move(index_2N: Array, x: Array, y: Array) -> Array:
        if mesh is None:
            return put(y, index_2N[1], take(x, index_2N[0]))
        device = jax.lax.axis_index(AXES)
        found = jax.lax.psum(take(x, index_2N[0] - device * len(x)), AXES)
        return put(y, index_2N[1] - device * len(y), found)

    def local(source: list[Cache], target: list[Cache], states_2N: Array, pages_2M: Array) -> list[Cache]:
        def move_pages(x: Array, y: Array) -> Array:
            paged = (each.reshape(-1, block, *each.shape[2:]) for each in (x, y))
            return move(pages_2M, *paged).reshape(y.shape)

        def sublayer(x: Cache, y: Cache) -> Cache:
            state = jax.tree.map(functools.partial(move, states_2N), x.state, y.state)
            return Cache(state, jax.tree.map(move_pages, x.entries, y.entries))

        return list(map(sublayer, source, target))

    split = functools.partial(jax.shard_map, mesh=mesh, in_specs=(ROWS, ROWS, WHOLE, WHOLE), out_specs=ROWS)
    return (local if mesh is None else split(local, check_vma=False))(source, target, *indices)


def copy(
    mesh: Mesh | None, block: int, source: RowCache, target: RowCache, states_2N: Any, pages_2M: Any
) -> RowCache:
    """`target` with some of `source`. Each column of an index is a place in `source` and one in `target`.

    Lengths and states are counted in rows, and entries in pages of `block` tokens, over all devices.
    """
    pairs = zip(*([[Cache(state=x.length_B)], *x.layers] for x in (source, target)), strict=True)
    [lengths], *layers = (in_turn(mesh, _copy(mesh, block, *pair, states_2N, pages_2M)) for pair in pairs)
    return RowCache(lengths.state, layers, target.draft)
