"""What the estimates of memory and of time both read from a config. Nothing here holds an array."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from flax import nnx

from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.config.tuning import Tuning
from k3train.core.mesh import AXES, ROW_AXES, device_count
from k3train.core.params import ParamSpec, specs, variables
from k3train.execution.model import Model
from k3train.model.setup import Setup
from k3train.model.sublayer import Sublayer
from k3train.objectives.registry import objective_for


@functools.cache
def _tuned(cfg: ModelConfig, tuning: Tuning, dtype: str) -> Model:
    return Model(cfg, Setup(ComputeConfig(dtype=dtype), tuning=tuning))  # type: ignore[arg-type]


def held_model(config: Config, platform: str) -> Model:
    """With its weights in the forms that the devices hold."""
    return _tuned(config.model, config.tuning, setup_of(config, platform).dtype.name)


@functools.cache
def variables_of(model: nnx.Module) -> dict[str, nnx.Variable]:
    return variables(model)


@functools.cache
def _trained(model: Model, chosen: tuple[str, ...]) -> tuple[str, ...]:
    frozen = model.frozen_paths()
    return tuple(path for path in chosen if path not in frozen)


def trained_paths(config: Config, model: Model) -> tuple[str, ...]:
    return _trained(model, tuple(filter(objective_for(config).trains, variables_of(model))))


@functools.cache
def specs_of(module: nnx.Module) -> tuple[ParamSpec, ...]:
    """Of a part of `held_model`'s."""
    return tuple(specs(module).values())


@functools.cache
def stack_of(model: Model) -> list[tuple[Sublayer, int]]:
    """Each kind of sub-layer in the stack, and how many there are of it."""
    return model.sublayers()[: len(model.cfg.kinds)]


def mtp_of(config: Config, model: Model) -> list[Sublayer]:
    """The MTP layer's sub-layers, if it runs."""
    runs = config.model.mtp_layers and (config.train.mtp_weight or config.model.draft)
    return [model.mtp.mla, model.mtp.ffn] if runs and config.objective != "dpo" else []


def layout_of(mesh: MeshConfig) -> MeshConfig:
    """Only what decides where weights lie and how they travel, so that many options share one count."""
    sizes = {axis: getattr(mesh, axis) for axis in AXES}
    return MeshConfig(**sizes, domain=mesh.domain, gradient_dtype=mesh.gradient_dtype)


def setup_of(config: Config, platform: str) -> Setup:
    return Setup(config.compute, config.mesh, platform, config.train.microbatches)


def microbatch_tokens(config: Config) -> int:
    """Those of one device."""
    rows = device_count(config.mesh, (*ROW_AXES, "context"))
    return config.train.batch_size * config.train.seq_len // rows // config.train.microbatches


def held_size(spec: ParamSpec, experts: int) -> int:
    """How much of a weight a device has once it is gathered, among so many expert ranks."""
    return math.prod(spec.shape) // (experts if "experts" in spec.axes else 1)


@functools.cache
def gathered_size(module: nnx.Module, experts: int) -> int:
    """The same for one layer of each of a module's weights."""
    return sum(held_size(spec, experts) * weights_in(spec) for spec in specs_of(module))


def weights_in(spec: ParamSpec) -> int:
    """How many weights each element of a parameter stands for."""
    return 1 if spec.dtype != "uint8" else 2 * bool(spec.matrix)


def sent_width(spec: ParamSpec, dtype: np.dtype) -> int:
    """The bytes in which an element travels."""
    return (jnp.dtype(spec.dtype) if spec.precise else dtype).itemsize


@functools.cache
def adapts_experts(module: nnx.Module) -> bool:
    """Then the merged experts are made in float32, with their gradients."""
    return any({"experts", "rank"} <= set(spec.axes) for spec in specs_of(module))


@functools.cache
def gathered_bytes(module: nnx.Module, experts: int, dtype: np.dtype) -> tuple[int, int, int]:
    """One layer of a module's weights: as stored, in use with their gradients, and on the move."""
    kept = used = moving = 0
    for spec in specs_of(module):
        size, width = held_size(spec, experts), dtype.itemsize
        own, is_merged = jnp.dtype(spec.dtype).itemsize, "experts" in spec.axes and adapts_experts(module)
        unpacked = size * weights_in(spec) * (width + 4 * is_merged)
        kept += size * own
        used += unpacked + size * (own == 1) if spec.frozen else size * (4 + width)
        moving += size * (sent_width(spec, dtype) if spec.frozen else 3 * width)
    return kept, used, moving


def intermediates(module: Sublayer, config: Config, setup: Setup) -> float:
    """Bytes a token that a sub-layer's backward pass needs, with those of its norm."""
    return module.saved_bytes(setup, config.train.seq_len) + 8 * config.model.hidden_size
