"""Size a run with no accelerator present: parameters, FLOPs, memory a device, and a mesh.

The figures are for the config's own mesh. If its file sets none, or one that the devices cannot form, they
are for the suggested one.
"""

import argparse
from typing import Any

from k3train.cli import arguments

EXAMPLE = "k3train plan --config k3 --hardware h100 --devices 2048"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    add = parser.add_argument
    add("--hardware", metavar="NAME", type=str.lower, help="a100, h100, h200, v5e, v5p or v6e (default: CPU)")
    add("--devices", type=arguments.positive, metavar="N", help="default: as many as the config's mesh names")
    add("--compile", action="store_true", help="confirm it by compiling the real step for those devices")
    arguments.add_stage(parser)
    arguments.add_devices(parser)
    arguments.add_json(parser)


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

    from k3train.checks.sizing import plan_figures
    from k3train.core.mesh import device_count
    from k3train.runtime.devices import configure_runtime

    devices = args.devices or args.cpu_devices or device_count(config.mesh)
    if args.compile:
        # Only the CPU backend starts, so that a real accelerator here is left to its job.
        configure_runtime(1 if args.hardware else devices)
    insist = any(key.startswith("mesh.") for key in args.overrides)
    figures = plan_figures(config, args.hardware, devices, args.compile, insist)
    if args.json:
        return arguments.print_json(figures)
    _show(f"{args.config} on {devices:,} x {args.hardware or 'cpu'}", figures)
