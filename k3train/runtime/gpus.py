"""The GPUs that a process sees, and the sizes of XLA's pools. All of it comes before JAX starts."""

import ctypes
import functools
import importlib.util
import math
import os
from typing import NamedTuple

import jax
from jax._src import distributed

from k3train.core.hardware import GIB, HARDWARE
from k3train.errors import InputError

_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both at once.
_HOST_POOL = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_XLA_FRACTION, _XLA_HOST_GIB = 0.75, 64
_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED


class Gpu(NamedTuple):
    uuid: str
    kind: str
    memory_bytes: int
    integrated: bool
    """Its memory is the machine's."""


@functools.cache
def _from_driver() -> tuple[Gpu, ...]:
    """No context is made, so this takes no memory on any GPU."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, device, integrated, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found, uuid, name = [], ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    for index in range(count.value):
        if (
            cuda.cuDeviceGet(ctypes.byref(device), index)
            or cuda.cuDeviceGetUuid_v2(uuid, device)
            or cuda.cuDeviceGetName(name, len(name), device)
            or cuda.cuDeviceTotalMem_v2(ctypes.byref(size), device)
            or cuda.cuDeviceGetAttribute(ctypes.byref(integrated), _INTEGRATED, device)
        ):
            return ()
        found.append(Gpu(uuid.raw.hex(), name.value.decode(), size.value, bool(integrated.value)))
    return tuple(found)


def visible() -> tuple[Gpu, ...]:
    """In CUDA's order. There are none if JAX would not use them."""
    platforms = (jax.config.values["jax_platforms"] or "cuda").split(",")
    return (
        _from_driver() if {"cuda", "gpu"} & {*platforms} and importlib.util.find_spec("jax_plugins") else ()
    )


def total_count() -> int:
    """Those that all processes will use."""
    chosen = jax.config.values["jax_cuda_visible_devices"]
    return distributed.global_state.num_processes * len(visible() if chosen == "all" else chosen.split(","))


def share(gpus: int, processes: list[int], process: int) -> range:
    """Which of the GPUs that `processes` all see are this one's."""
    each, left = divmod(gpus, len(processes))
    if left:
        raise InputError(
            f"{len(processes)} processes cannot share this host's {gpus} GPUs evenly. Start one process a "
            "host or one a GPU, or give each its own JAX_LOCAL_DEVICE_IDS."
        )
    first = sorted(processes).index(process) * each
    return range(first, first + each)


def _fraction(gpu: Gpu) -> float:
    """What is left is for CUDA's context, cuBLAS and NCCL."""
    most = gpu.memory_bytes - 3 * GIB
    planned = [each.memory_bytes for each in HARDWARE.values() if gpu.kind in each.device_kinds]
    usable = min(planned[0], most) if planned else min(0.95 * gpu.memory_bytes, most - GIB)
    return _XLA_FRACTION if gpu.integrated else max(usable / gpu.memory_bytes, _XLA_FRACTION)


def size_device_pool() -> None:
    """Gives XLA as much of each GPU as `plan` counts on."""
    if visible() and not any(map(os.environ.get, _FRACTIONS)):
        os.environ[_FRACTIONS[0]] = str(min(map(_fraction, visible())))


def size_host_pool(offloaded_bytes: float) -> None:
    """Lets each GPU pin twice what it offloads, as the pool grows by doubling."""
    if (gib := math.ceil(2 * offloaded_bytes / GIB)) > _XLA_HOST_GIB:
        os.environ.setdefault(_HOST_POOL, str(gib))
