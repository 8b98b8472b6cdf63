"""Size a run with no accelerator present: its memory, its time and cost, and the best mesh.

The figures are for the config's own mesh. If its file sets none, or one that the devices cannot form, they
are for the suggested one. Times are estimates.
"""

import argparse
import contextlib
import math
import pathlib
from typing import Any

from k3train.cli import arguments
from k3train.core.hardware import HARDWARE

EXAMPLE = "k3train plan --config k3 --hardware h100 --devices 2048 --price 2.5"

_CAUSES = {
    "matmul": "dense matmuls",
    "grouped": "experts' matmuls",
    "attention": "attention",
    "tf32": "TF32 matmuls",
    "float32": "float32 matmuls",
    "memory": "kernels bound by memory",
    "near": "waiting for links within hosts",
    "far": "waiting for links across hosts",
    "host": "waiting for the host's memory",
    "pipeline": "the pipeline's bubble and padding",
}
_LINKS = {"near": "within its host", "far": "across hosts", "host": "to and from host memory"}
Rows = list[tuple[str, str]]


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0, such as 2.5")


def _rate(text: str) -> tuple[str, float]:
    name, equals, rate = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=RATE, such as far=25e9")
    return name, _amount(rate)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    add = parser.add_argument
    add("--hardware", metavar="NAME", type=str.lower, help=f"{', '.join(HARDWARE)} (default: CPU)")
    add("--devices", type=arguments.positive, metavar="N", help="default: as many as the config's mesh names")
    add("--price", type=_amount, metavar="DOLLARS", help="of one device for one hour")
    add("--rates", type=pathlib.Path, metavar="FILE", help="measured ones, as scripts/accept.sh writes them")
    add("--rate", type=_rate, action="append", default=[], metavar="NAME=RATE", help="such as far=25e9")
    add("--compile", action="store_true", help="confirm it by compiling the real step for those devices")
    arguments.add_stage(parser)
    arguments.add_devices(parser)
    arguments.add_json(parser)


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _layout(figures: dict[str, Any]) -> Rows:
    mesh = " x ".join(f"{axis} {size}" for axis, size in figures["mesh"].items() if size > 1)
    choices = figures["choices"]
    rows = [
        ("Parameters", f"{figures['total_params']:,}"),
        ("  active, without the embedding", f"{figures['active_params']:,}"),
        ("FLOPs a token, forward and backward", f"{figures['flops_per_token']:,.0f}"),
        ("Mesh, as suggested" if figures["mesh_is_suggested"] else "Mesh", mesh or "one device"),
        ("Microbatches", str(figures["microbatches"])),
        ("Remat; dispatch", f"{choices['remat']}; {choices['dispatch']}"),
    ]
    if mesh:
        rows.append(("Weights are gathered", "once a step" if choices["keep_weights"] else "by layer"))
    if "vision_params" in figures:
        rows.insert(2, ("  the vision tower and its projector", f"{figures['vision_params']:,}"))
        rows.insert(4, ("FLOPs an image patch, without attention", f"{figures['flops_per_patch']:,.0f}"))
    if figures["mesh"]["stage"] > 1:
        rows.append(("Pipeline bubble (idle over busy ticks)", f"{figures['bubble']:.1%}"))
        rows.append(("Padding layers over real ones", f"{figures['padding_layers']:.1%}"))
    return rows


def _memory(figures: dict[str, Any]) -> Rows:
    rows = [("Memory a device, estimated", _size(figures["bytes_per_device"]))]
    rows += [(f"  {kind}", _size(size)) for kind, size in figures["bytes_by_kind"].items()]
    if figures["host_bytes_per_device"]:
        rows.append(("Offloaded to the host, a device", _size(figures["host_bytes_per_device"])))
    if "compiled_bytes_per_device" in figures:
        rows.append(("Memory a device, compiled", _size(figures["compiled_bytes_per_device"])))
    if "fits" in figures:
        rows.append((f"Fits in {_size(figures['memory_limit_bytes'])}", "yes" if figures["fits"] else "NO"))
    if figures["host_bytes_per_device"] and "fits_host" in figures:
        limit = _size(figures["host_limit_bytes"])
        rows.append((f"Fits in a usual host's {limit} a device", "yes" if figures["fits_host"] else "NO"))
    return rows


