"""Compiles the real training step for accelerators that this machine does not have."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import time
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from k3train.checks.costs import device_bytes
from k3train.config.schema import Config
from k3train.core.hardware import HARDWARE
from k3train.errors import InputError, K3Error
from k3train.execution.kernels import OPS, check_backends
from k3train.ops.backends import FAST, kind_of, why_not
from k3train.trainer.program import Program

# Compute capability, cores and shared memory a core.
_GPUS = {
    "a100": (8, 108, 167936),
    "h100": (9, 132, 233472),
    "h200": (9, 132, 233472),
    "b200": (10, 148, 233472),
    "gb200": (10, 152, 233472),
}
_GPU_TARGET = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} }} core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_core: {shared} shared_memory_per_block_optin: {per_block} shared_memory_per_block: 49152
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: {memory} memory_bandwidth: {bandwidth:.0f} l2_cache_size: 52428800
}}
platform_name: "CUDA" device_description_str: "{kind}"
runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 22 }}
"""


class Compiled(NamedTuple):
    """For one device and one step."""

    bytes: int
    host_bytes: int
    jaxpr: Any
    """Of the XLA path, for counting. A kernel's matmuls would be hidden."""
    seconds: float
    text: str


def tpus(name: str, count: int) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise InputError(f"--compile for {name} needs the `tpu` extra: pip install 'k3train[tpu]'")
    per_slice = min(count, HARDWARE[name].domain)
    if per_slice < (8 if name == "tpu7x" else 4) or per_slice & (per_slice - 1) or count % per_slice:
        raise InputError(f"--devices: --compile takes whole slices of 4, 8, 16... TPU chips; got {count}")
    # Without these, libtpu asks the cloud's metadata server what machine it is on.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5p-8",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
    )
    # Its lock is for the chips, which a compile does not use. So one can run beside a job, or another.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    sides = [2, 2, 1] if name in ("v5p", "tpu7x") else [2, 2]
    for _ in range((per_slice // 2 if name == "tpu7x" else per_slice).bit_length() - 3):
        sides[max(range(len(sides)), key=lambda axis: (-sides[axis], axis))] *= 2
    shape = f"{name}:{'x'.join(map(str, sides))}"
    slices = {"num_slices": count // per_slice} if count > per_slice else {}
    return topologies.get_topology_desc(shape, "tpu", **slices).devices


def gpus(name: str, count: int) -> list[Any]:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise InputError(f"--compile for {name} needs the `cuda` extra: pip install 'k3train[cuda]'")
    hardware, (major, cores, shared) = HARDWARE[name], _GPUS[name]
    domain = hardware.domain_of(count)
    target = _GPU_TARGET.format(
        major=major,
        cores=cores,
        shared=shared,
        per_block=shared - 1024,
        memory=hardware.memory_bytes,
        bandwidth=hardware.memory_speed,
        kind=hardware.device_kinds[0],
    )
    per_host = math.gcd(domain, 4) if name == "gb200" else domain
    shape = f"{count // domain}x{domain // per_host}x{per_host}"  # Domains, their hosts, and a host's GPUs.
    return topologies.get_topology_desc(name, "cuda", target_config=target, topology=shape).devices


def _with_backend(config: Config, impl: str, over: bool = False) -> Config:
    """`impl` in place of each `auto`, and `over` named backends too."""
    chosen: dict[str, Any] = {op: impl for op in OPS if over or getattr(config.compute, op) == "auto"}
    return dataclasses.replace(config, compute=dataclasses.replace(config.compute, **chosen))


def compile_step(config: Config, hardware: str | None, count: int) -> Compiled:
    """With no `hardware`, for this process's CPU devices. `auto` is taken to pick the installed kernels."""
    started, options = time.perf_counter(), dict[str, Any]()
    target: Any = contextlib.nullcontext()
    if hardware is None:
        devices = jax.devices("cpu")[:count]
    elif HARDWARE[hardware].platform == "tpu":
        devices = tpus(hardware, count)
    else:  # Autotuning would run kernels.
        devices, options = gpus(hardware, count), {"xla_gpu_autotune_level": 0}
    counted = Program(_with_backend(config, "xla", over=True), devices).trace().jaxpr
    program = Program(config, devices)
    platform = program.setup.platform
    if platform in FAST and not why_not(FAST[platform], platform, program.setup.dtype.name):
        program = Program(_with_backend(config, FAST[platform]), devices)
    check_backends(program.setup)
    if hardware in _GPUS and "triton" in (kind_of(getattr(program.setup.compute, op)) for op in OPS):
        from k3train.ops.triton_call import compute_capability

        target = compute_capability(10 * _GPUS[hardware][0])
    try:
        with target:
            compiled = program.lower().compile(program.compiler_options(count) | options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise K3Error(f"the step does not fit on {hardware}: {str(error).splitlines()[0]}") from error
    memory: Any = compiled.memory_analysis()
    return Compiled(
        bytes=device_bytes(compiled),
        host_bytes=memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes,
        jaxpr=counted,
        seconds=time.perf_counter() - started,
        text=str(compiled.as_text()),
    )
