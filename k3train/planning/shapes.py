"""What the estimates of memory and of time both read from a config. Nothing here holds an array."""

import functools
import math

from flax import nnx

from k3train.config.execution import MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.mesh import AXES, ROW_AXES, device_count
from k3train.core.params import ParamSpec, specs, variables
from k3train.model.k3 import K3
from k3train.model.setup import Setup
from k3train.model.sublayer import Sublayer

model_of = functools.cache(K3)


@functools.cache
def variables_of(cfg: ModelConfig) -> dict[str, nnx.Variable]:
    return variables(model_of(cfg))


@functools.cache
def specs_of(module: nnx.Module) -> tuple[ParamSpec, ...]:
    """Of a part of `model_of`'s."""
    return tuple(specs(module).values())


@functools.cache
def stack_of(cfg: ModelConfig) -> list[tuple[Sublayer, int]]:
    """Each kind of sub-layer in the stack, and how many there are of it."""
    return model_of(cfg).sublayers()[: len(cfg.kinds)]


def mtp_of(config: Config) -> list[Sublayer]:
    """The MTP layer's sub-layers, if it runs."""
    model = model_of(config.model)
    runs = config.model.mtp_layers and (config.train.mtp_weight or config.model.draft)
    return [model.mtp.mla, model.mtp.ffn] if runs else []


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
    return sum(held_size(spec, experts) for spec in specs_of(module))


def intermediates(module: Sublayer, config: Config, setup: Setup) -> float:
    """Bytes a token that a sub-layer's backward pass needs, with those of its norm."""
    return module.saved_bytes(setup, config.train.seq_len) + 8 * config.model.hidden_size
