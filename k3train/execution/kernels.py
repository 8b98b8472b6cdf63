"""The sizes at which a model calls each op, and the backends that it will use."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.mesh import ROW_AXES, device_count
from k3train.errors import InputError
from k3train.model.k3 import K3
from k3train.model.setup import Setup
from k3train.ops.attention.trial import Attention
from k3train.ops.auto import choose
from k3train.ops.backends import kind_of, why_not
from k3train.ops.depth_mix.trial import Mix
from k3train.ops.grouped_matmul.trial import Experts
from k3train.ops.kda.trial import Kda
from k3train.ops.trials import Trial

OPS = ("kda", "attention", "experts", "attn_res")
_COMMON_LENGTH, _MOST_EXPERTS = 2048, 32


def trials_of(cfg: ModelConfig, mesh: MeshConfig, rows: int, seq_len: int) -> dict[str, Trial]:
    """By op, for one device that has `rows` rows at a time, or its piece of them."""
    modules = (module for module, _ in K3(cfg).sublayers())
    found = {op: trial for x in modules for op, trial in x.trials(Setup(mesh=mesh), rows, seq_len).items()}
    mix = Mix(cfg.num_blocks, rows, seq_len // mesh.context, cfg.hidden_size)
    return found | ({mix.op: mix} if cfg.attention_residuals else {})


def check_backends(setup: Setup) -> None:
    """A backend that is named and cannot run is an error, never a fall-back."""
    for op in OPS:
        if problem := why_not(impl := getattr(setup.compute, op), setup.platform, setup.dtype.name):
            raise InputError(f"compute.{op}: {impl} {problem}")


def _variants(trial: Trial) -> list[Trial]:
    """Other calls of the same op, which use other kernels and so must be right too."""
    if isinstance(trial, Experts):
        return [dataclasses.replace(trial, width=trial.inner, inner=trial.width)]
    return [dataclasses.replace(trial, summary=False)] if isinstance(trial, Kda) else []


def _tower(cfg: ModelConfig) -> list[Trial]:
    """The vision tower shares MLA's backend, at another head size and with keys that every query sees."""
    if not (vision := cfg.vision):
        return []
    heads, size = vision.vt_num_attention_heads, vision.qkv_hidden_size // vision.vt_num_attention_heads
    return [Attention(1, _COMMON_LENGTH // 2, _COMMON_LENGTH, heads, size, size, size)]


def _resolved(
    cfg: ModelConfig, compute: ComputeConfig, ops: dict[str, Trial], device: Any, together: bool
) -> ComputeConfig:
    """`compute` with a backend in place of each `auto`."""
    check_backends(setup := Setup(compute, platform=device.platform))
    dtype, chosen = setup.dtype.name, dict[str, Any]()
    for op in (op for op in OPS if getattr(compute, op) == "auto"):
        chosen[op] = choose(ops[op], dtype, device, together) if op in ops else "xla"
        if chosen[op] != "xla":
            others = [other for other in _variants(ops[op]) if other != ops[op]]
            others += [
                x for x in ops.values() if x.op.startswith(f"{op}_") and kind_of(chosen[op]) in x.backends
            ]
            others += _tower(cfg) if op == "attention" else []
            if any(choose(other, dtype, device, together, only=chosen[op]) == "xla" for other in others):
                chosen[op] = "xla"
    return dataclasses.replace(compute, **chosen)


def for_training(config: Config, mesh: Mesh) -> ComputeConfig:
    """The backends resolved at the sizes of a step. `config.mesh` must be fitted."""
    rows = config.train.batch_size // config.train.microbatches // device_count(config.mesh, ROW_AXES)
    ops = trials_of(config.model, config.mesh, rows, config.train.seq_len)
    ops.pop("kda_step", None)
    return _resolved(config.model, config.compute, ops, mesh.local_devices[0], mesh.is_multi_process)


def for_loading(
    cfg: ModelConfig, compute: ComputeConfig, layout: MeshConfig, mesh: Mesh | None
) -> ComputeConfig:
    """The sizes of its calls are not known yet, so the backends are tried on one row of a common length."""
    ops = trials_of(cfg, layout, 1, _COMMON_LENGTH * layout.context)
    for op, trial in ops.items():
        if isinstance(trial, Experts) and trial.experts > _MOST_EXPERTS:
            rows = trial.rows * _MOST_EXPERTS // trial.experts
            ops[op] = dataclasses.replace(trial, rows=rows, experts=_MOST_EXPERTS)
    if mesh is None:
        return _resolved(cfg, compute, ops, jax.local_devices()[0], together=False)
    return _resolved(cfg, compute, ops, mesh.local_devices[0], mesh.is_multi_process)
