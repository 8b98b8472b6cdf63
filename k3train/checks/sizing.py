"""The figures of `k3train plan`: the planner's, and those of a real compile if one is asked for."""

import dataclasses
from typing import Any

from k3train.config.execution import MeshConfig
from k3train.config.schema import Config
from k3train.console import log
from k3train.core.hardware import hardware_named
from k3train.core.mesh import AXES
from k3train.errors import InputError
from k3train.planning import counts
from k3train.planning.memory import offloaded_bytes
from k3train.planning.plan import Plan, plan_as_given, suggest


def _flags(config: Config, plan: Plan) -> str:
    """The overrides that turn `config` into the plan's."""
    given, wanted = dataclasses.asdict(config.mesh), dataclasses.asdict(plan.config.mesh)
    flags = [f"--config.mesh.{name}={size}" for name, size in wanted.items() if size != given[name]]
    return " ".join([*flags, f"--config.train.microbatches={plan.config.train.microbatches}"])


def plan_figures(
    config: Config, name: str | None, devices: int, compiling: bool, insist: bool
) -> dict[str, Any]:
    """With `insist`, the config's mesh is never replaced by the suggested one."""
    hardware = hardware_named(name) if name else None
    best = suggest(config, hardware, devices) if hardware else None
    is_unset = config.mesh == MeshConfig() and devices > 1
    try:
        plan = best if best and is_unset and not insist else plan_as_given(config, devices, hardware)
    except InputError as error:
        if insist or not best:
            raise
        log.warning(f"Showing the suggested mesh, since the config's will not do: {error}")
        plan = best
    figures: dict[str, Any] = {
        "total_params": counts.total_params(config.model),
        "active_params": counts.active_params(config.model),
        "flops_per_token": counts.flops_per_token(config.model, config.train.seq_len),
        "devices": devices,
        "mesh": {axis: getattr(plan.config.mesh, axis) for axis in AXES},
        "mesh_is_suggested": plan is best,
        "microbatches": plan.config.train.microbatches,
        "bubble": plan.bubble,
        "padding_layers": plan.padding,
        "bytes_per_device": plan.bytes_per_device,
        "bytes_by_kind": plan.memory,
        "host_bytes_per_device": offloaded_bytes(plan.config, hardware.platform if hardware else "cpu"),
    }
    if config.model.vision:
        figures["vision_params"] = counts.vision_params(config.model)
        figures["flops_per_patch"] = counts.flops_per_patch(config.model)
    if compiling:
        from k3train.checks.compile import compile_step

        log.info("Compiling the step. A large one takes minutes.")
        compiled = compile_step(plan.config, name, devices)
        tokens = config.train.batch_size * config.train.seq_len / devices
        figures["compiled_bytes_per_device"] = compiled.bytes
        figures["executed_over_model_flops"] = compiled.matmul_flops / tokens / figures["flops_per_token"]
        figures["collective_bytes"] = compiled.collective_bytes
    if hardware:
        limit = figures["memory_limit_bytes"] = hardware.memory_bytes
        figures["fits"] = figures.get("compiled_bytes_per_device", plan.bytes_per_device) <= limit
        figures["suggested"] = _flags(config, best) if best and best.bytes_per_device <= limit else None
    return figures
