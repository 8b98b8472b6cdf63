"""Compiles each kernel and tiling at K3's shapes for the A100, H100 and B200, and prints what each needs.

Run it as `python scripts/compile_kernels.py [PART OF A CASE'S NAME [80|90|100...]]` with the `triton` extra,
on any CPU.
It exits 1 if a kernel does not fit shared memory, spills registers, or multiplies without tensor cores.
"""

import contextlib
import io
import os
import re
import sys
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import jax
import jax.numpy as jnp
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from k3train.ops.attention.trial import Attention
from k3train.ops.backends import backend, with_tilings
from k3train.ops.convolution.trial import Convolution
from k3train.ops.depth_mix.trial import Mix
from k3train.ops.gated_norm.trial import GatedNorm
from k3train.ops.grouped_matmul.trial import Experts, ExpertsNetwork, ExpertsSums
from k3train.ops.kda.trial import Kda
from k3train.ops.kda_step.trial import KdaStep
from k3train.ops.trials import Trial, make_inputs
from k3train.ops.triton_call import Launch, compute_capability, launches

# The most shared memory that one block may ask for, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
POINTERS = {"bfloat16": "*bf16", "float32": "*fp32", "int32": "*i32", "int8": "*i8", "bool": "*i1"}


CASES: dict[str, Trial] = {
    "attention": Attention(1, 8192, 8192, 96, 192, 128, 512),
    "kda": Kda(1, 8192, 96, 128, 128),
    "kda, summary and pieces": Kda(1, 8192, 12, 128, 128, summary=True),
    "kda, decode": KdaStep(8, 96, 128, 4),
    "experts, 56 up": Experts(131072, 56, 512, 3584, 3072),
    "experts, 896 down": Experts(131072, 896, 64, 3072, 3584),
    "fused convolution": Convolution(2, 8192, 96, 128, 4),
    "fused norm": GatedNorm(2, 8192, 96, 128),
    "fused mix": Mix(8, 2, 8192, 7168),
    "fused experts": ExpertsNetwork(262144, 36, 256, 3584, 3072),
    "fused sums": ExpertsSums(524288, 16, 32, 36, 256, 3584),
}


def launches_of(trial: Trial, impl: str, capability: int) -> list[Launch]:
    """Of the forward pass alone, and with its gradient."""

    def all_passes(inputs: Any, fixed: Any) -> Any:
        def run(inputs: Any) -> Any:
            return trial.apply(backend(trial.backends, impl), inputs, fixed)

        if not inputs:
            return run(inputs)
        outputs, pull_back = jax.vjp(run, inputs)
        return run(inputs), pull_back(outputs)

    arguments = jax.eval_shape(lambda: make_inputs(trial, jnp.bfloat16))
    with compute_capability(capability):
        return list(launches(jax.jit(all_passes).trace(*arguments).jaxpr.jaxpr))


def compile_launch(call: Launch, capability: int) -> tuple[Any, str]:
    """The compiled kernel, and the assembler's log. Like jax-triton, it takes pointers as 16-byte aligned."""
    arrays, constants = call.inputs + call.outputs, dict(call.constants)
    signature = {name: POINTERS[x.dtype.name] for name, x in zip(call.kernel.arg_names, arrays, strict=False)}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arrays))}
    source = ASTSource(call.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {"num_warps": call.num_warps, "num_stages": call.num_stages}
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    with contextlib.redirect_stdout(io.StringIO()) as log:
        return triton.compile(source, GPUTarget("cuda", capability, 32), options), log.getvalue()


def measure(call: Launch, capability: int) -> tuple[list[Any], list[str]]:
    """A row of the table, and what is wrong with it."""
    kernel, log = compile_launch(call, capability)
    shared, registers = kernel.metadata.shared, int(re.findall(r"Used (\d+) registers", log)[0])
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    counts = {
        name: kernel.asm["ptx"].count(f"{name}.") for name in ("tcgen05.mma", "wgmma.mma_async", "mma.sync")
    }
    cores = ", ".join(f"{count} {name.split('.')[0]}" for name, count in counts.items() if count)
    faults = {
        "does not fit shared memory": shared > SHARED_BYTES[capability],
        "spills registers": spilled > 0,
        "multiplies without tensor cores": "tt.dot " in kernel.asm["ttir"] and not cores,
    }
    row = [call.num_warps, f"{shared / 1024:.0f}", registers, spilled, cores or "none"]
    if "instructions are serialized" in log:
        row[-1] += " (serialised)"
    return row, [fault for fault, found in faults.items() if found]


def main(wanted: str = "", *targets: str) -> int:
    cases = {name: case for name, case in CASES.items() if wanted in name}
    faults = [] if cases else [f"no case has {wanted!r} in its name; there are: {', '.join(CASES)}"]
    print("| Case | Kernel | Target | Warps | Shared KiB | Registers | Spilled bytes | Tensor-core ops |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    for name, trial in cases.items():
        for capability in map(int, targets) if targets else SHARED_BYTES:
            calls: dict[Launch, str] = {}
            for impl in with_tilings("triton", trial.tilings):
                calls |= {call: impl for call in launches_of(trial, impl, capability) if call not in calls}
            faults += [] if calls else [f"{name} launches no kernel"]
            for call, impl in calls.items():
                label = [name + impl.removeprefix("triton"), f"`{call.kernel.__name__}`", f"sm_{capability}"]
                row, found = measure(call, capability)
                print("|", " | ".join(map(str, label + row)), "|", flush=True)
                faults += [f"{', '.join(label)}: {fault}" for fault in found]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
