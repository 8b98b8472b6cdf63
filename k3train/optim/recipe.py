"""K3's update, from parameter specs and the step's statistics: Muon and AdamW, QK-Clip and balancing."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonDimensionNumbers

from k3train.config.code import is_code
from k3train.config.optimizer import OptimizerConfig
from k3train.core.params import ParamSpec, RouterBias, fill, values
from k3train.ops.routing import balanced_bias, stepped_bias
from k3train.optim.custom import custom_optimizer
from k3train.optim.muon import per_head_muon

Arrays = dict[str, Array]


def muon_blocks(cfg: OptimizerConfig, spec: ParamSpec) -> MuonDimensionNumbers | None:
    if cfg.name != "muon" or not spec.matrix:
        return None
    rows, columns = spec.matrix
    # What lies between a projection's input and output axes is its heads.
    return MuonDimensionNumbers(rows, columns if cfg.per_head else tuple(range(rows + 1, columns + 1)))


def build_optimizer(
    cfg: OptimizerConfig, specs: dict[str, ParamSpec], learning_rate: ArrayLike, dtype: DTypeLike
) -> optax.GradientTransformation:
    if is_code(cfg.name):
        return custom_optimizer(cfg, specs, learning_rate)
    return per_head_muon(
        learning_rate,
        dimension_numbers={path: muon_blocks(cfg, spec) for path, spec in specs.items()},
        weight_decay=cfg.weight_decay,
        momentum=cfg.momentum,
        decay_mask={path: spec.decay for path, spec in specs.items()},
        adam_b1=cfg.adam_b1,
        adam_b2=cfg.adam_b2,
        adam_eps=cfg.adam_eps,
        dtype=dtype,
    )


def statistic(stats: Arrays, path: str, name: str) -> Array:
    """The statistic `name` of the module that owns the Variable at `path`."""
    return stats[f"{path.rpartition('.')[0]}.{name}"]


def qk_clip(params: Arrays, specs: dict[str, ParamSpec], stats: Arrays, threshold: float) -> Arrays:
    """Shrinks each head whose largest logit passed `threshold`, so that it would just have reached it."""
    clipped = dict(params)
    for path, spec in specs.items():
        if spec.clip_exponents:
            factor = threshold / jnp.maximum(statistic(stats, path, "max_logit"), threshold)
            clipped[path] = params[path] * factor[..., None, :, None] ** jnp.array(spec.clip_exponents)
    return clipped


def next_biases(cfg: OptimizerConfig, biases: Arrays, stats: Arrays, k: int) -> Arrays:
    """The routers' biases for the next step, whose tokens each choose `k` experts."""
    if cfg.balancing == "none":
        return biases
    if cfg.balancing == "sign":
        name, rule = "load", jnp.vectorize(stepped_bias, excluded={2}, signature="(e),(e)->(e)")
    else:
        name, rule = "histogram", jnp.vectorize(balanced_bias, excluded={2}, signature="(e,n),(e)->(e)")
    setting = cfg.balance_step if cfg.balancing == "sign" else k
    return {path: rule(statistic(stats, path, name), x, setting) for path, x in biases.items()}


def update_router_biases(model: Any, stats: Arrays) -> Any:
    """A copy of `model` after one step of Quantile Balancing, for a training loop of your own.

    `stats` are from `model(ids, return_stats=True)`, over all of the step's batch.
    """
    biases = {path: x for path, x in values(model, RouterBias).items() if not path.startswith("mtp.")}
    return fill(model, next_biases(OptimizerConfig(), biases, stats, model.cfg.num_experts_per_token))
