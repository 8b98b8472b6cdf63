"""Compiles every Triton kernel at K3's shapes for the A100, H100 and B200, and prints what each needs.

Run it as `python scripts/compile_kernels.py [PART OF A CASE'S NAME]` with the `triton` extra, on any CPU.
It exits 1 if a kernel does not fit shared memory, spills registers, or multiplies without tensor cores.
"""

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import jax
import jax.numpy as jnp
import triton
from jax.tree_util import Partial
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from k3train.model.mla import expand_latent
from k3train.ops.attention.api import Mask
from k3train.ops.attention.triton import triton_attention
from k3train.ops.backends import backend
from k3train.ops.convolution.trial import Convolution
from k3train.ops.depth_mix.trial import Mix
from k3train.ops.gated_norm.trial import GatedNorm
from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from k3train.ops.grouped_matmul.trial import ExpertsNetwork, ExpertsSums
from k3train.ops.grouped_matmul.triton import triton_grouped_matmul
from k3train.ops.kda.api import Operands
from k3train.ops.kda.triton import triton_kda, triton_kda_step
from k3train.ops.trials import Trial, make_inputs
from k3train.ops.triton_call import Launch, compute_capability, launches

# The most shared memory that one block may ask for, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
POINTERS = {"bfloat16": "*bf16", "float32": "*fp32", "int32": "*i32", "int8": "*i8", "bool": "*i1"}


def bf16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def f32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def with_gradients(function: Callable) -> Callable:
    """`function`, and its backward pass for every floating-point argument."""

    def both(*arguments: Any) -> Any:
        outputs, pull_back = jax.vjp(function, *arguments)
        return outputs, pull_back(outputs)

    return both


def attention(q: Any, latent: Any, weights: Any, ids: Any) -> Any:
    return triton_attention(q, latent, Partial(expand_latent, weights), Mask(ids, ids))


def experts(held: int, tile: int, width: int, out: int) -> tuple[Callable, tuple[Any, ...]]:
    """8,192 tokens, 16 experts for each."""
    tiles = jax.eval_shape(lambda chosen: sort_into_tiles(chosen, held, tile), i32(8192, 16))
    arguments = bf16(*tiles.row_of_slot_NT.shape, width), f32(held, width, out), tiles
    return with_gradients(triton_grouped_matmul), arguments


def kda_arguments(rows: int, length: int, heads: int) -> tuple[Any, ...]:
    x, starts = bf16(rows, length, heads, 128), jax.ShapeDtypeStruct((rows, length), bool)
    return Operands._make((x, x, x, f32(*x.shape), f32(rows, length, heads), starts)), f32(
        rows, heads, 128, 128
    )


def kda_from_summary(operands: Operands, state: Any) -> Any:
    return triton_kda(operands, lambda m, z: m @ state + z)


def of_trial(trial: Trial) -> tuple[Callable, tuple[Any, ...]]:
    def run(inputs: Any, fixed: Any) -> Any:
        return trial.apply(backend(trial.backends, "triton"), inputs, fixed)

    def all_passes(inputs: Any, fixed: Any) -> Any:
        return run(inputs, fixed), inputs and with_gradients(lambda inputs: run(inputs, fixed))(inputs)

    return all_passes, jax.eval_shape(lambda: make_inputs(trial, jnp.bfloat16))


# Name: a function, and its abstract arguments.
CASES: dict[str, tuple[Callable, tuple[Any, ...]]] = {
    "attention": (
        with_gradients(attention),
        (bf16(1, 8192, 96, 192), bf16(1, 8192, 576), (f32(512, 96, 128),) * 2, i32(1, 8192)),
    ),
    "kda": (with_gradients(triton_kda), kda_arguments(1, 8192, 96)),
    "kda, summary and pieces": (with_gradients(kda_from_summary), kda_arguments(1, 8192, 12)),
    "kda, decode": (triton_kda_step, kda_arguments(8, 1, 96)),
    "experts, 56 up": experts(56, 512, 3584, 3072),
    "experts, 896 down": experts(896, 64, 3072, 3584),
    "fused convolution": of_trial(Convolution(2, 8192, 96, 128, 4)),
    "fused norm": of_trial(GatedNorm(2, 8192, 96, 128)),
    "fused mix": of_trial(Mix(8, 2, 8192, 7168)),
    "fused experts": of_trial(ExpertsNetwork(262144, 36, 256, 3584, 3072)),
    "fused sums": of_trial(ExpertsSums(524288, 16, 32, 36, 256, 3584)),
}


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


def main(wanted: str = "") -> int:
    cases = {name: case for name, case in CASES.items() if wanted in name}
    faults = [] if cases else [f"no case has {wanted!r} in its name; there are: {', '.join(CASES)}"]
    print("| Case | Kernel | Target | Warps | Shared KiB | Registers | Spilled bytes | Tensor-core ops |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    for name, (function, arguments) in cases.items():
        for capability in SHARED_BYTES:
            with compute_capability(capability):
                calls = dict.fromkeys(launches(jax.jit(function).trace(*arguments).jaxpr.jaxpr))
            faults += [] if calls else [f"{name} launches no kernel"]
            for call in calls:
                label = [name, f"`{call.kernel.__name__}`", f"sm_{capability}"]
                row, found = measure(call, capability)
                print("|", " | ".join(map(str, label + row)), "|", flush=True)
                faults += [f"{', '.join(label)}: {fault}" for fault in found]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
