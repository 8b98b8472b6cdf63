"""An array's checksum: a wrapping sum over its elements' bits and places, so it can be taken in pieces."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MODULUS = 2**32


def _sum(xp: ModuleType, bits: Any, corner: Sequence[int]) -> Any:
    for axis, (start, size) in enumerate(zip(corner, bits.shape, strict=True)):
        place = xp.arange(start, start + size, dtype=np.uint32).reshape(-1, *(1,) * (bits.ndim - axis - 1))
        bits = bits + place * np.uint32(pow(0x9E3779B1, axis + 1, MODULUS))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)).sum(dtype=np.uint32)


def _checksum(x: Array) -> Array:
    if jax.typeof(x).memory_space != jax.memory.Space.Device:
        x = jax.device_put(x, jax.memory.Space.Device)
    # An optimiser's state may have narrower types.
    bits = x if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return _sum(jnp, bits.astype(jnp.uint32), (0,) * x.ndim)


@jax.jit
def _checksums(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: _checksum(x) for name, x in arrays.items()}


def checksums(arrays: Mapping[str, Array]) -> dict[str, int]:
    """Of each whole array. It is the same on any mesh."""
    return {name: int(x) for name, x in jax.device_get(_checksums(dict(arrays))).items()}


def share_of_checksum(block: np.ndarray, corner: Sequence[int]) -> int:
    """What the block that starts at `corner` adds to its array's checksum, modulo `MODULUS`."""
    return int(_sum(np, block.view(f"u{block.itemsize}").astype(np.uint32, copy=False), corner))
