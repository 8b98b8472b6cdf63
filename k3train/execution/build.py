"""A model for use from Python, on one device or on a user's mesh."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh

from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.files import load_config
from k3train.config.model import ModelConfig
from k3train.config.qat import QatConfig
from k3train.config.tuning import Tuning
from k3train.core.mesh import domain_of, with_all_axes
from k3train.core.params import fill, initialize
from k3train.errors import InputError
from k3train.execution.kernels import for_loading
from k3train.execution.model import Model
from k3train.model.setup import Setup


def unfilled(
    cfg: ModelConfig, compute: ComputeConfig, qat: QatConfig | None, mesh: Mesh | None, packed: bool = False
) -> Model:
    """It has shapes in place of weights."""
    layout, device = MeshConfig(data=1), jax.local_devices()[0]
    if mesh is not None:
        mesh = with_all_axes(mesh)
        device = mesh.local_devices[0]
        # CPU devices idle at every collective, and have room.
        keep = device.platform == "cpu" and compute.remat == "none"
        layout = MeshConfig(**mesh.shape, domain=domain_of(list(mesh.devices.flat)), keep_weights=keep)
        if problems := list(layout.problems_with(cfg)):
            raise InputError("; ".join(problems))
    compute = for_loading(cfg, compute, layout, mesh)
    return Model(cfg, Setup(compute, layout, device.platform, qat=qat, tuning=Tuning(packed=packed)), mesh)


def run_keys(seed: Array) -> Array:
    """A run's two keys: for its first weights, and for all else."""
    return jax.random.split(jax.random.key(seed))


def build(config: Any, *, seed: int | None = None, mesh: Mesh | None = None) -> Model:
    """A model with the fresh weights that `train` would start from.

    Args:
        config: A ConfigDict, a preset's name or a config file's path. Its `mesh` section is not used.
        seed: By default `train.seed`, which is 0 unless the config sets it.
        mesh: Shards the model, as for `load`. The weights are the same on any mesh.
    """
    config = load_config(config, None if seed is None else {"train.seed": seed})
    qat = dataclasses.replace(config.qat, start_step=0) if config.qat.covers(1) else None
    model = unfilled(config.model, config.compute, qat, mesh).with_setup(
        balance_bins=config.optimizer.balance_bins
    )
    model.own_tokenizer = "bytes" if config.data.tokenizer == "auto" else config.data.tokenizer
    fresh = jax.jit(lambda seed: initialize(model, run_keys(seed)[0], model.mesh))
    with jax.set_mesh(model.mesh):
        return fill(model, fresh(jax.numpy.uint32(config.train.seed)))
