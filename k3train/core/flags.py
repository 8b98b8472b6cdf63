"""How XLA compiles the training step and decoding on each platform."""

import os
from typing import Any

import jaxlib.version

# These overlap collectives with compute. They have been compiled with, and not timed.
_ACCELERATORS: dict[str, dict[str, Any]] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_highest_priority_async_stream": True,
        # A layer's gather and the last one's reduction are under way together, on one stream.
        "xla_gpu_experimental_parallel_collective_overlap_limit": 32,
        # By default the scheduler keeps to three quarters of the memory, and gives up overlap for that.
        "xla_gpu_memory_limit_slop_factor": 115,
        # XLA's own matmul kernels would take in the reordering of gathered weights, and then find no tiling.
        "xla_gpu_enable_triton_gemm": False,
        # It counts what is on the host against the device, and so repeats collectives to save nothing.
        "xla_disable_hlo_passes": "rematerialization",
        # A layer's small weights travel together.
        "xla_gpu_all_gather_combine_threshold_bytes": 2**27,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**27,
        "xla_gpu_all_reduce_combine_threshold_bytes": 2**27,
    },
    # Not asynchronous collective fusion: libtpu refuses it on a v5p, as it can corrupt results.
    "tpu": {
        "xla_enable_async_all_gather": "true",
        "xla_enable_async_collective_permute": "true",
        "xla_tpu_overlap_compute_collective_tc": "true",
    },
}


def ragged_options() -> dict[str, Any]:
    """Makes a GPU's `ragged_all_to_all` NCCL's sends and receives. docs/cluster.md gives the evidence."""
    options = {
        # Across hosts it would become a dense exchange, whose buffers and traffic grow with the hosts.
        "xla_gpu_unsupported_enable_ragged_all_to_all_multi_host_decomposer": False,
        # This kernel writes to the other GPUs itself, and has corrupted gradients.
        "xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel": False,
        # With it, NCCL's rows have failed to arrive.
        "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,
    }
    if jaxlib.version.__version_info__ >= (0, 11, 1):  # Before that it needs no leave, and has no such flag.
        options["xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"] = True
    return options


def _for_cpu(devices: int) -> dict[str, Any]:
    # As fast a step, compiled a quarter sooner.
    options: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True, "xla_backend_optimization_level": 1}
    options["xla_cpu_prefer_vector_width"] = 512  # The default leaves half of AVX-512's lanes unused.
    if devices > 1:  # The default order starts all that it can at once, and holds half as much again.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if devices >= (os.cpu_count() or 1):
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options


def quick_cpu_options() -> dict[str, Any]:
    """For a CPU program of many plain kernels. The older emitters, while they last, take half the time."""
    lasts = jaxlib.version.__version_info__ < (0, 11)
    return _not_given({"xla_cpu_use_fusion_emitters": False} if lasts else {})


def decoding_options(platform: str) -> dict[str, Any]:
    """On a CPU, YNNPACK gets only the matmuls: its many small reductions cost more than XLA's own."""
    is_known = platform == "cpu" and jaxlib.version.__version_info__ < (0, 11)  # The flag is experimental.
    only_dots = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return _not_given(only_dots if is_known else {})


def _not_given(options: dict[str, Any]) -> dict[str, Any]:
    """A flag that the user has set in the environment is left alone."""
    given = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    named = {word.lstrip("-").partition("=")[0] for word in given.split()}
    return {flag: value for flag, value in options.items() if flag not in named}


def set_gpu_flags() -> None:
    """For every program: evaluation and decoding exchange rows as the step does."""
    flags = (f"--{flag}={str(value).lower()}" for flag, value in _not_given(ragged_options()).items())
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()


def step_options(platform: str, devices: int, ragged: bool = True) -> dict[str, Any]:
    """For a process with this many devices, and a step that may hold a `ragged_all_to_all`."""
    options = _for_cpu(devices) if platform == "cpu" else _ACCELERATORS.get(platform, {})
    if platform == "gpu" and ragged:
        # The scheduler has been reported to corrupt the backward pass of such a step.
        options = options | ragged_options() | {"xla_gpu_enable_latency_hiding_scheduler": False}
    return _not_given(options)
