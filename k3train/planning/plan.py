"""What a config needs on a number of devices, and the mesh that should run it fastest."""

import dataclasses
import math
from collections.abc import Iterator

from k3train.config.execution import MeshConfig
from k3train.config.schema import Config
from k3train.core.hardware import Hardware
from k3train.core.mesh import ROW_AXES, device_count, fit_config
from k3train.core.params import specs
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup
from k3train.parallel.pipeline import Schedule
from k3train.planning.counts import active_params, flops_per_token, total_params
from k3train.planning.memory import estimate_memory, stack_of

# The estimate can be this much too low, so a suggestion leaves room for it.
_HEADROOM = 0.85


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    """With the size of every mesh axis set."""
    memory: dict[str, int]

    @property
    def bytes_per_device(self) -> int:
        return sum(self.memory.values())

    @property
    def bubble(self) -> float:
        return Schedule(self.config.mesh, self.config.train.microbatches).bubble

    @property
    def padding(self) -> float:
        mesh = self.config.mesh
        return plan_stages(self.config.model, mesh.stage * mesh.interleave).padding if mesh.stage > 1 else 0.0


def _slices(hardware: Hardware | None, devices: int) -> int:
    return -(-devices // hardware.slice_size) if hardware and hardware.platform == "tpu" else 1


def plan_as_given(config: Config, devices: int, hardware: Hardware | None = None) -> Plan:
    """With no `hardware`, for CPU devices."""
    if config.mesh.replica % (slices := _slices(hardware, devices)):
        raise InputError(f"mesh.replica: {config.mesh.replica} must be a multiple of the {slices} TPU slices")
    config = fit_config(config, devices)
    Model(config.model, Setup(mesh=config.mesh))  # It refuses a mesh that a sub-layer cannot run on.
    return Plan(config, estimate_memory(config, hardware.platform if hardware else "cpu"))


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def _meshes(config: Config, hardware: Hardware, devices: int) -> Iterator[MeshConfig]:
    replica = math.lcm(_slices(hardware, devices), config.mesh.replica)
    most_shards = devices if all(module.context_parallel for module, _ in stack_of(config.model)) else 1
    routes = any(
        "experts" in spec.axes for module, _ in stack_of(config.model) for spec in specs(module).values()
    )
    for stage in _divisors(devices // replica, 8):
        for expert in _divisors(devices // replica // stage, 128 if routes else 1):
            for context in _divisors(devices // replica // stage // expert, most_shards):
                data = devices // (replica * stage * expert * context)
                for interleave in (1, 2, 3, 6) if stage > 1 else (1,):
                    yield MeshConfig(replica, stage, data, expert, context, config.mesh.dispatch, interleave)


def _candidates(config: Config, hardware: Hardware, devices: int) -> Iterator[Config]:
    for mesh in _meshes(config, hardware, devices):
        rows = config.train.batch_size // device_count(mesh, ROW_AXES)
        for microbatches in _divisors(rows, 256):
            train = dataclasses.replace(config.train, microbatches=microbatches)
            candidate = dataclasses.replace(config, mesh=mesh, train=train)
            if device_count(mesh) == devices and not any(candidate.layout_problems()):
                yield candidate


def _step_seconds(plan: Plan, hardware: Hardware, total: int, active: int, flops: float) -> float:
    """Crude, and only for ranking meshes: arithmetic at half the peak, then traffic with no overlap."""
    cfg, mesh, train = plan.config.model, plan.config.mesh, plan.config.train
    tokens = train.batch_size * train.seq_len / device_count(mesh)
    routed = (total - active) * cfg.num_experts / max(cfg.num_experts - cfg.num_experts_per_token, 1)
    # Each microbatch moves a weight three times: twice in bfloat16, and its gradient in float32.
    moves = routed / mesh.expert * ((device_count(mesh, ("data", "context")) > 1) + (mesh.expert > 1))
    moves += (total - routed) * (device_count(mesh, ("data", "expert", "context")) > 1)
    traffic = 8 * moves * train.microbatches / mesh.stage
    setup = Setup(plan.config.compute, mesh, hardware.platform)
    traffic += tokens * sum(count * x.sent_bytes(setup, train.seq_len) for x, count in stack_of(cfg))
    # Short matmuls run below the peak, so a microbatch costs as if it had 512 more tokens.
    arithmetic = (tokens + 512 * train.microbatches / mesh.stage) * flops / (hardware.peak_flops / 2)
    return (arithmetic + traffic / hardware.link_speed) * (1 + plan.bubble) * (1 + plan.padding)


def suggest(config: Config, hardware: Hardware, devices: int) -> Plan | None:
    """The fastest mesh and number of microbatches that fit; else the smallest; None if none is valid."""
    counts = total_params(config.model), active_params(config.model)
    flops = flops_per_token(config.model, config.train.seq_len)
    plans = [
        Plan(each, estimate_memory(each, hardware.platform))
        for each in _candidates(config, hardware, devices)
    ]
    if fitting := [plan for plan in plans if plan.bytes_per_device <= _HEADROOM * hardware.memory_bytes]:
        return min(fitting, key=lambda plan: _step_seconds(plan, hardware, *counts, flops))
    return min(plans, key=lambda plan: plan.bytes_per_device, default=None)
