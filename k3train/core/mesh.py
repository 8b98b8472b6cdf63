"""The device mesh, and the one table from a parameter's logical axes to mesh axes."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from k3train.config.execution import MeshConfig
from k3train.config.parse import refuse
from k3train.config.schema import Config
from k3train.core.cpu_collectives import keep_apart
from k3train.core.hardware import hardware_of
from k3train.errors import InputError

# Later axes get the faster links.
AXES = ("replica", "stage", "data", "context", "expert")
ROW_AXES = ("replica", "data", "expert")
BATCH = PartitionSpec(ROW_AXES, "context")

# The mesh axes that split stored state, outermost first, and the logical axes that they may split, in order
# of preference. They may take different ones, so that 2,048 devices can share a [7168, 96, 128] matrix; a
# tensor is repeated along a mesh axis that divides none. `layers` is never split: stored state is the same
# whatever the pipeline.
STORAGE_AXES = ("expert", "data", "context", "stage")
SPLITTABLE = ("experts", "heads", "embed", "vocab", "inner", "latent", "channel")

Placement = tuple[tuple[str, ...], ...]


@functools.cache
def place(shape: tuple[int, ...], logical_axes: tuple[str, ...], mesh: MeshConfig) -> Placement:
    """For each axis of a tensor, the mesh axes that split it: the most devices, then by preference."""
    axes = active(mesh, STORAGE_AXES)
    dims = [dim for name in SPLITTABLE for dim, axis in enumerate(logical_axes) if axis == name]
    # Routed experts must be split over `expert` by whole experts.
    options = [dims[:1] if axis == "expert" and "experts" in logical_axes else [*dims, None] for axis in axes]

    def badness(placement: Placement) -> tuple[int, int]:
        preference = sum(rank * len(placement[dim]) for rank, dim in enumerate(dims))
        return -device_count(mesh, sum(placement, ())), preference

    placements = (
        tuple(
            tuple(axis for axis, to in zip(axes, choice, strict=True) if to == dim)
            for dim in range(len(shape))
        )
        for choice in itertools.product(*options)
    )
    return min(
        (
            each
            for each in placements
            if all(n % device_count(mesh, on) == 0 for n, on in zip(shape, each, strict=True))
        ),
        key=badness,
    )


def active(mesh: MeshConfig, axes: Sequence[str] = AXES) -> tuple[str, ...]:
    """Those of `axes` that hold more than one device."""
    return tuple(axis for axis in axes if (getattr(mesh, axis) or 1) > 1)


def device_count(mesh: MeshConfig, axes: Sequence[str] = AXES) -> int:
    return math.prod(getattr(mesh, axis) or 1 for axis in axes)


def near_sizes(mesh: MeshConfig) -> dict[str, int]:
    """Along each axis, how many neighbouring devices share fast links."""
    total, sizes = device_count(mesh), {}
    left = min(mesh.domain or total, total)
    for axis in reversed(AXES):
        size = device_count(mesh, (axis,))
        sizes[axis], left = math.gcd(size, left), 1 if left % size else left // size
    return sizes


def _domain_index(device: Any) -> int:
    if device.platform == "cpu":
        return device.process_index
    return getattr(device, "partition_index", getattr(device, "slice_index", 0))


def domain_of(devices: Sequence[Any]) -> int:
    """How many devices share fast links: a TPU slice, GPUs joined by NVLink, or a process's CPU devices."""
    found = math.gcd(*collections.Counter(map(_domain_index, devices)).values())
    hardware = hardware_of(devices[0].device_kind)  # Devices that are only compiled for name no domain.
    return hardware.domain_of(found) if hardware else found


def fit_mesh(mesh: MeshConfig, devices: int) -> MeshConfig:
    """Gives `data` the devices that the other axes leave."""
    needed = device_count(mesh)
    if devices % needed or (mesh.data is not None and needed != devices):
        sizes = " x ".join(f"mesh.{axis} ({getattr(mesh, axis)})" for axis in active(mesh)) or "mesh.data (1)"
        wanted = needed if mesh.data else f"a multiple of {needed}"
        raise InputError(
            f"{sizes} needs {wanted} devices, but there are {devices}. Change the mesh, or rehearse it on "
            f"CPU with --cpu-devices {needed}."
        )
    return dataclasses.replace(mesh, data=mesh.data or devices // needed)


def fit_config(config: Config, devices: int) -> Config:
    """`config` with its mesh fitted, and checked again now that the size of `mesh.data` is known."""
    config = dataclasses.replace(config, mesh=fit_mesh(config.mesh, devices))
    refuse(list(config.layout_problems()))
    return config


def _explicit(grid: np.ndarray) -> Mesh:
    if grid.size > 1 and grid.flat[0].platform == "cpu":
        keep_apart()
    return Mesh(grid, AXES, axis_types=(AxisType.Explicit,) * len(AXES))


def build_mesh(mesh: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """An Explicit mesh with every axis present."""
    devices = list(devices or jax.devices())
    mesh = fit_mesh(mesh, len(devices))
    shape = tuple(getattr(mesh, axis) for axis in AXES)
    if devices[0].platform == "tpu":
        slices = len({getattr(device, "slice_index", 0) for device in devices})
        if mesh.replica % slices:
            raise InputError(f"mesh.replica: {mesh.replica} must be a multiple of the {slices} TPU slices")
        within, between = (mesh.replica // slices, *shape[1:]), (slices, 1, 1, 1, 1)
        if slices > 1:
            grid = mesh_utils.create_hybrid_device_mesh(
                within, between, devices, allow_split_physical_axes=True
            )
        else:
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        devices.sort(key=lambda device: (_domain_index(device), device.process_index, device.id))
        grid = np.array(devices).reshape(shape)
    return _explicit(grid)


def with_all_axes(mesh: Mesh) -> Mesh:
    """A user's mesh as one of ours: the same devices, our order of axes, size 1 for those it lacks."""
    if unknown := [name for name in mesh.axis_names if name not in AXES]:
        raise InputError(f"mesh: {unknown[0]!r} is not one of the axes {', '.join(AXES)}")
    grid = mesh.devices.transpose([mesh.axis_names.index(axis) for axis in AXES if axis in mesh.axis_names])
    shape = [mesh.shape.get(axis, 1) for axis in AXES]
    return _explicit(grid.reshape(shape))


def in_turn(mesh: Mesh | None, results: Any) -> Any:
    """Waits for a program on CPU devices, which deadlock when very many with collectives are queued."""
    on_cpus = mesh is not None and mesh.devices.flat[0].platform == "cpu"
    return jax.block_until_ready(results) if on_cpus else results
