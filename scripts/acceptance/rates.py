"""The FLOPs and bytes a second that `k3train plan --rates` takes in place of its assumed ones.

One machine cannot time the network between hosts. A job's check before step 1 logs that.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from acceptance.job import Figures, Job
from k3train.checks.kernel_table import memory_speed
from k3train.config.execution import MeshConfig
from k3train.config.files import load_config
from k3train.core.hardware import hardware_of
from k3train.core.mesh import ROW_AXES, build_mesh, device_count
from k3train.execution.kernels import trials_of
from k3train.model.setup import Setup
from k3train.ops.auto import choose
from k3train.ops.trials import best_seconds, run_trial
from k3train.planning.peak import measure_peak
from k3train.trainer.cluster.speeds import link_speed

# A step counts the products that attention's kernels repeat in the backward pass, and a trial does not.
_EXECUTED = {"attention": ("attention", 1.5), "experts": ("grouped", 1.0)}


def _host_speed(device: jax.Device) -> float:
    x = jnp.ones(2**26)
    there, back = (
        jax.sharding.SingleDeviceSharding(device, memory_kind=k) for k in ("pinned_host", "device")
    )
    seconds = best_seconds(lambda: jax.device_put(jax.device_put(x, there), back).block_until_ready(), 5)
    return 2 * x.nbytes / seconds


def run(job: Job, figures: Figures) -> Iterator[str]:
    config, device = load_config("one_gpu" if job.full else "bench", job.overrides), jax.devices()[0]
    dtype, train = Setup(config.compute, platform=device.platform).dtype.name, config.train
    figures.update(matmul=measure_peak(device, dtype), float32=measure_peak(device, "float32"))
    rows = train.batch_size // train.microbatches // device_count(config.mesh, ROW_AXES)
    for op, trial in trials_of(config.model, config.mesh, rows, train.seq_len).items():
        if op in _EXECUTED:
            seconds = run_trial(trial, choose(trial, dtype, device, False), dtype).seconds
            figures[_EXECUTED[op][0]] = _EXECUTED[op][1] * trial.flops / seconds
    figures["memory"] = memory_speed()
    if device.platform != "cpu":
        figures["host"] = _host_speed(device)
    if jax.device_count() > 1:
        figures["near"] = link_speed(build_mesh(MeshConfig()), ["here"], {})
    if (hardware := hardware_of(device.device_kind)) and figures["matmul"] > hardware.peak_flops:
        yield "Matmuls seem faster than the data sheet's peak, so the timings cannot be right."
