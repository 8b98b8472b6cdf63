"""Starts JAX with the devices and the pinned memory that a run's config needs."""

import contextlib
import dataclasses
import os

import jax

from k3train.checkpoint.source import open_source
from k3train.config.schema import Config
from k3train.core.mesh import fit_config
from k3train.errors import K3Error
from k3train.objectives.registry import objective_for
from k3train.planning.choices import options
from k3train.planning.memory import offloaded_by_kind
from k3train.runtime import gpus
from k3train.runtime.devices import split_cpu, start_devices


def most_offloaded(config: Config, devices: int) -> float:
    """The bytes that one GPU keeps on its host, in the stage that keeps the most."""
    # The choices wait for the devices, so any of them may be made.
    stages = (fit_config(config.stage(index), devices) for index in range(len(config.spans)))
    return max(
        sum(offloaded_by_kind(each, "gpu").values()) for stage in stages for each in options(stage, "gpu")
    )


def start_for(config: Config, init_from: str | os.PathLike | None) -> None:
    """All hosts must call it, once."""
    if not jax.distributed.is_initialized():
        split_cpu(config)
    stages = [config.stage(index).compute for index in range(len(config.spans))]
    offloads = any(each.offload_activations or each.offload_optimizer for each in stages)
    with contextlib.suppress(K3Error):  # The trainer meets it again, and reports it on all hosts.
        if gpus.visible() and (offloads or objective_for(config).models_on_host):
            if init_from is not None:
                config = dataclasses.replace(config, model=open_source(init_from).model_config())
            gpus.size_host_pool(most_offloaded(config, gpus.total_count()))
    start_devices(config.cluster.accelerator)
