"""Time real training steps, as a share of the matmul peak measured in the same run.

With --kernels, time every backend of every op instead: at K3's sizes on an accelerator, unless --config says
otherwise.
"""

import argparse
import os
import time

from k3train.cli import arguments

EXAMPLE = "k3train bench --config bench --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, default="")
    parser.add_argument("--kernels", action="store_true", help="time, error and share of roofline of each op")
    parser.add_argument(
        "--steps", type=arguments.positive, default=7, metavar="N", help="to time (default: 7)"
    )
    arguments.add_stage(parser)
    arguments.add_devices(parser)
    arguments.add_json(parser)


def _kernels(args: argparse.Namespace) -> None:
    import jax

    from k3train.checks.kernel_table import measure_kernels
    from k3train.runtime.devices import configure_runtime

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch may need some of the GPU too.
    configure_runtime(args.cpu_devices)
    args.config = args.config or ("bench" if jax.default_backend() == "cpu" else "k3")
    found = measure_kernels(arguments.read_stage(args))
    if args.json:
        return arguments.print_json(found)
    rows = []
    for row in found["kernels"]:
        cells = [row.get("skipped", ""), "", ""]
        if "seconds" in row:
            error = (
                "" if "error" not in row else "not finite" if row["error"] is None else f"{row['error']:.1e}"
            )
            cells = [f"{1e3 * row['seconds']:,.2f} ms", error, f"{row['roofline']:.1%}"]
        rows.append((row["op"], row["backend"], *cells))
    arguments.print_table(("Op", "Backend", "Forward and backward", "Error", "Roofline"), rows)
    print(f"{found['device']}, jax {found['jax']}, {found['dtype']}. Errors are against xla in float32.")
    print(f"Measured: {found['peak_flops'] / 1e9:,.0f} GFLOP/s, {found['bytes_per_second'] / 1e9:,.0f} GB/s.")
    for op, sizes in {row["op"]: row["sizes"] for row in found["kernels"]}.items():
        print(f"{op}: {', '.join(f'{name} {size}' for name, size in sizes.items() if size)}")


def run(args: argparse.Namespace) -> None:
    if args.kernels:
        return _kernels(args)
    args.config = args.config or "bench"
    started, config = time.perf_counter(), arguments.read_stage(args)

    from k3train.checks.throughput import measure_throughput
    from k3train.runtime.devices import configure_runtime, split_cpu

    configure_runtime(args.cpu_devices, config)
    split_cpu(config)
    result = measure_throughput(config, args.steps, started)
    if args.json:
        return arguments.print_json(result)
    rows = [
        ("Tokens a second", f"{result['tokens_per_second']:,.0f}"),
        ("Median step", f"{result['step_seconds']:.3f} s"),
        ("Model FLOPs a token", f"{result['flops_per_token'] / 1e6:,.1f} million"),
        (f"Measured {result['dtype']} matmul peak", f"{result['peak_flops'] / 1e9:,.0f} GFLOP/s"),
        ("Share of that peak (MFU)", f"{result['mfu']:.1%}"),
        ("Compiling", f"{result['compile_seconds']:.0f} s"),
        ("First step done after", f"{result['first_step_seconds']:.0f} s"),
        ("Peak memory", f"{result['peak_memory_bytes'] / 2**30:.2f} GiB"),
    ]
    arguments.print_table((f"Throughput of {args.config}", ""), rows)
