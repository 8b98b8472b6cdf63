"""The peak of a device, which MFU is a share of."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from k3train.core.hardware import hardware_of
from k3train.ops.matmul import project
from k3train.ops.trials import best_seconds


def measure_peak(device: Any, dtype: DTypeLike, repeats: int = 10, size: int | None = None) -> float:
    """FLOP/s of the fastest of several large matmuls."""
    size = size or (2048 if device.platform == "cpu" else 8192)
    # Constant values draw less power, and would let an accelerator run faster than it does on real ones.
    values = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(jnp.dtype(dtype))
    with jax.default_device(device):
        x, multiply = jax.device_put(values, device), jax.jit(project)
        return 2 * size**3 / best_seconds(lambda: multiply(x, x).block_until_ready(), repeats)


@functools.cache
def peak_flops(device: Any, dtype: DTypeLike) -> tuple[float, str]:
    """One device's FLOP/s, and where that figure is from."""
    name = jnp.dtype(dtype).name
    if (hardware := hardware_of(device.device_kind)) and name == "bfloat16":
        return hardware.peak_flops, f"the data sheet's dense bfloat16 peak of {device.device_kind}"
    # The CPU devices of a process all use the same cores.
    sharing = jax.local_device_count("cpu") if device.platform == "cpu" else 1
    return measure_peak(device, dtype, repeats=4) / sharing, f"a {name} matmul, timed at start-up"
