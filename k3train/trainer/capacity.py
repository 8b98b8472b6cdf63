"""Refuses a model whose state alone is more than the devices hold, before a long compile finds that out."""

import math
import os
from collections.abc import Container
from typing import Any

import jax
from jax.sharding import Mesh

from k3train.errors import InputError
from k3train.trainer.announce import axes_text
from k3train.trainer.state import TrainState


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _shard_bytes(arrays: list[Any]) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def check_capacity(state: TrainState, mesh: Mesh, frozen: Container[str] = ()) -> None:
    """`state` is abstract. Gradients are counted, and activations not, so it may still be too large."""
    if not (devices := mesh.local_devices):
        return
    arrays = jax.tree.leaves((state, {path: x for path, x in state.params.items() if path not in frozen}))
    if devices[0].platform == "cpu":
        needed, limit, place = _shard_bytes(arrays) * len(devices), physical_memory(), "this machine"
    else:
        needed = _shard_bytes([x for x in arrays if x.sharding.memory_kind != "pinned_host"])
        limit = min((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in devices)
        place = "each device"
    if needed > limit:
        weights = sum(math.prod(x.shape) for x in state.params.values())
        raise InputError(
            f"model: {weights:,} weights, with their gradients and optimiser state, need "
            f"{needed / 2**30:,.1f} GiB on {place}, which has {limit / 2**30:,.1f} GiB (mesh: "
            f"{axes_text(mesh) or 'one device'}). Model keys that a config leaves out take the full "
            "K3's values. Make the model smaller, or find a mesh that holds it with `k3train plan`."
        )