def _work(figures: dict[str, Any]) -> Rows:
    rows = [
        (f"A device sends, {_LINKS[link]}", _size(x)) for link, x in figures["bytes_by_link"].items() if x
    ]
    if crossing := figures["cross_host_bytes_per_token"]:
        rows.append(("Across hosts, for each token", f"{_rounded(crossing / 1e6)} MB"))
    if flops := figures.get("executed_flops_by_precision"):
        rows.append(("Executed matmul FLOPs over model FLOPs", f"{figures['executed_over_model_flops']:.2f}"))
        rows += [(f"  in {name}", f"{count / flops.total():.1%}") for name, count in sorted(flops.items())]
    return rows


def _time(figures: dict[str, Any]) -> Rows:
    seconds = figures["seconds_by_cause"]
    rows = [("Seconds a step, estimated", _rounded(figures["step_seconds"]))]
    rows += [(f"  {words}", _rounded(seconds[cause])) for cause, words in _CAUSES.items() if cause in seconds]
    rows += [("MFU", f"{figures['mfu']:.1%}"), ("Tokens a second", _rounded(figures["tokens_per_second"]))]
    for suffix in ("", "_of_all_stages")[: 1 + ("days_of_all_stages" in figures)]:
        words, cost = suffix.replace("_", " "), figures[f"cost{suffix}"]
        if (days := figures[f"days{suffix}"]) is not None:
            rows.append((f"Days{words}", _rounded(days)))
        if cost is not None:
            rows.append((f"Cost{words}", f"${cost:,.{0 if cost >= 100 else 2}f}"))
    return rows


def _show(title: str, figures: dict[str, Any]) -> None:
    arguments.print_table((title, ""), _layout(figures) + _memory(figures) + _work(figures) + _time(figures))
    print(f"The time is from {figures['time_is_from']}, for text, without start-up, saves or evaluation.")
    if "fits" in figures:
        print("It takes the experts to be balanced, and every kernel to pass `auto`'s trial.")
    for kind, assumed in (("Assumed", True), ("Measured or given", False)):
        rates = [
            item for item in figures["rates"].items() if (item[0] in figures["assumed_rates"]) == assumed
        ]
        if rates:
            print(f"{kind} FLOPs or bytes a second: {', '.join(f'{name} {x:.3g}' for name, x in rates)}.")
    if "fits" not in figures:
        print("For a suggested mesh, add --hardware NAME --devices N.")
    elif figures["suggested"]:
        seconds = _rounded(figures["suggested_step_seconds"])
        print(f"The fastest layout that fits takes {seconds} s, by the formula.")
        print(f"Suggested: {figures['suggested']}")
    else:
        print("Found no mesh of this size that fits. Use more devices, or the `compute` memory options.")


def run(args: argparse.Namespace) -> None:
    config = arguments.read_config(args)
    stage = arguments.stage_index(args, config)

    from k3train.checks.sizing import Question, plan_figures
    from k3train.core.hardware import hardware_named
    from k3train.core.mesh import device_count
    from k3train.planning.rates import checked, measured_rates
    from k3train.runtime.devices import configure_runtime

    hardware = hardware_named(args.hardware)
    rates = measured_rates(args.rates, hardware) if args.rates else {}
    rates |= checked(dict(args.rate), hardware, "--rate")
    devices = args.devices or args.cpu_devices or device_count(config.stage(stage).mesh)
    if args.compile:
        # Only the CPU backend starts, so that a real accelerator here is left to its job.
        configure_runtime(1 if args.hardware else devices)
    domain = args.cpu_devices or (1 if args.devices else devices)
    insist = any(key.startswith("mesh.") for key in args.overrides)
    asked = Question(args.hardware, devices, domain, rates, args.price, args.compile, insist)
    figures = plan_figures(config, stage, asked)
    if args.json:
        return arguments.print_json(figures)
    _show(f"{args.config} on {devices:,} x {args.hardware or 'cpu'}", figures)
