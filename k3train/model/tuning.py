"""Frozen weights, adapters and packed experts, for any sub-layer.

Each form of a weight `w` is an ordinary parameter beside it, so it is sharded, sent and saved like any other:

    w_lora_a, w_lora_b         the adapter:  w + (alpha / rank) A B
    w_mx_codes, w_mx_scales    MXFP4's bytes, in place of w
    w_lora_rows                what is added to a few tokens' rows of the embedding or the head

`unfolded` gives a sub-layer its weights under their own names again, once a device has all of them.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.model import ModelConfig
from k3train.config.qat import GROUP
from k3train.config.tuning import PACKED, Tuning
from k3train.core.params import ParamSpec, fill, param, values, variables
from k3train.model.k3 import K3
from k3train.model.setup import Setup
from k3train.ops import mx
from k3train.ops.matmul import LowRank

A, B, SCALE, ROWS = "_lora_a", "_lora_b", "_mx_scales", "_lora_rows"
FORMS = A, B, PACKED, SCALE, ROWS
VOCABULARY_AXIS = {"embed_tokens": 0, "lm_head": 1}

Module = TypeVar("Module")

_BY_PREFIX = {
    "embed_tokens": "embedding",
    "lm_head": "head",
    "vision.tower.": "tower",
    "vision.projector.": "projector",
    "mtp.fuse": "draft",
}
_BY_NAME = {"gate": "routers", "bias": "routers", "shared_experts": "shared_experts"}


def _is_routed(spec: ParamSpec | None) -> bool:
    return spec is not None and spec.axes[0] == "experts" and spec.matrix == (-2, -1)


def is_adapter(path: str) -> bool:
    return path.endswith((A, B, ROWS))


def parts_of(cfg: ModelConfig, path: str, spec: ParamSpec | None) -> set[str]:
    """The parts, as a config names them, that a Variable belongs to. The MTP layer's belong to two."""
    found = {part for prefix, part in _BY_PREFIX.items() if path.startswith(prefix)}
    found |= {"mtp"} if path.startswith("mtp.") else set()
    if "read" in (names := path.split(".")):
        return found | {"residuals"}
    if names[0] not in ("stack", "mtp") or len(names) < 3:
        return found
    if names[1] == "mla" or any(names[1] == first for first, _ in cfg.layers):
        return found | {"attention"}
    if _is_routed(spec):
        return found | {"routed_experts"}
    return found | {"latent" if names[2].startswith("routed_expert_") else _BY_NAME.get(names[2], "dense")}


