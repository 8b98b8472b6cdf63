"""Compiles the large presets' steps for absent accelerators, and prints a table for docs/measurements.md.

Run it as `python scripts/compile_at_scale.py tpu` with the `tpu` extra, or with `gpu` and the `cuda` extra.
A row takes minutes. It exits 1 if a step does not fit, if `plan`'s estimate is more than 20% off, or if a
routed expert's weights are gathered across the expert axis.
"""

import dataclasses
import math
import sys

from k3train.checks.compile import compile_step
from k3train.checks.costs import compiled_collectives
from k3train.config.files import load_config
from k3train.core.hardware import GIB, HARDWARE
from k3train.core.mesh import AXES
from k3train.planning.counts import flops_per_token
from k3train.planning.plan import plan_as_given
from k3train.runtime.devices import configure_runtime

MILLION = {
    "train.seq_len": 2**20,
    "train.batch_size": 16,
    "train.microbatches": 1,
    "mesh.stage": 1,
    "mesh.interleave": 1,
    "mesh.expert": 16,
    "mesh.context": 128,
    "compute.offload_activations": True,
    "compute.offload_optimizer": True,
}
CASES = [
    ("k3", "v5p", 2048, {}),
    ("k3", "v5p", 2048, MILLION),
    ("pod", "v5p", 256, {}),
    ("k3", "h100", 2048, {}),
    ("one_node", "h100", 8, {}),
    ("one_gpu", "h100", 1, {}),
]


def run(preset: str, name: str, devices: int, overrides: dict[str, int]) -> bool:
    config = load_config(preset, {key: str(value) for key, value in overrides.items()})
    plan = plan_as_given(config, devices, HARDWARE[name])
    compiled, cfg, train = compile_step(plan.config, name, devices), config.model, config.train
    model_flops = flops_per_token(cfg, train.seq_len) * train.batch_size * train.seq_len / devices
    mesh = dataclasses.asdict(plan.config.mesh)
    cells = [
        f"`{preset}`, {train.batch_size:,} x {train.seq_len:,}",
        f"{devices:,} {name}",
        ", ".join(f"{axis} {mesh[axis]}" for axis in (*AXES, "interleave") if mesh[axis] > 1) or "none",
        f"{compiled.bytes / GIB:.1f}",
        f"{plan.bytes_per_device / GIB:.1f} ({plan.bytes_per_device / compiled.bytes - 1:+.0%})",
        f"{compiled.matmul_flops / model_flops:.2f}",
        f"{sum(compiled.collective_bytes.values()) / GIB:,.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)

    # Gathered expert weights are known by their sides and their size.
    expert = cfg.routed_expert_hidden_size * cfg.moe_intermediate_size
    sides = {cfg.routed_expert_hidden_size, cfg.moe_intermediate_size}
    gathers = [each.shape for each in compiled_collectives(compiled.text) if each.kind == "all-gather"]
    held = max(
        (
            math.prod(shape) // expert
            for shape in gathers
            if sides & set(shape[1:]) and math.prod(shape) % expert == 0
        ),
        default=0,
    )
    print(f"The largest gather of experts holds {held} of {cfg.num_experts}.", file=sys.stderr)
    problems = {
        "it does not fit": compiled.bytes > HARDWARE[name].memory_bytes,
        "the estimate is over 20% off": abs(plan.bytes_per_device / compiled.bytes - 1) > 0.2,
        "a rank gathers other than its own experts": name == "v5p"
        and held != cfg.num_experts // mesh["expert"],
    }
    for problem in filter(problems.get, problems):
        print(f"FAILED: {problem}", flush=True)
    return not any(problems.values())


def main(platform: str, *rows: str) -> int:
    configure_runtime(cpu_devices=1)
    cases = [case for case in CASES if HARDWARE[case[1]].platform == platform]
    results = [run(*case) for row, case in enumerate(cases, 1) if not rows or str(row) in rows]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
