"""The cache, with a row for each running request; and the prefix cache's pool, whose rows are one block.

On a mesh, every axis splits the rows. The weights stay sharded as in training, and layers gather them.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.core.mesh import AXES, device_count
from k3train.core.params import map_params
from k3train.execution.model import Model, ModelCache, on_shards, stored_specs
from k3train.inference.draft import DraftCache, empty_draft_cache
from k3train.model.sublayer import Cache

ROWS, WHOLE = PartitionSpec(AXES), PartitionSpec()
# An index past the end of everything: it reads zeros, and what is written to it is dropped.
NOWHERE = 2**30


class RowCache(NamedTuple):
    target: ModelCache
    draft: DraftCache | None


@jax.jit
def for_decoding(model: Model) -> Model:
    """A copy with all done that need not be done for each token: quantising, casting and unstacking."""
    model = on_shards(Model.quantized, model, (), stored_specs(model))(model)
    model = map_params(lambda spec, x: x if spec.precise else x.astype(model.setup.dtype), model)
    return model.unstacked()


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def empty_cache(model: Model, rows: int, capacity: int, drafts: bool = False) -> RowCache:
    """For at least `rows` rows of up to `capacity` tokens. `model` is `for_decoding`."""
    rows = -(-rows // device_count(model.setup.mesh))

    def local(model: Model) -> RowCache:
        draft = empty_draft_cache(model, rows, capacity) if drafts else None
        return RowCache(model.empty_cache(rows, capacity), draft)

    return on_shards(local, model, (), ROWS)(model)


def place(model: Model, arrays: Any, spec: PartitionSpec) -> Any:
    return arrays if model.mesh is None else jax.reshard(arrays, NamedSharding(model.mesh, spec))


def take(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(x: Array, index: Array, new: Array) -> Array:
    return x.at[index].set(new, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def copy(
    mesh: Mesh | None, block: int, source: ModelCache, target: ModelCache, states_2N: Array, pages_2M: Array
) -> ModelCache:
    """`target` with some of `source`. Each column of an index is a place in `source` and one in `target`.

    Lengths and states are counted in rows, and entries in pages of `block` tokens, over all devices.
    """

    def move(index_2N: Array, x: Array, y: Array) -> Array:
        if mesh is None:
            return put(y, index_2N[1], take(x, index_2N[0]))
        device = jax.lax.axis_index(AXES)
        found = jax.lax.psum(take(x, index_2N[0] - device * len(x)), AXES)
        return put(y, index_2N[1] - device * len(y), found)

    def local(source: ModelCache, target: ModelCache, states_2N: Array, pages_2M: Array) -> ModelCache:
        def move_pages(x: Array, y: Array) -> Array:
            paged = (each.reshape(-1, block, *each.shape[2:]) for each in (x, y))
            return move(pages_2M, *paged).reshape(y.shape)

        def layer(x: Cache, y: Cache) -> Cache:
            state = jax.tree.map(functools.partial(move, states_2N), x.state, y.state)
            return Cache(state, jax.tree.map(move_pages, x.entries, y.entries))

        layers = {at: layer(x, target.layers[at]) for at, x in source.layers.items()}
        return ModelCache(move(states_2N, source.length_B, target.length_B), layers)

    split = functools.partial(jax.shard_map, mesh=mesh, in_specs=(ROWS, ROWS, WHOLE, WHOLE), out_specs=ROWS)
    return (local if mesh is None else split(local, check_vma=False))(source, target, states_2N, pages_2M)
