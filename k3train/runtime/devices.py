"""Settings of the whole process: the allocator, CPU devices, accelerators and the compile cache."""

import contextlib
import importlib.util
import math
import os

import jax

from k3train.config.code import is_code
from k3train.config.execution import MeshConfig
from k3train.config.schema import Config
from k3train.core.flags import set_gpu_flags
from k3train.errors import InputError, K3Error
from k3train.ops.grouped_matmul.pallas import COMPILER_OPTIONS
from k3train.runtime import gpus, hosts
from k3train.runtime.heap import keep_freed_memory
from k3train.storage import cache_folder


def split_cpu(config: Config) -> None:
    """Applies `compute.cpu_split`, unless the user has chosen devices or a mesh, or JAX has started."""
    stages = [config.stage(index) for index in range(len(config.spans))]
    devices = math.gcd(
        config.compute.cpu_split, *(s.train.batch_size // s.train.microbatches for s in stages)
    )
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if devices > 1 and all(stage.mesh == MeshConfig() for stage in stages) and not chosen:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)


def can_be_cut(config: Config) -> bool:
    """Whether a CPU step may run as a `Plan`. Not a user's optimiser: `cut` would lose its automatic axes."""
    offloads = config.compute.offload_activations or config.compute.offload_optimizer
    return not (offloads or is_code(config.optimizer.name) or jax.distributed.is_initialized())


def in_pieces(config: Config) -> bool:
    """Whether a CPU runs the step a sub-layer at a time: it is unrolled, and recomputes nothing."""
    stages = map(config.stage, range(len(config.spans)))
    return all(
        can_be_cut(x)
        and x.train.microbatches == x.mesh.stage == 1
        and (x.compute.scan_layers, x.compute.remat) == (False, "none")
        for x in stages
    )


def configure_runtime(cpu_devices: int | None = None, training: Config | None = None) -> None:
    """Call it before JAX touches a device. What the user has set in the environment is left alone."""
    if cpu_devices:
        # With fewer threads than devices, queued collectives can deadlock.
        os.environ.setdefault("PJRT_NPROC", str(max(32, 2 * cpu_devices)))
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if jax.config.values["jax_platforms"] == "cpu" or not any(
        map(importlib.util.find_spec, ("libtpu", "jax_plugins"))
    ):
        keep_freed_memory(one_heap=not (training and in_pieces(training)))
        threshold = "jax_persistent_cache_min_compile_time_secs"
        if threshold.upper() not in os.environ and jax.config.values[threshold] == 1:  # JAX's default.
            jax.config.update(threshold, 0.05)  # A step's pieces are small.
    for flag, value in COMPILER_OPTIONS.items() if importlib.util.find_spec("libtpu") else ():
        # For every program: trials, evaluation and decoding need it as much as the step.
        if flag not in (given := os.environ.get("LIBTPU_INIT_ARGS", "")):
            os.environ["LIBTPU_INIT_ARGS"] = f"{given} --{flag}={value}".strip()
    if gpus.visible():
        gpus.size_device_pool()
        set_gpu_flags()
    # Once processes have connected, it may be unset because they do not share it.
    if jax.config.values["jax_compilation_cache_dir"] is None and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", cache_folder("jax"))


def start_devices(needs_accelerator: bool = False) -> None:
    """Starts JAX, and refuses CPUs if an accelerator is expected. All hosts must call it."""
    advice = "Check the job's request for GPUs, the driver, and the extra: cuda, cuda12 or tpu."
    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # The second, if JAX skipped every platform.
        # Among several processes, it may be another one that failed.
        may_pass = jax.distributed.is_initialized() and "known backends" not in str(error)
        cause = str(error).partition(" (set JAX_PLATFORMS")[0].partition(" (you may")[0] or "it found no GPU"
        raise (K3Error if may_pass else InputError)(
            f"JAX cannot start: {cause.rstrip('.')}. {advice}"
        ) from error
    if platform == "cpu" and jax.distributed.is_initialized():
        # On jax 0.12.1 a collective hangs if its program has other source locations in another process, as
        # it can when one of them finds the program in the compile cache.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    # JAX skips `cuda` in silence if there is no GPU, even when it is asked for.
    asked = jax.config.values["jax_platforms"]
    expected = not asked.startswith("cpu") if asked else needs_accelerator
    with hosts.sync_errors():
        if expected and platform == "cpu":
            why = f"JAX_PLATFORMS={asked}" if asked else "cluster.accelerator"
            raise InputError(
                f"This run expects a GPU or a TPU ({why}), but JAX finds only CPUs. {advice} To run on CPU "
                "all the same, set JAX_PLATFORMS=cpu."
            )