def _owners(module: Any, prefix: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """Each module within `module`, and what its Variables' paths start with."""
    if isinstance(module, nnx.Module):
        yield prefix, module
    for name, node in list((module if isinstance(module, dict) else vars(module)).items()):
        if isinstance(node, nnx.Module | dict) and not str(name).startswith("_"):
            yield from _owners(node, f"{prefix}{name}.")


def _like(node: nnx.Param, spec: ParamSpec) -> nnx.Param:
    """An unfilled parameter for as many layers as `node` has."""
    layers = node.get_value().shape[: -len(node.spec.shape)]
    return nnx.Param(jax.ShapeDtypeStruct(layers + spec.shape, jnp.dtype(spec.dtype)), spec=spec)


def _adapter(spec: ParamSpec, rank: int) -> dict[str, ParamSpec]:
    """B starts at zero, so that a fresh adapter changes nothing."""
    at = int(_is_routed(spec))
    shape, axes, bound = spec.shape[: at + 1], spec.axes[: at + 1], spec.shape[at] ** -0.5
    first = ParamSpec((*shape, rank), (*axes, "rank"), "uniform", bound, (-2, -1), precise=True)
    shape, axes = (*shape[:at], rank, *spec.shape[at + 1 :]), (*axes[:at], "rank", *spec.axes[at + 1 :])
    return {A: first, B: ParamSpec(shape, axes, "constant", 0.0, spec.matrix, precise=True)}


def _packed(spec: ParamSpec) -> dict[str, ParamSpec]:
    (experts, inputs, outputs), raw = spec.shape, {"precise": True, "frozen": True, "dtype": "uint8"}
    codes: Any = (experts, inputs // 2, outputs), spec.axes, "bytes", 0.0, spec.matrix
    scales: Any = (experts, inputs // GROUP, outputs), spec.axes, "constant", 120.0
    return {PACKED: ParamSpec(*codes, **raw), SCALE: ParamSpec(*scales, **raw)}  # type: ignore[arg-type]


def _forms(spec: ParamSpec, parts: set[str], setup: Setup, is_attribute: bool) -> dict[str, ParamSpec]:
    """By suffix, what stands for one weight."""
    tuning, routed = setup.tuning, _is_routed(spec)
    is_plain_matrix = routed or (spec.matrix is not None and spec.matrix[0] == -len(spec.shape))
    adapted = is_attribute and is_plain_matrix and tuning.adapts(parts)
    found = _adapter(spec, tuning.lora.rank or 0) if adapted else {}
    only_runs = not (tuning.lora.rank or tuning.freeze)
    if is_attribute and routed and tuning.packed and (only_runs or not tuning.trains(parts)):
        return found | _packed(spec)
    if tuning.trains(parts):
        return {"": spec}
    # Without an adapter, this is the copy that a checkpoint saves.
    keeps_float32 = spec.precise or not tuning.lora.rank or (spec.mx_axis and tuning.master_experts)
    dtype = "float32" if keeps_float32 else setup.dtype.name
    # An adapted expert is rounded after its adapter is added.
    mx_axis = None if adapted else spec.mx_axis
    return found | {"": dataclasses.replace(spec, frozen=True, dtype=dtype, mx_axis=mx_axis)}


def tune(model: K3, setup: Setup) -> None:
    """Gives an unfilled model the forms that `setup.tuning` asks for."""
    if setup.tuning == Tuning():
        return
    cfg, ids = model.cfg, setup.tuning.lora.token_ids
    owners = dict(_owners(model))
    for path, node in variables(model, nnx.Param).items():
        name = path.rpartition(".")[2]
        owner, parts = owners.get(path.removesuffix(name)), parts_of(cfg, path, node.spec)
        forms = _forms(node.spec, parts, setup, owner is not None)
        if owner is None:  # It is in a list of a user's.
            node.set_metadata(spec=forms[""])
            node.set_value(_like(node, forms[""]).get_value())
            continue
        delattr(owner, name)
        for suffix, spec in forms.items():
            setattr(owner, name + suffix, _like(node, spec))
        if ids and path in VOCABULARY_AXIS and forms[""].frozen:
            shape, axes = list(node.spec.shape), list(node.spec.axes)
            shape[VOCABULARY_AXIS[path]], axes[VOCABULARY_AXIS[path]] = len(ids), "tokens"
            rows = ParamSpec(tuple(shape), tuple(axes), "constant", decay=False, precise=True)
            setattr(owner, name + ROWS, param(rows))


def frozen_paths(model: K3, tuning: Tuning) -> set[str]:
    """Those of the Variables that the config keeps as they are."""
    return {
        path
        for path, node in variables(model).items()
        if (node.spec.frozen if hasattr(node, "spec") else not tuning.trains(parts_of(model.cfg, path, None)))
    }


def merged(forms: dict[str, Array], tuning: Tuning, path: str = "") -> Array:
    """One weight in float32, from its forms by suffix. They are of one layer."""
    w = mx.Packed(forms[PACKED], forms[SCALE]).unpacked() if PACKED in forms else forms[""]
    w = w.astype(jnp.float32)
    if A in forms:
        w = LowRank(w, forms[A], tuning.lora.scale * forms[B]).merged()
    if ROWS in forms:
        w = w.at[*(slice(None),) * VOCABULARY_AXIS[path], jnp.array(tuning.lora.token_ids)].add(forms[ROWS])
    return w


def _unfolded(forms: dict[str, Array], spec: ParamSpec, setup: Setup, lazily: bool) -> Any:
    if A not in forms:
        packed = mx.Packed(forms[PACKED], forms[SCALE])
        return packed if lazily else packed.unpacked()
    if not _is_routed(spec):
        low_rank = LowRank(forms[""], forms[A], setup.tuning.lora.scale * forms[B])
        return low_rank if lazily else low_rank.merged()
    w_EIO = merged(forms, setup.tuning)
    return mx.fake_quantize(w_EIO.mT, mx.FP4, setup.qat.weight_rule).mT if setup.qat else w_EIO


def unfolded(module: Module, setup: Setup) -> Module:
    """A gathered sub-layer, as its own code expects it.

    The weights that a class lists in its own `takes_folded` stay a `LowRank` or `Packed`. For any other, the
    whole matrix is made, and so is its gradient on the way to an adapter's.
    """
    if not (setup.tuning.lora.rank or setup.tuning.packed):
        return module
    module = jax.tree.map(lambda x: x, module)
    for _, owner in list(_owners(module)):
        own = [name for name, node in vars(owner).items() if isinstance(node, nnx.Param)]
        for name in sorted({x.removesuffix(end) for x in own for end in (A, PACKED) if x.endswith(end)}):
            nodes = {end: getattr(owner, name + end) for end in ("", *FORMS) if name + end in own}
            spec, forms = nodes[PACKED if PACKED in nodes else ""].spec, {k: x[...] for k, x in nodes.items()}
            value = _unfolded(forms, spec, setup, name in vars(type(owner)).get("takes_folded", ()))
            for end in nodes:
                delattr(owner, name + end)
            setattr(owner, name, nnx.Param(value, spec=spec))
    return module


def without_adapters(model: Module) -> Module:
    """The base, in the same forms, so that it shares the adapted model's traces."""

    model = jax.lax.stop_gradient(model)
    return fill(model, {path: jnp.zeros_like(x) for path, x in values(model).items() if is_adapter(path)})
