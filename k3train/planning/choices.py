"""Fills in what a config leaves to the hardware: how weights and tokens travel, and what is recomputed."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from k3train.config.schema import Config
from k3train.core.hardware import CPU, GIB, HARDWARE, Hardware, hardware_of
from k3train.core.mesh import STORAGE_AXES, active, device_count, domain_of, fit_config
from k3train.parallel.expert import dispatch_of
from k3train.planning.memory import estimate_memory, offloaded_by_kind
from k3train.planning.step_time import estimate_seconds

# The estimate can be this much too low, so a choice leaves room for it.
HEADROOM = 0.87
# If nothing fits, the estimate or the limit is wrong, and this much over the least memory is accepted.
_NEARLY_LEAST = 1.1


def options(config: Config, platform: str) -> Iterator[Config]:
    """Each way to fill it in, from the one that takes the most memory to the one that takes the least."""
    mesh, compute, microbatches = config.mesh, config.compute, config.train.microbatches
    sharded = bool(active(mesh, STORAGE_AXES))
    counts = [count for count in range(microbatches, 0, -1) if microbatches % count == 0]
    remats = ("selective", "full") if compute.remat == "auto" else (compute.remat,)
    # On GPUs, a step with a ragged exchange overlaps nothing, so gathering may be faster in a domain too.
    either = platform == "gpu" and mesh.dispatch == "auto" and dispatch_of(mesh) == "moonep"
    dispatches = ("auto", "gather") if either else (mesh.dispatch,)
    for keep in (True, False)[not sharded :] if mesh.keep_weights is None else (mesh.keep_weights,):
        streams = sharded and not keep and mesh.stage == 1
        together = counts if streams and not mesh.in_flight else (mesh.in_flight,)
        choice: Any
        for choice in itertools.product(together, remats, dispatches):
            yield dataclasses.replace(
                config,
                mesh=dataclasses.replace(mesh, keep_weights=keep, in_flight=choice[0], dispatch=choice[2]),
                compute=dataclasses.replace(compute, remat=choice[1]),
            )


def fits_host(config: Config, hardware: Hardware) -> bool:
    return sum(offloaded_by_kind(config, hardware.platform).values()) <= hardware.host_bytes


def choose(config: Config, hardware: Hardware) -> Config:
    """The fastest that fits, at the assumed rates. `config.mesh.data` must be set."""
    domain = config.mesh.domain or hardware.domain_of(device_count(config.mesh))
    config = dataclasses.replace(config, mesh=dataclasses.replace(config.mesh, domain=domain))
    ranked, sizes = list(options(config, hardware.platform)), []
    ranked = [each for each in ranked if fits_host(each, hardware)] or ranked[-1:]
    ranked.sort(key=lambda each: estimate_seconds(each, hardware.platform, hardware.rates).total())
    for option in ranked:
        sizes.append(sum(estimate_memory(option, hardware.platform).values()))
        if sizes[-1] <= HEADROOM * hardware.memory_bytes:
            return option
    return next(each for each, size in zip(ranked, sizes, strict=True) if size <= _NEARLY_LEAST * min(sizes))


def described(devices: Sequence[Any]) -> Hardware:
    """What is assumed of them. An accelerator that the table lacks is like an old one, but for memory."""
    platform = devices[0].platform
    own = [x for x in devices if x in jax.local_devices()]  # Those that are only compiled for have no pool.
    pool = (own[0].memory_stats() or {}).get("bytes_limit", 0) // GIB * GIB if own else 0
    if not (hardware := CPU if platform == "cpu" else hardware_of(devices[0].device_kind)):
        hardware = dataclasses.replace(HARDWARE["v5p" if platform == "tpu" else "a100"], memory_bytes=pool)
    elif platform != "cpu" and 0 < pool < hardware.memory_bytes - GIB:  # The user has made it smaller.
        hardware = dataclasses.replace(hardware, memory_bytes=pool)
    return dataclasses.replace(hardware, domain=domain_of(devices))


def for_devices(config: Config, devices: Sequence[Any]) -> Config:
    """`config` with its mesh fitted to the devices, and every choice made."""
    return choose(fit_config(config, len(devices)), described(devices))


def predicted_seconds(chosen: Config, devices: Sequence[Any]) -> float:
    """A step's, at the assumed rates."""
    return estimate_seconds(chosen, devices[0].platform, described(devices).rates).total()
