"""Sharded weights become whole for the layer that uses them; their gradients go back to be summed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.config.execution import MeshConfig
from k3train.config.qat import GROUP, QatConfig
from k3train.core.mesh import STORAGE_AXES, Placement, active, device_count
from k3train.core.params import ParamSpec, map_params
from k3train.ops import mx
from k3train.ops.blocks import padded
from k3train.parallel.links import Hops, hops

Module = TypeVar("Module")


def wire_type(spec: ParamSpec | None, mesh: MeshConfig, dtype: DTypeLike) -> jnp.dtype:
    """The type in which a weight's gradient travels."""
    return jnp.dtype("float32" if (spec and spec.precise) or mesh.gradient_dtype == "float32" else dtype)


def gathered_axes(spec: ParamSpec, mesh: MeshConfig, staged: bool = False) -> Placement:
    """For each of a weight's own axes, the mesh axes that it is gathered over.

    Routed experts stay split over `expert`. `staged` weights are already whole along `stage`.
    """
    return tuple(
        tuple(axis for axis in axes if axis not in ("expert",) * (name == "experts") + ("stage",) * staged)
        for name, axes in zip(spec.axes, spec.placement(mesh, len(spec.shape)), strict=True)
    )


class _Route(NamedTuple):
    """The way between one weight's shards and the whole, which may be a stack of layers."""

    spec: ParamSpec
    mesh: MeshConfig
    dtype: DTypeLike
    staged: bool = False

    def _layout(self, ndim: int) -> tuple[Hops, list[int], list[int], list[int]]:
        """The hops; their axes' sizes; each dimension's pieces; and the order that joins the pieces."""
        split = ((),) * (ndim - len(self.spec.shape)) + gathered_axes(self.spec, self.mesh, self.staged)
        both = hops(self.mesh, sum(split, ()))
        axes = both.near.axes
        order = [at for dim, own in enumerate(split) for at in (*map(axes.index, own), len(axes) + dim)]
        sizes = [device_count(self.mesh, (axis,)) for axis in axes]
        return both, sizes, [device_count(self.mesh, own) for own in split], order

    def is_whole(self, x: Array) -> bool:
        split = gathered_axes(self.spec, self.mesh, self.staged)
        shares = (self.mesh.expert if name == "experts" else 1 for name in self.spec.axes)
        sides = zip(x.shape[-len(split) :], shares, self.spec.shape, strict=True)
        return all(side * share == whole for side, share, whole in sides)

    def start_fetch(self, shard: Array) -> Array:
        """The first hop, if there are two."""
        both, shard = self._layout(shard.ndim)[0], shard if self.spec.precise else shard.astype(self.dtype)
        return both.far.gather(shard) if both.near.size > 1 else shard[None]

    def finish_fetch(self, pieces_F: Array) -> Array:
        both = self._layout(pieces_F.ndim - 1)[0]
        return both.near.gather(pieces_F) if both.near.size > 1 else both.gather(pieces_F[0])

    def fetch(self, shard: Array) -> Array:
        """`[N, F, ...]`: every device's piece."""
        return self.finish_fetch(self.start_fetch(shard))

    def join(self, pieces_NF: Array) -> Array:
        shard, (_, sizes, pieces, order) = pieces_NF.shape[2:], self._layout(pieces_NF.ndim - 2)
        x = pieces_NF.swapaxes(0, 1).reshape(*sizes, *shard)
        return x.transpose(order).reshape(np.multiply(shard, pieces))

    def cut(self, gradient: Array) -> Array:
        """`[N, F, ...]`: each device's piece of the gradient, ready to be sent."""
        both, sizes, pieces, order = self._layout(gradient.ndim)
        shard = np.floor_divide(gradient.shape, pieces).tolist()
        x = gradient.reshape([(sizes + shard)[at] for at in order]).transpose(np.argsort(order))
        x = x.reshape(both.far.size, both.near.size, *shard).swapaxes(0, 1)
        return x.astype(wire_type(self.spec, self.mesh, self.dtype)) if sizes else x

    def start_reduction(self, pieces_NF: Array) -> Array:
        both = self._layout(pieces_NF.ndim - 2)[0]
        if 1 in (both.near.size, both.far.size):
            return pieces_NF
        return both.near.scatter_as(pieces_NF, pieces_NF.dtype)[None].astype(pieces_NF.dtype)

    def finish_reduction(self, pieces_NF: Array) -> Array:
        both = self._layout(pieces_NF.ndim - 2)[0]
        if both.far.size > 1:
            return both.far.scatter_as(pieces_NF[0], pieces_NF.dtype)
        return both.scatter_as(pieces_NF, pieces_NF.dtype)

    def reduce(self, pieces_NF: Array) -> Array:
        return self.finish_reduction(self.start_reduction(pieces_NF))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gathered(route: _Route, shard: Array) -> Array:
    """In the shard's type, so that the gradient is too."""
    return route.join(route.fetch(shard)).astype(shard.dtype)


