"""Orthogonalises the blocks of many tensors. On a mesh, each device gets whole blocks of its own."""

import collections
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.matmul import einsum
from k3train.parallel.exchange import all_to_all

# A block's row axes and column axes. Every other axis counts blocks.
BlockAxes = tuple[tuple[int, ...], tuple[int, ...]]
# For each axis of a tensor, the mesh axes that split it.
_Split = tuple[tuple[str, ...], ...]


def newton_schulz(x_NRC: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Moonlight's five quintic steps, which take each matrix's singular values to about 1."""
    if x_NRC.shape[1] > x_NRC.shape[2]:
        return newton_schulz(x_NRC.swapaxes(1, 2), dtype).swapaxes(1, 2)

    def product(a: Array, b: Array) -> Array:
        """Stored as `dtype`, as Moonlight's are."""
        return einsum("nrs,nsc->nrc", a, b, dtype, result=dtype).astype(jnp.float32)

    def step(_: int, x: Array) -> Array:
        gram = product(x, x.mT)
        polynomial = -4.7750 * gram + 2.0315 * product(gram, gram)
        return (3.4445 * x.astype(jnp.float32) + product(polynomial, x)).astype(dtype)

    norm = jnp.sqrt(jnp.sum(x_NRC * x_NRC, axis=(1, 2), keepdims=True))
    return jax.lax.fori_loop(0, 5, step, (x_NRC / (norm + 1e-7)).astype(dtype))


def _one_at_a_time_on_cpu(x_NRC: Array, dtype: DTypeLike) -> Array:
    """A lone block stays in a CPU's cache through all five steps, which is a third faster."""
    return jax.lax.platform_dependent(
        x_NRC,
        cpu=lambda x: jax.lax.map(lambda block: newton_schulz(block[None], dtype)[0], x),
        default=lambda x: newton_schulz(x, dtype),
    )


def _whole_blocks(x: Array, row_axes: int, split: _Split, dtype: DTypeLike) -> Array:
    """`x` is `[blocks, *rows, *columns]`. Trades this device's piece of every block for all of a few."""
    count, devices = len(x), math.prod(jax.lax.axis_size(axes) for axes in split if axes)
    x = jnp.pad(x, [(0, -count % devices)] + [(0, 0)] * len(split))
    trades = [(dim, axes) for dim, axes in enumerate(split, 1) if axes]
    for dim, axes in trades:
        x = all_to_all(x, axes, 0, dim)
    x_NRC = x.reshape(len(x), math.prod(x.shape[1 : 1 + row_axes]), -1)
    x = _one_at_a_time_on_cpu(x_NRC, dtype).reshape(x.shape)
    for dim, axes in reversed(trades):
        x = all_to_all(x, axes, dim, 0)
    return x[:count]


def _on_device(
    tensors: Sequence[Array], blocks: Sequence[BlockAxes], splits: Sequence[_Split], dtype: DTypeLike
) -> list[Array]:
    groups = collections.defaultdict(list)
    for index, (x, (rows, columns), split) in enumerate(zip(tensors, blocks, splits, strict=True)):
        inner = (*rows, *columns)
        order = (*(axis for axis in range(x.ndim) if axis not in inner), *inner)
        x, split = x.transpose(order), tuple(split[axis] for axis in inner)
        flat = x.reshape(-1, *x.shape[-len(inner) :])
        # Tensors whose blocks would leave devices idle are shared out together.
        many = len(flat) >= math.prod(jax.lax.axis_size(axes) for axes in split if axes)
        groups[flat.shape[1:], len(rows), split, index if many else None].append(
            (index, flat, x.shape, order)
        )
    results = {}
    for (_, row_axes, split, _), members in groups.items():
        flats = [member[1] for member in members]
        done = _whole_blocks(jnp.concatenate(flats), row_axes, split, dtype)
        pieces = jax.lax.split(done, [len(flat) for flat in flats])
        for (index, _, shape, order), piece in zip(members, pieces, strict=True):
            results[index] = piece.reshape(shape).transpose(np.argsort(order)).astype(jnp.float32)
    return [results[index] for index in range(len(tensors))]


def orthogonalize(tensors: Sequence[Array], blocks: Sequence[BlockAxes], dtype: DTypeLike) -> list[Array]:
    """Newton-Schulz on every block of every tensor, however an Explicit mesh splits them."""
    shardings = [jax.typeof(x).sharding for x in tensors]
    splits = [
        tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in sharding.spec)
        for sharding in shardings
    ]
    # The shorter side first, so that a matrix and its transposed twin fall in one group.
    blocks = [
        sides
        if math.prod(np.take(x.shape, sides[0])) <= math.prod(np.take(x.shape, sides[1]))
        else sides[::-1]
        for x, sides in zip(tensors, blocks, strict=True)
    ]
    mesh = next((each.mesh for each, split in zip(shardings, splits, strict=True) if any(split)), None)
    if mesh is None:
        return _on_device(tensors, blocks, splits, dtype)
    specs = [sharding.spec for sharding in shardings]
    return jax.jit(
        jax.shard_map(
            lambda *local: _on_device(local, blocks, splits, dtype),
            mesh=mesh,
            in_specs=tuple(specs),
            out_specs=specs,
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
    )(*tensors)
