"""What a config needs on a number of devices, and the layout that should run it fastest."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from k3train.config.execution import MeshConfig
from k3train.config.schema import Config
from k3train.core.hardware import CPU, Hardware, Rates
from k3train.core.mesh import ROW_AXES, device_count, fit_config
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup
from k3train.planning.choices import HEADROOM, choose, fits_host, options
from k3train.planning.memory import estimate_memory, offloaded_by_kind
from k3train.planning.shapes import held_model, setup_of, specs_of, stack_of
from k3train.planning.step_time import estimate_seconds


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    """With the size of every mesh axis set, and every choice made."""
    hardware: Hardware

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        return estimate_memory(self.config, self.hardware.platform)

    @property
    def bytes_per_device(self) -> int:
        return sum(self.memory.values())

    @property
    def host_bytes(self) -> int:
        return sum(offloaded_by_kind(self.config, self.hardware.platform).values())

    @property
    def has_room(self) -> bool:
        """Whether it fits even if the estimate is somewhat low."""
        on_device = self.bytes_per_device <= HEADROOM * self.hardware.memory_bytes
        return on_device and fits_host(self.config, self.hardware)

    @property
    def bubble(self) -> float:
        return setup_of(self.config, self.hardware.platform).schedule.bubble

    @property
    def padding(self) -> float:
        mesh = self.config.mesh
        return plan_stages(self.config.model, mesh.stage * mesh.interleave).padding if mesh.stage > 1 else 0.0

    def seconds(self, rates: Rates) -> float:
        return estimate_seconds(self.config, self.hardware.platform, rates).total()


def _slices(hardware: Hardware, devices: int) -> int:
    return -(-devices // hardware.domain) if hardware.platform == "tpu" else 1


def plan_as_given(config: Config, devices: int, hardware: Hardware = CPU) -> Plan:
    if config.mesh.replica % (slices := _slices(hardware, devices)):
        raise InputError(f"mesh.replica: {config.mesh.replica} must be a multiple of the {slices} TPU slices")
    config = fit_config(config, devices)
    Model(config.model, Setup(mesh=config.mesh))  # It refuses a mesh that a sub-layer cannot run on.
    return Plan(choose(config, hardware), hardware)


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def _meshes(config: Config, hardware: Hardware, devices: int) -> Iterator[MeshConfig]:
    replica, stack = (
        math.lcm(_slices(hardware, devices), config.mesh.replica),
        stack_of(held_model(config, "cpu")),
    )
    # Short pieces of rows are tried only if there are too few rows for the devices.
    most_shards = max(config.train.seq_len // 2048, 4 * devices // config.train.batch_size, 1)
    most_shards = most_shards if all(module.context_parallel for module, _ in stack) else 1
    routes = any("experts" in spec.axes for module, _ in stack for spec in specs_of(module))
    base = dataclasses.replace(
        config.mesh, replica=replica, domain=config.mesh.domain or hardware.domain_of(devices)
    )
    for stage in _divisors(devices // replica, 8):
        for expert in _divisors(devices // replica // stage, 128 if routes else 1):
            for context in _divisors(devices // replica // stage // expert, most_shards):
                data = devices // (replica * stage * expert * context)
                for interleave in (1, 2, 3, 6) if stage > 1 else (1,):
                    yield dataclasses.replace(
                        base, stage=stage, data=data, expert=expert, context=context, interleave=interleave
                    )


def _layouts(config: Config, hardware: Hardware, devices: int) -> Iterator[Config]:
    for mesh in _meshes(config, hardware, devices):
        rows = config.train.batch_size // device_count(mesh, ROW_AXES)
        for microbatches in (count for count in _divisors(rows, 256) if count >= mesh.stage):
            train = dataclasses.replace(config.train, microbatches=microbatches)
            candidate = dataclasses.replace(config, mesh=mesh, train=train)
            if device_count(mesh) == devices and not any(candidate.layout_problems()):
                yield candidate


def _offloads(config: Config) -> Iterator[Config]:
    """From none to all that its remat allows."""
    for optimizer in (False, True):
        for activations in (False, True)[: 1 + (config.compute.remat not in ("none", "matmuls"))]:
            compute = dataclasses.replace(
                config.compute, offload_activations=activations, offload_optimizer=optimizer
            )
            yield dataclasses.replace(config, compute=compute)


def _least_seconds(layout: Config, hardware: Hardware, rates: Rates) -> float:
    """If memory were no limit: with the weights kept, or with them gathered as seldom as can be."""
    ways = reversed(list(options(next(_offloads(layout)), hardware.platform)))
    roomiest = {(each.mesh.keep_weights, each.mesh.dispatch): each for each in ways}
    return min(Plan(each, hardware).seconds(rates) for each in roomiest.values())


def suggest(config: Config, hardware: Hardware, devices: int, rates: Rates | None = None) -> Plan | None:
    """The fastest mesh, microbatches and offloads that fit; else the smallest; None if no mesh is valid.

    Nothing that changes what a run learns is touched, such as the batch or the precision.
    """
    rates, best, smallest = rates or hardware.rates, dict[float, Plan](), []
    bounds = [(_least_seconds(each, hardware, rates), each) for each in _layouts(config, hardware, devices)]
    for bound, layout in sorted(bounds, key=lambda pair: pair[0]):
        if bound >= min(best, default=math.inf):
            break
        offloads = list(_offloads(layout))
        least = Plan(list(options(offloads[-1], hardware.platform))[-1], hardware)
        smallest.append((least.bytes_per_device, offloads[-1]))
        if least.bytes_per_device <= HEADROOM * hardware.memory_bytes:
            for plan in (Plan(choose(each, hardware), hardware) for each in offloads):
                if plan.has_room:
                    best.setdefault(plan.seconds(rates), plan)
    if best or not smallest:
        return best[min(best)] if best else None
    return Plan(choose(min(smallest, key=lambda pair: pair[0])[1], hardware), hardware)
