"""Settings of the whole process: the allocator, CPU devices, libtpu's flags and the compile cache."""

import contextlib
import importlib.util
import math
import os

import jax

from k3train.config.execution import MeshConfig
from k3train.config.schema import Config
from k3train.ops.pallas.grouped_matmul import COMPILER_OPTIONS
from k3train.storage import cache_folder
from k3train.trainer.heap import keep_freed_memory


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


def configure_runtime(cpu_devices: int | None = None) -> None:
    """Call it before JAX touches a device. What the user has set in the environment is left alone."""
    if cpu_devices:
        # With fewer threads than devices, queued collectives can deadlock.
        os.environ.setdefault("PJRT_NPROC", str(max(32, 2 * cpu_devices)))
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if jax.config.values["jax_platforms"] == "cpu" or not any(
        map(importlib.util.find_spec, ("libtpu", "jax_plugins"))
    ):
        keep_freed_memory()
    for flag, value in COMPILER_OPTIONS.items() if importlib.util.find_spec("libtpu") else ():
        # For every program: trials, evaluation and decoding need it as much as the step.
        if flag not in (given := os.environ.get("LIBTPU_INIT_ARGS", "")):
            os.environ["LIBTPU_INIT_ARGS"] = f"{given} --{flag}={value}".strip()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", cache_folder("jax"))
