"""Statistics that layers return. Each leaf carries its merge rule, for microbatches and devices alike."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """Counts are int32, so that they stay exact whatever the compute type."""

    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Max:
    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A sub-layer's own loss for each token. Its mean over the real tokens is added to the objective."""

    value: Any


Stats = dict[str, Sum | Max | Loss]


def is_loss(name: str) -> bool:
    return name.endswith("_loss")


def _apply(on_sum: Callable, on_max: Callable, *trees: Any) -> Any:
    def visit(*leaves: Sum | Max) -> Sum | Max:
        kind = type(leaves[0])
        return kind(jax.tree.map({Sum: on_sum, Max: on_max}[kind], *(leaf.value for leaf in leaves)))

    return jax.tree.map(visit, *trees, is_leaf=lambda node: isinstance(node, Sum | Max))


def merge(a: Tree, b: Tree) -> Tree:
    return _apply(jnp.add, jnp.maximum, a, b)


def empty_like(stats: Tree) -> Tree:
    """The statistics of no tokens. `stats` may hold shapes alone."""
    return _apply(
        lambda x: jnp.zeros(x.shape, x.dtype), lambda x: jnp.full(x.shape, -jnp.inf, x.dtype), stats
    )


def keep_if(condition: Array, stats: Tree) -> Tree:
    """`stats`, or those of no tokens."""
    return jax.tree.map(lambda x, empty: jnp.where(condition, x, empty), stats, empty_like(stats))


def merge_along(stats: Tree, axis: int = 0) -> Tree:
    return _apply(lambda x: x.sum(axis), lambda x: x.max(axis), stats)


def all_reduce(stats: Tree, mesh_axes: tuple[str, ...]) -> Tree:
    """Merges across devices, inside `shard_map`."""
    if not mesh_axes:
        return stats
    return _apply(lambda x: jax.lax.psum(x, mesh_axes), lambda x: jax.lax.pmax(x, mesh_axes), stats)


def unwrap(stats: Any) -> Any:
    """The same tree with plain arrays."""
    return jax.tree.map(lambda leaf: leaf.value, stats, is_leaf=lambda node: isinstance(node, Sum | Max))
