"""The released Hugging Face layout: each tensor's name and shape, and the conversions to and from ours."""

import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array

from k3train.checkpoint.hf import vision
from k3train.config.model import ModelConfig
from k3train.core.params import values
from k3train.errors import InputError
from k3train.execution.convert import plain_weights
from k3train.execution.model import Model
from k3train.runtime.hosts import on_host

PREFIX = "language_model."
Values = TypeVar("Values", np.ndarray, Array)

_TRUNK = {
    "embed_tokens": "model.embed_tokens",
    "read.res_proj": "model.output_attn_res_proj",
    "read.res_norm": "model.output_attn_res_norm",
    "read.norm": "model.norm",
    "lm_head": "lm_head",
}
# For each kind of sub-layer: the prefix of its own tensors, its mixing site and its norm.
_SUBLAYERS = {
    "kda": ("self_attn.", "self_attention", "input_layernorm"),
    "mla": ("self_attn.", "self_attention", "input_layernorm"),
    "dense": ("", "mlp", "post_attention_layernorm"),
    "moe": ("block_sparse_moe.", "mlp", "post_attention_layernorm"),
}
_IRREGULAR = {
    "A_log": "A_log",
    "dt_bias": "dt_bias",
    "bias": "gate.e_score_correction_bias",
    "k_b_proj": "kv_b_proj.weight",
    "v_b_proj": "kv_b_proj.weight",
}
_ROUTED = ("w1", "w2", "w3")
_A_LOG_MULTIPLE = 128


class Tensor(NamedTuple):
    """One released tensor, as it is when unquantised."""

    name: str
    shape: tuple[int, ...]
    paths: tuple[str, ...]
    """The Variables that it comes from. Each head's keys and values share one released matrix."""
    place: tuple[int, ...]
    """Its index along their stacked axes."""

    @property
    def is_routed(self) -> bool:
        return self.paths[0].rpartition(".")[2] in _ROUTED


def stacked_axes(path: str) -> int:
    """How many leading axes of a Variable count released tensors: its layers, then its experts."""
    is_routed = path.startswith(("stack.moe.", "mtp.")) and path.rpartition(".")[2] in _ROUTED
    return path.startswith(("stack.", vision.BLOCKS)) + is_routed


def _tensor_names(cfg: ModelConfig, path: str) -> dict[tuple[int, ...], str]:
    """The released tensors that make up our Variable at `path`, by their index in its leading axes."""
    if path.startswith("mtp."):  # The release has no place for it.
        return {}
    if cfg.vision and path.startswith("vision."):
        return vision.tensor_names(cfg.vision, path)
    if path in _TRUNK:
        return {(): f"{PREFIX}{_TRUNK[path]}.weight"}
    _, kind, name = path.split(".", 2)
    own, site, norm = _SUBLAYERS[kind]
    ends: dict[tuple[int, ...], str] = {(): own + _IRREGULAR.get(name, f"{name}.weight")}
    if name in _ROUTED:
        ends = {(expert,): f"{own}experts.{expert}.{name}.weight" for expert in range(cfg.num_experts)}
    elif name.startswith("read."):
        ends = {(): f"{norm if name == 'read.norm' else name.replace('read.', site + '_')}.weight"}
    return {
        (index, *rest): f"{PREFIX}model.layers.{layer}.{end}"
        for index, layer in enumerate(cfg.layers_of(kind))
        for rest, end in ends.items()
    }


def _released_shape(cfg: ModelConfig, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """For one tensor, which has `shape` in our layout."""
    name = path.rpartition(".")[2]
    if name in ("k_b_proj", "v_b_proj"):
        return shape[1] * (cfg.qk_nope_head_dim + cfg.v_head_dim), shape[0]
    if name == "A_log":
        return (shape[0] + -shape[0] % _A_LOG_MULTIPLE,)
    if name == "res_proj":
        return 1, *shape
    if name == "dt_bias":
        return (math.prod(shape),)
    if name.endswith("conv1d"):
        return math.prod(shape[1:]), 1, shape[0]
    if cfg.vision and path == "vision.tower.proj":
        return shape[1], 3, cfg.vision.patch_size, cfg.vision.patch_size
    return (math.prod(shape[1:]), shape[0]) if _is_transposed(name, shape) else shape


def released_tensors(cfg: ModelConfig) -> list[Tensor]:
    """All of the model's, layer by layer and expert by expert, with the tower's last."""
    if own := ", ".join(f"{each.kind} ({each.code})" for each in cfg.sublayers):
        raise InputError(f"model.sublayers: the released layout has no place for {own}.")
    found: dict[str, Tensor] = {}
    for path, x in values(Model(cfg)).items():
        shape, paths = _released_shape(cfg, path, x.shape[stacked_axes(path) :]), (path,)
        for index, name in _tensor_names(cfg, path).items():
            shared = tuple(sorted((*found[name].paths, path))) if name in found else paths
            found[name] = Tensor(name, shape, shared, index)

    def order(x: Tensor) -> tuple[float, ...]:
        return not x.name.startswith(PREFIX), *map(int, re.findall(r"\.(\d+)\.", x.name)), math.inf

    return sorted(found.values(), key=order)


def _is_transposed(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and name not in ("embed_tokens", "dt_bias", "pos_emb")


def from_released(cfg: ModelConfig, path: str, shape: tuple[int, ...], tensor: Values) -> Values:
    name = path.rpartition(".")[2]
    if name == "A_log":
        return tensor[: shape[0]]
    tensor = tensor.reshape(len(tensor), -1).T if _is_transposed(name, shape) else tensor
    if name in ("k_b_proj", "v_b_proj"):
        both = tensor.reshape(*shape[:2], -1)
        return both[..., : cfg.qk_nope_head_dim] if name == "k_b_proj" else both[..., cfg.qk_nope_head_dim :]
    return tensor.reshape(shape)


def padded_a_log(a_log_H: np.ndarray) -> np.ndarray:
    return np.pad(a_log_H, (0, -len(a_log_H) % _A_LOG_MULTIPLE))


def to_released(tensor: Tensor, parts: Sequence[np.ndarray]) -> np.ndarray:
    """`parts` are its slices of `tensor.paths`. The result may share their memory."""
    name = tensor.paths[0].rpartition(".")[2]
    x = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
    if name == "A_log":
        return padded_a_log(x)
    x = x.reshape(len(x), -1).T if _is_transposed(name, x.shape) else x
    return np.ascontiguousarray(x).reshape(tensor.shape)


def hf_tensors(model: Model) -> dict[str, np.ndarray]:
    """The model's weights under their released names and in their released shapes, unquantised."""
    arrays, found, by_paths = plain_weights(model), {}, operator.attrgetter("paths")
    for paths, tensors in itertools.groupby(sorted(released_tensors(model.cfg), key=by_paths), by_paths):
        wholes = [on_host(arrays[path]) for path in paths]
        for tensor in tensors:
            found[tensor.name] = to_released(tensor, [x[tensor.place].copy() for x in wholes])
    return found
