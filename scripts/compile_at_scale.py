"""Compiles the large presets' steps for absent accelerators, and prints a table for docs/measurements.md.

Run it as `python scripts/compile_at_scale.py gpu [ROW...]` with the `cuda` extra, or with `tpu` and the `tpu`
extra. A row takes minutes. It exits 1 if a step does not fit, if `plan`'s memory is more than 15% off, or if
`k3` on H100s is past a bound that it has met.
"""

import sys

from k3train.checks.sizing import Question, plan_figures
from k3train.config.files import load_config
from k3train.core.hardware import GIB, HARDWARE
from k3train.runtime.devices import configure_runtime

# A preset, its stage, the hardware and the devices.
CASES = [
    ("k3", 1, "h100", 2048),
    ("k3_full", 4, "h100", 2048),
    ("pod", 1, "h100", 256),
    ("one_node", 1, "h100", 8),
    ("one_gpu", 1, "h100", 1),
    ("k3_full", 1, "h100", 2048),
    ("k3", 1, "gb200", 2048),
    ("k3_lora", 1, "h100", 64),
    ("k3", 1, "v5p", 2048),
    ("k3_full", 4, "v5p", 2048),
    ("pod", 1, "v5p", 256),
]
MOST = {
    "cross_host_bytes_per_token": 50e6,
    "executed_over_model_flops": 1.32,
    "compiled_bytes_per_device": 68 * GIB,
}


def run(preset: str, stage: int, name: str, devices: int) -> bool:
    config = load_config(preset)
    formula, found = (
        plan_figures(config, stage - 1, Question(name, devices, 1, {}, None, compiling, True))
        for compiling in (False, True)
    )
    memory = found["compiled_bytes_per_device"]
    off = found["bytes_per_device"] / memory - 1
    cells = [
        f"`{preset}`" + f", stage {stage}" * (len(config.spans) > 1),
        f"{devices:,} {name}",
        f"{memory / GIB:.1f} ({off:+.0%})",
        f"{found['executed_over_model_flops']:.2f}",
        f"{found['cross_host_bytes_per_token'] / 1e6:.3g}",
        f"{found['step_seconds']:.3g} ({formula['step_seconds'] / found['step_seconds'] - 1:+.0%})",
        f"{found['mfu']:.1%}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    print(found, file=sys.stderr)
    if (preset, name) == ("k3", "h100") and (
        found["mfu"] < 0.3 or any(found[k] > x for k, x in MOST.items())
    ):
        return False
    return found["fits"] and abs(off) <= 0.15


def main(platform: str, *rows: str) -> int:
    configure_runtime(cpu_devices=1)
    cases = [case for case in CASES if HARDWARE[case[2]].platform == platform]
    results = [run(*case) for row, case in enumerate(cases, 1) if not rows or str(row) in rows]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
