"""What the devices keep while decoding: a state for each row, and the pool's pages.

On a mesh, every axis splits the rows and the pages, and a row's pages are on its own device. The weights stay
sharded as in training, and layers gather them.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.core.mesh import AXES
from k3train.model.sublayer import Cache
from k3train.ops.pages import word_of

ROWS, WHOLE = PartitionSpec(AXES), PartitionSpec()


class RowCache(NamedTuple):
    """In each `Cache` here, the state has rows, and the entries are that sub-layer's part of every page."""

    length_B: Array
    """How many tokens each row has read."""
    layers: list[list[Cache]]
    draft: Cache | None
    spare: Array | None = None
    """The pages of a model that has no entries, for its checkpoints."""

    def halves(self) -> tuple[list, list]:
        """All the states, and all the entries."""
        caches = [Cache(self.length_B, self.spare), self.draft or Cache(), *itertools.chain(*self.layers)]
        return [x.state for x in caches], [x.entries for x in caches]

    def with_halves(self, states: list, entries: list) -> "RowCache":
        (length_B, spare), draft = next(caches := map(Cache, states, entries)), next(caches)
        layers = [[next(caches) for _ in layer] for layer in self.layers]
        return RowCache(length_B, layers, self.draft and draft, spare)


def paged(like: Cache, rows: int, pages: int, page: int) -> Cache:
    """Zeros, from the shapes of a sub-layer's cache."""
    return Cache(
        jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), like.state),
        jax.tree.map(lambda x: jnp.zeros((pages, page, *x.shape[2:]), word_of(x.dtype)), like.entries),
    )


def place(mesh: Mesh | None, arrays: Any, spec: PartitionSpec) -> Any:
    return arrays if mesh is None else jax.reshard(arrays, NamedSharding(mesh, spec))
