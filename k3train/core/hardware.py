"""Accelerators by name: their speed, memory and links."""

import dataclasses

from k3train.errors import InputError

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