_gathered.defvjp(
    lambda route, shard: (_gathered(route, shard), None),
    lambda route, _, gradient: (route.reduce(route.cut(gradient)).astype(gradient.dtype),),
)


def gather_weights(module: Module, mesh: MeshConfig, dtype: DTypeLike, staged: bool = False) -> Module:
    """The whole weights, which travel as `dtype`. One that has been gathered is left as it is."""

    def whole(spec: ParamSpec, x: Array) -> Array:
        route, x = _Route(spec, mesh, dtype, staged), jax.lax.stop_gradient(x) if spec.frozen else x
        return _gathered(route, x) if active(mesh, STORAGE_AXES) and not route.is_whole(x) else x

    return map_params(whole, module)


def fetch_weights(shards: Module, mesh: MeshConfig, dtype: DTypeLike) -> Module:
    """For passes written by hand, the half of `gather_weights` that sends: all the pieces, in `dtype`."""
    return map_params(lambda spec, x: _Route(spec, mesh, dtype).fetch(x), shards)


def join_weights(pieces: Module, mesh: MeshConfig) -> Module:
    """The other half."""
    return map_params(lambda spec, x: _Route(spec, mesh, x.dtype).join(x), pieces)


def cut_gradients(gradients: Module, mesh: MeshConfig, dtype: DTypeLike) -> Module:
    """The first half of the way back, which sends nothing."""
    return map_params(lambda spec, x: _Route(spec, mesh, dtype).cut(x), gradients)


def reduce_gradients(pieces: Module, mesh: MeshConfig) -> Module:
    """The second half: from what `cut_gradients` gave on each device to the float32 gradients of shards."""
    return map_params(lambda spec, x: _Route(spec, mesh, x.dtype).reduce(x), pieces)


def fetch_and_reduce(shards: Any, pieces: Any, mesh: MeshConfig, dtype: DTypeLike) -> tuple[Any, Any]:
    """`fetch_weights` and `reduce_gradients`, for a long wait.

    The first hops, which are short, end before anything else starts. Else a second hop would hold up the
    arithmetic, while its first hop stood in the queue behind the experts' weights.
    """

    def each(method: Callable, module: Any) -> Any:
        return map_params(lambda spec, x: method(_Route(spec, mesh, dtype), x), module)

    begun = jax.lax.optimization_barrier(
        (each(_Route.start_fetch, shards), each(_Route.start_reduction, pieces))
    )
    return each(_Route.finish_fetch, begun[0]), each(_Route.finish_reduction, begun[1])


def quantize_weights(module: Module, mesh: MeshConfig, qat: QatConfig | None) -> Module:
    """A copy, with the routed experts rounded to MXFP4 where they are stored, under `qat`.

    A group of weights may span devices.
    """

    def quantize(spec: ParamSpec, shard: Array) -> Array:
        if spec.mx_axis is None or not qat:
            return shard
        dim = shard.ndim + spec.mx_axis
        size = math.gcd(shard.shape[dim], GROUP)
        pieces = shard.reshape(*shard.shape[:dim], -1, size, *shard.shape[dim + 1 :])
        peaks = mx.magnitudes(jax.lax.stop_gradient(pieces)).max(dim + 1, keepdims=True)
        if size < GROUP:
            over, count = spec.placement(mesh, shard.ndim)[dim], pieces.shape[dim]
            group = (jax.lax.axis_index(over) * count + jnp.arange(count)) * size // GROUP
            groups = spec.shape[spec.mx_axis] // GROUP
            partial = jax.ops.segment_max(jnp.moveaxis(peaks, dim, 0), group, groups)
            peaks = jnp.moveaxis(jax.lax.pmax(partial, over)[group], 0, dim)
        return mx.rounded(pieces, mx.scale_of(peaks, mx.FP4, qat.weight_rule), mx.FP4).reshape(shard.shape)

    return map_params(quantize, module)


def copy_axes(spec: ParamSpec, mesh: MeshConfig) -> tuple[str, ...]:
    """The mesh axes along which a stored weight is repeated."""
    split = sum(spec.placement(mesh, len(spec.shape)), ())
    return tuple(axis for axis in active(mesh) if axis not in split)


def sum_over_copies(gradients: Module, mesh: MeshConfig, dtype: DTypeLike) -> Module:
    """Finishes the gradients: the backward pass has already summed them over the axes that split each."""

    def total(spec: ParamSpec, gradient: Array) -> Array:
        copies, wire = copy_axes(spec, mesh), wire_type(spec, mesh, dtype)
        if not copies or wire == jnp.float32:
            return jax.lax.psum(gradient, copies) if copies else gradient
        # Each device sums a piece, and all get the same rounded sums.
        both, flat = hops(mesh, copies), padded(gradient.ravel(), device_count(mesh, copies))
        piece = both.scatter_as(flat.reshape(both.near.size, both.far.size, -1), wire)
        summed = both.gather(piece.astype(wire)).ravel()[: gradient.size]
        return summed.reshape(gradient.shape).astype(gradient.dtype)

    return map_params(total, gradients)
