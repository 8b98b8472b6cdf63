"""Accelerators by name: their speed, memory and links."""

import dataclasses

from k3train.errors import InputError

GIB = 2**30

# FLOPs by the kind of work, and bytes by the way that they take. A device has a rate for each.
ARITHMETIC = ("matmul", "grouped", "attention", "tf32", "float32")
TRAFFIC = ("memory", "near", "far", "host")
Rates = dict[str, float]

# The shares of a data sheet's figures that we expect. They are the middle of what is reported for an H100.
_REACHED = {"matmul": 650 / 989, "grouped": 460 / 989, "attention": 350 / 989, "tf32": 330 / 989}
_MEMORY_REACHED = 2.8 / 3.35


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One JAX device. Speeds are from the maker's data sheet, and those of links are in one direction."""

    platform: str
    device_kinds: tuple[str, ...]
    """What JAX calls it. Slower variants of a chip are left out, and get a measured peak."""
    peak_flops: float
    """Dense bfloat16."""
    float32_flops: float
    """What a true float32 matmul reaches."""
    memory_bytes: int
    """What a program can use."""
    memory_speed: float
    domain: int
    """The most devices that share fast links: an NVLink domain, or a TPU slice."""
    near_speed: float
    far_speed: float
    """Its share of the network between domains."""
    host_speed: float = 25e9
    host_bytes: float = 200e9
    """What it may offload: most of its share of a usual host's memory."""

    @property
    def rates(self) -> Rates:
        """FLOPs or bytes a second. They are assumed, not measured."""
        links = {"near": self.near_speed, "far": self.far_speed, "host": self.host_speed}
        rates = {kind: share * self.peak_flops for kind, share in _REACHED.items()}
        return rates | {"float32": self.float32_flops, "memory": _MEMORY_REACHED * self.memory_speed} | links

    def domain_of(self, devices: int) -> int:
        """The largest that a job of so many devices can have throughout."""
        return max(size for size in range(1, min(self.domain, devices) + 1) if devices % size == 0)


# A TPU's float32 matmul is six passes in bfloat16. A TPU7x chip is two devices.
# fmt: off
HARDWARE = {
    "a100": Hardware("gpu", ("NVIDIA A100-SXM4-80GB",), 312e12, 17e12, 76 * GIB, 2.04e12, 8, 300e9, 25e9,
                     12e9, 100e9),
    "h100": Hardware("gpu", ("NVIDIA H100 80GB HBM3",), 989e12, 50e12, 76 * GIB, 3.35e12, 8, 450e9, 50e9),
    "h200": Hardware("gpu", ("NVIDIA H200",), 989e12, 50e12, 134 * GIB, 4.8e12, 8, 450e9, 50e9),
    "b200": Hardware("gpu", ("NVIDIA B200",), 2250e12, 56e12, 170 * GIB, 7.7e12, 8, 900e9, 50e9),
    "gb200": Hardware("gpu", ("NVIDIA GB200",), 2500e12, 60e12, 174 * GIB, 8e12, 72, 900e9, 50e9, 150e9),
    "v5e": Hardware("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 22e12, 15 * GIB, 0.82e12, 256, 180e9, 3e9,
                    12e9, 40e9),
    "v5p": Hardware("tpu", ("TPU v5", "TPU v5p"), 459e12, 50e12, 95 * GIB, 2.77e12, 6144, 540e9, 6e9,
                    12e9, 95e9),
    "v6e": Hardware("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 100e12, 31 * GIB, 1.64e12, 256, 360e9, 12e9,
                    25e9, 150e9),
    "tpu7x": Hardware("tpu", ("TPU7x",), 1153.5e12, 126e12, 94 * GIB, 3.69e12, 18432, 270e9, 6e9,
                      25e9, 100e9),
}
# fmt: on
# Our choice for a CPU device. It is no machine's, so that all the processes of a run choose alike.
CPU = Hardware("cpu", (), 100e9, 60e9, 4 * GIB, 12e9, 2**20, 5e9, 1e9, 10e9)


def hardware_named(name: str | None) -> Hardware:
    if name is None:
        return CPU
    if name not in HARDWARE:
        raise InputError(f"--hardware: {name!r} is not one of {', '.join(HARDWARE)}")
    return HARDWARE[name]


def hardware_of(device_kind: str) -> Hardware | None:
    return next((each for each in HARDWARE.values() if device_kind in each.device_kinds), None)
