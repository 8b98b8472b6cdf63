"""Size a run with no accelerator present: parameters, FLOPs, memory a device, and a mesh.

The figures are for the config's own mesh. If its file sets none, or one that the devices cannot form, they
are for the suggested one.
"""

import argparse
import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from k3train.cli import arguments
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.config.schema import Config
    from k3train.planning.plan import Plan

EXAMPLE = "k3train plan --config k3 --hardware h100 --devices 2048"

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    add = parser.add_argument
    add("--hardware", metavar="NAME", type=str.lower, help="a100, h100, h200, v5e, v5p or v6e (default: CPU)")
    add("--devices", type=arguments.positive, metavar="N", help="default: as many as the config's mesh names")
    add("--compile", action="store_true", help="confirm it by compiling the real step for those devices")
    arguments.add_stage(parser)
    arguments.add_devices(parser)
    arguments.add_json(parser)


def _flags(config: "Config", plan: "Plan") -> str:
    """The overrides that turn `config` into the plan's."""
    given, wanted = dataclasses.asdict(config.mesh), dataclasses.asdict(plan.config.mesh)
    flags = [f"--config.mesh.{name}={size}" for name, size in wanted.items() if size != given[name]]
    return " ".join([*flags, f"--config.train.microbatches={plan.config.train.microbatches}"])


def _figures(
    config: "Config", name: str | None, devices: int, compiling: bool, insist: bool
) -> dict[str, Any]:
    """With `insist`, the config's mesh is never replaced by the suggested one."""
    from k3train.core.hardware import hardware_named
    from k3train.core.mesh import AXES
    from k3train.planning import counts
    from k3train.planning.memory import offloaded_bytes
    from k3train.planning.plan import plan_as_given, suggest

    hardware = hardware_named(name) if name else None
    best = suggest(config, hardware, devices) if hardware else None
    is_unset = config.mesh == type(config.mesh)() and devices > 1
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
        figures["memory_limit_bytes"] = hardware.memory_bytes
        figures["fits"] = (
            figures.get("compiled_bytes_per_device", plan.bytes_per_device) <= hardware.memory_bytes
        )
        figures["suggested"] = (
            _flags(config, best) if best and best.bytes_per_device <= hardware.memory_bytes else None
        )
    return figures


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _show(title: str, figures: dict[str, Any]) -> None:
    mesh = " x ".join(f"{axis} {size}" for axis, size in figures["mesh"].items() if size > 1)
    rows = [
        ("Parameters", f"{figures['total_params']:,}"),
        ("  active, without the embedding", f"{figures['active_params']:,}"),
        ("FLOPs a token, forward and backward", f"{figures['flops_per_token']:,.0f}"),
        ("Mesh, as suggested" if figures["mesh_is_suggested"] else "Mesh", mesh or "one device"),
        ("Microbatches", str(figures["microbatches"])),
    ]
    if "vision_params" in figures:
        rows.insert(2, ("  the vision tower and its projector", f"{figures['vision_params']:,}"))
        rows.insert(4, ("FLOPs an image patch, without attention", f"{figures['flops_per_patch']:,.0f}"))
    if figures["mesh"]["stage"] > 1:
        rows.append(("Pipeline bubble (idle over busy ticks)", f"{figures['bubble']:.1%}"))
        rows.append(("Padding layers over real ones", f"{figures['padding_layers']:.1%}"))
    rows.append(("Memory a device, estimated", _size(figures["bytes_per_device"])))
    rows += [(f"  {kind}", _size(size)) for kind, size in figures["bytes_by_kind"].items()]
    if figures["host_bytes_per_device"]:
        rows.append(("Offloaded to the host, a device", _size(figures["host_bytes_per_device"])))
    if "compiled_bytes_per_device" in figures:
        rows.append(("Memory a device, compiled", _size(figures["compiled_bytes_per_device"])))
        rows.append(("Executed matmul FLOPs over model FLOPs", f"{figures['executed_over_model_flops']:.2f}"))
        rows.append(("Collectives a device and step", _size(sum(figures["collective_bytes"].values()))))
    if "fits" in figures:
        rows.append((f"Fits in {_size(figures['memory_limit_bytes'])}", "yes" if figures["fits"] else "NO"))
    arguments.print_table((title, ""), rows)
    if "fits" not in figures:
        print("For a suggested mesh, add --hardware NAME --devices N.")
    elif figures["suggested"]:
        print(f"Suggested: {figures['suggested']}")
    else:
        print("Found no mesh of this size that fits. Use more devices, or the `compute` memory options.")


def run(args: argparse.Namespace) -> None:
    config = arguments.read_stage(args)

    from k3train.core.mesh import device_count
    from k3train.runtime.devices import configure_runtime

    devices = args.devices or args.cpu_devices or device_count(config.mesh)
    if args.compile:
        # Only the CPU backend starts, so that a real accelerator here is left to its job.
        configure_runtime(1 if args.hardware else devices)
    insist = any(key.startswith("mesh.") for key in args.overrides)
    figures = _figures(config, args.hardware, devices, args.compile, insist)
    if args.json:
        return arguments.print_json(figures)
    _show(f"{args.config} on {devices:,} x {args.hardware or 'cpu'}", figures)
