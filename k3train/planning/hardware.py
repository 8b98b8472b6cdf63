"""Accelerators by name, and the peak that MFU is a share of."""

import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from k3train.errors import InputError
from k3train.ops.matmul import project

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: str
    device_kinds: tuple[str, ...]
    """What JAX calls it. Slower variants of a chip are left out, and get a measured peak."""
    peak_flops: float
    """Dense bfloat16, from the maker's data sheet."""
    memory_bytes: int
    """What a program can use."""
    slice_size: int
    """The most devices that share fast links."""
    link_speed: float
    """Roughly the bytes a second that one device of a large job can send. It only ranks meshes."""


HARDWARE = {
    "a100": Hardware("gpu", ("NVIDIA A100-SXM4-80GB",), 312e12, 76 * GIB, 8, 25e9),
    "h100": Hardware("gpu", ("NVIDIA H100 80GB HBM3",), 989e12, 76 * GIB, 8, 50e9),
    "h200": Hardware("gpu", ("NVIDIA H200",), 989e12, 134 * GIB, 8, 50e9),
    "v5e": Hardware("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 15 * GIB, 256, 180e9),
    "v5p": Hardware("tpu", ("TPU v5", "TPU v5p"), 459e12, 95 * GIB, 6144, 540e9),
    "v6e": Hardware("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 31 * GIB, 256, 360e9),
}


def hardware_named(name: str) -> Hardware:
    if name not in HARDWARE:
        raise InputError(f"--hardware: {name!r} is not one of {', '.join(HARDWARE)}")
    return HARDWARE[name]


def measure_peak(device: Any, dtype: DTypeLike, repeats: int = 10, size: int | None = None) -> float:
    """FLOP/s of the fastest of several large matmuls."""
    size = size or (2048 if device.platform == "cpu" else 8192)
    with jax.default_device(device):
        x, multiply = jax.device_put(jnp.full((size, size), 0.5, dtype), device), jax.jit(project)
        multiply(x, x).block_until_ready()
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            multiply(x, x).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


@functools.cache
def peak_flops(device: Any, dtype: DTypeLike) -> tuple[float, str]:
    """One device's FLOP/s, and where that figure is from."""
    name = jnp.dtype(dtype).name
    for hardware in HARDWARE.values():
        if device.device_kind in hardware.device_kinds and name == "bfloat16":
            return hardware.peak_flops, f"the data sheet's dense bfloat16 peak of {device.device_kind}"
    # The CPU devices of a process all use the same cores.
    sharing = jax.local_device_count("cpu") if device.platform == "cpu" else 1
    return measure_peak(device, dtype, repeats=4) / sharing, f"a {name} matmul, timed at start-up"
