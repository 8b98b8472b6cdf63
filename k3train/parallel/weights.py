"""Sharded weights become whole inside the layer that uses them; their gradients go back in float32."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.config.execution import MeshConfig
from k3train.config.qat import GROUP, Rule
from k3train.core.mesh import STORAGE_AXES, active, device_count
from k3train.core.params import ParamSpec, map_params
from k3train.ops import mx

Module = TypeVar("Module")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _send_narrow(move: Callable[[Array], Array], dtype: DTypeLike, x: Array) -> Array:
    """A linear `move(x)` whose values travel as `dtype`, while gradients are summed in the type of `x`."""
    return move(x.astype(dtype)).astype(x.dtype)


_send_narrow.defjvp(lambda move, dtype, x, tangent: (_send_narrow(move, dtype, *x), move(*tangent)))


def gather_weights(module: Module, mesh: MeshConfig, dtype: DTypeLike, staged: bool = False) -> Module:
    """Routed experts stay split over `expert`. `staged` weights are already whole along `stage`.

    A weight that has been gathered is left as it is.
    """

    def whole(spec: ParamSpec, shard: Array) -> Array:
        def move(x: Array) -> Array:
            for dim, axes in enumerate(spec.placement(mesh, len(spec.shape)), -len(spec.shape)):
                kept = ("expert",) * (spec.axes[dim] == "experts") + ("stage",) * staged
                over = tuple(axis for axis in axes if axis not in kept)
                split = device_count(mesh, tuple(axis for axis in axes if not (staged and axis == "stage")))
                if over and x.shape[dim] * split == spec.shape[dim]:
                    x = jax.lax.all_gather(x, over, axis=x.ndim + dim, tiled=True)
            return x

        return _send_narrow(move, shard.dtype if spec.precise else dtype, shard)

    return map_params(whole, module) if active(mesh, STORAGE_AXES) else module


def quantize_weights(module: Module, mesh: MeshConfig, rule: Rule) -> Module:
    """Rounds the routed experts' shards to MXFP4 where they are stored, even if a group spans devices."""

    def quantize(spec: ParamSpec, shard: Array) -> Array:
        if spec.mx_axis is None:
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
        return mx.rounded(pieces, mx.scale_of(peaks, mx.FP4, rule), mx.FP4).reshape(shard.shape)

    return map_params(quantize, module)


def sum_over_copies(gradients: Module, mesh: MeshConfig) -> Module:
    """Finishes the gradients: the backward pass has already summed them over the axes that split each."""

    def total(spec: ParamSpec, gradient: Array) -> Array:
        split = {axis for axes in spec.placement(mesh, gradient.ndim) for axis in axes}
        copies = tuple(axis for axis in active(mesh) if axis not in split)
        return jax.lax.psum(gradient, copies) if copies else gradient

    return map_params(total, gradients)
