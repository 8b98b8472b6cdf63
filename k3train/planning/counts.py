"""Parameters and FLOPs, counted from the model's own shapes."""

import functools
import math
from collections.abc import Iterator

from flax import nnx

from k3train.config.model import ModelConfig
from k3train.config.tuning import Tuning
from k3train.core.params import ParamSpec, variables
from k3train.model.k3 import K3
from k3train.model.tuning import parts_of


def _sizes(cfg: ModelConfig) -> Iterator[tuple[str, ParamSpec | None, int, int]]:
    """Each Variable's path, spec and size, and how much of it one token of text uses."""
    for path, node in variables(K3(cfg)).items():
        spec, size = node.spec if isinstance(node, nnx.Param) else None, math.prod(node.get_value().shape)
        used = (
            size // cfg.num_experts * cfg.num_experts_per_token if spec and "experts" in spec.axes else size
        )
        yield path, spec, size, 0 if path.startswith(("embed_tokens", "vision.")) else used


def total_params(cfg: ModelConfig) -> int:
    """Router biases included, as in the release."""
    return sum(size for _, _, size, _ in _sizes(cfg))


def active_params(cfg: ModelConfig) -> int:
    """What one token uses, without the input embedding and the vision tower."""
    return sum(used for *_, used in _sizes(cfg))


def flops_per_token(cfg: ModelConfig, seq_len: int, tuning: Tuning | None = None) -> float:
    """Of the forward and backward passes. The optimiser and recomputation are not counted.

    Six for each active matmul weight, or four if it is frozen, and three times what each sub-layer says that
    it adds. Adapters are not counted.
    """
    products, trains = 0, (tuning or Tuning()).trains
    for path, spec, _, used in _sizes(cfg):
        times = 1 + cfg.mtp_layers if path == "lm_head" else bool(spec and spec.matrix)
        products += (6 if trains(parts_of(cfg, path, spec)) else 4) * times * used
    return products + 3 * sum(count * module.flops(seq_len) for module, count in K3(cfg).sublayers())


@functools.cache
def vision_params(cfg: ModelConfig) -> int:
    """The tower's and the projector's."""
    return sum(size for path, _, size, _ in _sizes(cfg) if path.startswith("vision."))


def flops_per_patch(cfg: ModelConfig) -> float:
    """What the tower and the projector add, counted as for a token, without attention.

    That adds `12 * qkv_hidden_size` in each block, for each patch of the same image.
    """
    sizes = {path: size for path, spec, size, _ in _sizes(cfg) if spec and len(spec.shape) > 1}
    tower, projector = (
        sum(size for path, size in sizes.items() if path.startswith(prefixes))
        for prefixes in (("vision.tower.proj", "vision.tower.blocks."), "vision.projector.")
    )
    return 6 * (tower + projector / 4)
