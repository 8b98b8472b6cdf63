"""`ParamSpec`: all that sharding, the optimiser and initialisation know about a parameter.

Modules are built from shapes alone, in microseconds at any size. `initialize` or a checkpoint fills them.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.config.execution import MeshConfig
from k3train.core.mesh import Placement, place

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """Describes a parameter's trailing axes. Any axis before them counts stacked layers."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    """Logical names, which `k3train.core.mesh` maps to the mesh."""
    init: Literal["normal", "uniform", "constant", "decay_bias", "last", "bytes"]
    """`decay_bias` is KDA's, and `last` the matrix that passes on its last inputs as they are."""
    scale: Any = 0.0
    """The standard deviation, the bound or the constant, which may be a tuple along the last axis."""
    matrix: tuple[int, int] | None = None
    """The input and output axes, from the end, of each block that Muon orthogonalises. None for AdamW."""
    decay: bool = True
    precise: bool = False
    """Used in float32 whatever the compute type."""
    clip_exponents: tuple[float, ...] | None = None
    """For `[in, heads, channel]`: the power of QK-Clip's factor that each channel takes."""
    mx_axis: int | None = None
    """The axis, from the end, that MXFP4 cuts into groups. None for what is never quantised."""
    frozen: bool = False
    """It has no gradient and no optimiser state."""
    dtype: str = "float32"
    """What a device holds. Only a frozen parameter has another type."""

    def placement(self, mesh: MeshConfig, ndim: int) -> Placement:
        return ((),) * (ndim - len(self.shape)) + place(self.shape, self.axes, mesh)


class RouterBias(nnx.Variable):
    """Set by Quantile Balancing, not by the optimiser. Every device has all of it."""


def param(spec: ParamSpec) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)), spec=spec)


def matrix(std: float, clip_exponents: tuple[float, ...] | None = None, **axes: int) -> nnx.Param:
    """A projection `[in, out]`, `[in, heads, out]` or `[experts, in, out]`, given as `name=size`."""
    names = tuple(axes)
    if len(names) not in (2, 3) or (len(names) == 3 and names[1] != "heads" and names[0] != "experts"):
        raise ValueError(f"a matrix's axes are (in, out) or (in, heads, out), in that order; got {names}")
    routed = names[0] == "experts"
    spec = ParamSpec(tuple(axes.values()), names, "normal", std, (-2 if routed else -len(names), -1))
    return param(dataclasses.replace(spec, clip_exponents=clip_exponents, mx_axis=-2 if routed else None))


def vector(value: Any, decay: bool = True, **axes: int) -> nnx.Param:
    """A gain or the like. It starts at `value`: a number, or one for each place along the last axis."""
    if np.shape(value) not in ((), tuple(axes.values())[-1:]):
        raise ValueError(f"a vector with the axes {axes} cannot start at values of shape {np.shape(value)}")
    value = tuple(np.asarray(value).tolist()) if np.ndim(value) else float(value)
    return param(ParamSpec(tuple(axes.values()), tuple(axes), "constant", value, decay=decay, precise=True))


def stack(module: Tree, count: int) -> Tree:
    """`count` independent copies of an unfilled module, along a new first axis."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), module)


def map_params(function: Callable[[ParamSpec, Any], Any], tree: Tree) -> Tree:
    """Replaces each parameter's value by `function(spec, value)`."""

    def visit(node: Any) -> Any:
        if not isinstance(node, nnx.Param):
            return node
        return jax.tree.map(lambda value: function(node.spec, value), node)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def unfrozen(tree: Tree) -> Tree:
    """With None in place of each frozen parameter's value: the shape of the tree's gradient."""
    return map_params(lambda spec, x: None if spec.frozen else x, tree)


def with_frozen(rest: Tree, whole: Tree) -> Tree:
    """The inverse of `unfrozen`, which takes the frozen values from `whole`."""
    return jax.tree.map(lambda x, own: own if x is None else x, rest, whole, is_leaf=lambda x: x is None)


def variables(module: Any, kind: type = nnx.Variable) -> dict[str, Any]:
    """A module's Variables of one kind, by dotted path."""
    leaves = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {_dotted(path): node for path, node in leaves if isinstance(node, kind)}


def values(module: Any, kind: type = nnx.Variable) -> dict[str, Any]:
    """A module's arrays by dotted path: the form that the optimiser and checkpoints use."""
    return {path: node.get_value() for path, node in variables(module, kind).items()}


def specs(module: Any) -> dict[str, ParamSpec]:
    return {path: node.spec for path, node in variables(module, nnx.Param).items()}


def fill(module: Tree, arrays: dict[str, Any]) -> Tree:
    """A copy of `module` that holds `arrays`, and its own values where `arrays` has none."""
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(_dotted(path[:-1]), leaf), module)


def partition_specs(module: Any, mesh: MeshConfig) -> dict[str, PartitionSpec]:
    """How each Variable is stored on the mesh."""
    found = {path: PartitionSpec() for path in variables(module)}
    for path, node in variables(module, nnx.Param).items():
        placement = node.spec.placement(mesh, node.get_value().ndim)
        found[path] = PartitionSpec(*(axes or None for axes in placement))
    return found


def shardings(module: Any, mesh: Mesh) -> dict[str, NamedSharding]:
    layout = partition_specs(module, MeshConfig(**mesh.shape))
    return {path: NamedSharding(mesh, spec) for path, spec in layout.items()}


def initialize(module: Any, key: Array, mesh: Mesh | None = None) -> dict[str, Array]:
    """Fresh values for every Variable. They do not depend on the mesh, and each device draws only its own."""
    where = shardings(module, mesh) if mesh else {}
    arrays, nodes = {}, variables(module)
    # All at once: each use of the generator takes a CPU a tenth of a second to compile.
    labels = jnp.array([zlib.crc32(path.encode()) for path in nodes], jnp.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, labels)
    for index, (path, node) in enumerate(nodes.items()):
        shape, sharding = node.get_value().shape, where.get(path)
        init, scale = (node.spec.init, node.spec.scale) if isinstance(node, nnx.Param) else ("constant", 0.0)
        own_key = keys[index]
        if init == "constant":
            arrays[path] = jnp.zeros(shape, jnp.float32, out_sharding=sharding) + np.float32(scale)
        elif init == "last":
            rows, columns = (jax.lax.broadcasted_iota(int, shape, d, out_sharding=sharding) for d in (0, 1))
            arrays[path] = (rows - columns == shape[0] - shape[1]).astype(jnp.float32)
        elif init == "bytes":
            arrays[path] = jax.random.bits(own_key, shape, jnp.uint8, out_sharding=sharding)
        elif init == "normal":
            arrays[path] = scale * jax.random.normal(own_key, shape, jnp.float32, out_sharding=sharding)
        else:
            low, high = (-scale, scale) if init == "uniform" else (math.log(1e-3), math.log(1e-1))
            arrays[path] = jax.random.uniform(own_key, shape, jnp.float32, low, high, out_sharding=sharding)
        if init == "decay_bias":  # The inverse softplus of a log-uniform step.
            step = jnp.exp(arrays[path])
            arrays[path] = step + jnp.log(-jnp.expm1(-step))
        arrays[path] = arrays[path].astype(node.get_value().dtype)
    return arrays


def _dotted(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
