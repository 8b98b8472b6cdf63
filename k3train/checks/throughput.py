"""Times real training steps against the matmul peak of the same devices in the same run."""

import resource
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np

from k3train.checks.costs import device_bytes
from k3train.config.schema import Config
from k3train.console import log
from k3train.data.loader import Loader
from k3train.errors import K3Error
from k3train.optim.schedules import learning_rate
from k3train.planning.counts import flops_per_token
from k3train.planning.peak import measure_peak
from k3train.trainer.program import Program

_WARM_UP_STEPS = 2


def _peak_memory(device: Any, step: Any) -> int:
    """On CPU, of the whole process. An accelerator's own peak would include the trials of its kernels."""
    if device.platform != "cpu":
        return device_bytes(step)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_throughput(config: Config, steps: int, started: float) -> dict[str, Any]:
    """`started` is the `time.perf_counter()` from which the first step's delay counts."""
    program, cfg, device = Program(config).with_kernels(), config.train, jax.local_devices()[0]
    stream = Loader(config).stream()
    log.info("Compiling the step.")
    before = time.perf_counter()
    compiling, state = program.start_compiling(), program.initial_state()
    step, compile_seconds = compiling.result(), time.perf_counter() - before
    ends: list[float] = []
    log.info(f"Timing {steps} steps, after {_WARM_UP_STEPS} to warm up.")
    for number in range(_WARM_UP_STEPS + steps):
        rate = np.float32(learning_rate(config, min(number + 1, config.steps)))
        batch = program.put(program.objective.example_batch(stream.batch(number)))
        state, report = jax.block_until_ready(step(state, batch, rate))
        ends.append(time.perf_counter())
        if not report["finite"]:
            raise K3Error(f"step {number + 1} was not finite, so its time means nothing")
    seconds = statistics.median(np.diff(ends)[-steps:].tolist())
    memory = _peak_memory(device, step)
    # The CPU devices of a process all use the same cores.
    peak = measure_peak(device, program.setup.dtype) * (1 if device.platform == "cpu" else program.mesh.size)
    speed, flops = (
        cfg.batch_size * cfg.seq_len / seconds,
        flops_per_token(config.model, cfg.seq_len, config.tuning),
    )
    return {
        "tokens_per_second": speed,
        "flops_per_token": flops,
        "peak_flops": peak,
        "mfu": speed * flops / peak,
        "compile_seconds": compile_seconds,
        "peak_memory_bytes": memory,
        "first_step_seconds": ends[0] - started,
        "step_seconds": seconds,
        "loss": float(report["loss"]),
        "dtype": program.setup.dtype.name,
    }
