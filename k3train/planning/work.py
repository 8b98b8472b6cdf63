"""One device's FLOPs and bytes in a step, estimated from shapes, by the rate at which each is done."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from flax import nnx

from k3train.config.execution import MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.schema import Config
from k3train.core.amounts import Amounts
from k3train.core.mesh import device_count
from k3train.core.params import ParamSpec
from k3train.execution.model import Model
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup
from k3train.model.sublayer import Sublayer
from k3train.optim.recipe import muon_blocks
from k3train.parallel.links import hops, sent_along
from k3train.parallel.weights import copy_axes, gathered_axes, wire_type
from k3train.planning import shapes
from k3train.planning.memory import offloaded_by_kind, stored_bytes

# Bytes that memory-bound kernels move, fitted to compiles for an H100: for each byte of a sub-layer's
# intermediate values and of the bank; for each weight that a microbatch uses, logit and stored weight.
_INTERMEDIATE, _BANK, _USED, _LOGIT, _STORED = 2.4, 7, 10, 24, 100
# The first two are this many times as much without the Triton kernels.
_UNFUSED = 1.8
# A matmul waits for its weights about as long as it takes for so many tokens.
_LEAST_ROWS = 64

Stacks = tuple[tuple[ParamSpec, int], ...]
"""Weights, each with its number of layers."""


class Work(NamedTuple):
    """Each is by the names of `Hardware.rates`. They differ in what can hide their traffic."""

    kernels: Amounts
    layers: Amounts
    """What the sub-layers' own collectives send."""
    weights: Amounts
    """The sub-layers' weights and gradients, and the activations that go to the host."""
    alone: Amounts
    """What travels while the device has nothing else to do."""

    @property
    def total(self) -> Amounts:
        return sum(self, Amounts())


def waste(setup: Setup, cfg: ModelConfig) -> float:
    """The layers that a pipeline runs over those that it must, for its idle ticks and its padding."""
    mesh = setup.mesh
    padding = plan_stages(cfg, mesh.stage * mesh.interleave).padding if mesh.stage > 1 else 0
    return (1 + setup.schedule.bubble) * (1 + padding)


@functools.cache
def _matmuls(module: Sublayer, remat: str, routed: float, narrow: bool) -> Amounts:
    """A token's FLOPs with a sub-layer's matrices. It uses the share `routed` of the experts."""
    flops = Amounts()
    for spec in (spec for spec in shapes.specs_of(module) if spec.matrix):
        size = math.prod(spec.shape) * shapes.weights_in(spec)
        # The backward pass has no use for the last product, nor for the experts' if their sum is saved.
        if "experts" in spec.axes:
            again = remat == "full" or (remat != "none" and spec.axes[-1] != "latent")
            passes = 3 - (spec.frozen and not shapes.adapts_experts(module)) + again
            flops["grouped"] += 2 * passes * routed * size * ("rank" not in spec.axes)
        else:
            again = remat in ("full", "selective") and spec.axes[-1] != "embed"
            flops["matmul"] += 2 * (3 - spec.frozen + again + 2 * (spec.precise and narrow)) * size
    return flops


def _kernels(module: Sublayer, config: Config, setup: Setup) -> Amounts:
    """Of one sub-layer, for one microbatch."""
    cfg, remat, width = config.model, config.compute.remat, setup.dtype.itemsize
    tokens, routed = shapes.microbatch_tokens(config), cfg.num_experts_per_token / cfg.num_experts
    found = _matmuls(module, remat, routed, width < 4) * (tokens + _LEAST_ROWS)
    found["grouped"] *= 1.06  # The tiles' padding.
    again = remat == "full" or (remat != "none" and not module.kept_bytes(setup))
    found["attention"] = (4.5 + again) * tokens * module.flops(config.train.seq_len)
    moved = _INTERMEDIATE * shapes.intermediates(module, config, setup)
    moved += _BANK * (cfg.num_blocks + 1) * cfg.hidden_size * width
    moved *= 1 if setup.platform == "gpu" else _UNFUSED
    found["memory"] = tokens * moved + _USED * shapes.gathered_size(module, setup.mesh.expert)
    rows = tokens * setup.mesh.context // config.train.seq_len
    return found + dict(module.overhead(setup, rows, config.train.seq_len))


@functools.cache
def _travel(specs: tuple[ParamSpec, ...], mesh: MeshConfig, dtype: np.dtype, staged: bool) -> list[Amounts]:
    """By link: one gather of these weights, and one reduction of their gradients."""
    gather, reduction = Amounts(), Amounts()
    for spec in specs:
        both = hops(mesh, sum(gathered_axes(spec, mesh, staged), ()))
        sent = both.sent(shapes.held_size(spec, mesh.expert) / both.near.size / both.far.size)
        gather += sent * shapes.sent_width(spec, dtype)
        reduction += sent * (0 if spec.frozen else wire_type(spec, mesh, dtype).itemsize)
    return [gather, reduction]


@functools.cache
def _stacks(model: Model, paths: tuple[str, ...]) -> Stacks:
    nodes = (node for path in paths if isinstance(node := shapes.variables_of(model)[path], nnx.Param))
    return tuple((x.spec, math.prod(x.get_value().shape) // math.prod(x.spec.shape)) for x in nodes)


@functools.cache
def _update(stacks: Stacks, optimizer: OptimizerConfig, mesh: MeshConfig, dtype: np.dtype) -> Amounts:
    """Summing the gradients of copies; and Muon, which trades pieces of all blocks for a few whole ones."""
    found = Amounts()
    for spec, layers in stacks:
        split, copies = spec.placement(mesh, len(spec.shape)), copy_axes(spec, mesh)
        shard = layers * math.prod(spec.shape) / device_count(mesh, sum(split, ()))
        size = shard * (wire := wire_type(spec, mesh, dtype)).itemsize
        in_two_hops = hops(mesh, copies).sent(2 * size / device_count(mesh, copies))
        found += sent_along(mesh, copies, psum=size) if wire.itemsize == 4 else in_two_hops
        if blocks := muon_blocks(optimizer, spec):
            sides = [np.atleast_1d(axes).tolist() for axes in blocks]
            short, long = sorted(math.prod(spec.shape[axis] for axis in side) for side in sides)
            found["matmul"] += 5 * shard * short * (4 + 2 * short / long)
            for axis in sides[0] + sides[1]:
                found += sent_along(mesh, split[axis], all_to_all=shard * (4 + dtype.itemsize))
    return found


def _pipeline(config: Config, setup: Setup) -> Amounts:
    """The bank from stage to stage and back, and the weights from their storage and back."""
    cfg, schedule = config.model, setup.schedule
    row = shapes.microbatch_tokens(config) * cfg.hidden_size * setup.dtype.itemsize
    carried = 2 * schedule.rounds * schedule.ticks * (cfg.num_blocks + 1) * row
    stored = stored_bytes(config, setup.platform)
    swapped = (stored.weights + stored.unfrozen) * waste(setup, cfg) / (1 + schedule.bubble)
    ends = 6 * schedule.rounds * schedule.per_stage * row
    return sent_along(setup.mesh, ("stage",), ppermute=carried, all_to_all=swapped, all_gather=ends)


def _layers(config: Config, model: Model) -> Iterator[tuple[Sublayer, int, bool]]:
    """Each kind of sub-layer; how many of it there are, with any padding; and whether they are in stages."""
    cfg, mesh = config.model, config.mesh
    for kind, (module, count) in zip(model.stack, shapes.stack_of(model), strict=True):
        if mesh.stage > 1:
            plan = plan_stages(cfg, mesh.stage * mesh.interleave)
            count = sum(kind in layer for layer in cfg.layers[: plan.leading])
            yield module, plan.layers_of(kind).size, True
        yield module, count, False
    yield from ((module, 1, False) for module in shapes.mtp_of(config, model))


def estimate_work(config: Config, platform: str) -> Work:
    """For a batch of text. `config`'s choices must be made."""
    cfg, mesh, train, setup = config.model, config.mesh, config.train, shapes.setup_of(config, platform)
    work, schedule, layout = Work(*(Amounts() for _ in Work._fields)), setup.schedule, shapes.layout_of(mesh)
    tokens, own = shapes.microbatch_tokens(config), train.microbatches / mesh.stage
    rows, model = tokens * mesh.context // train.seq_len, shapes.held_model(config, platform)

    def travel(into: Amounts, specs: tuple, times: float, gathers: int = 1, staged: bool = False) -> None:
        gather, reduction = _travel(specs, layout, setup.dtype, staged)
        into.add((gather * gathers + reduction) * times)

    for module, count, staged in _layers(config, model):
        runs = count * own * (1 + staged * schedule.bubble)
        work.kernels.add(_kernels(module, config, setup) * runs)
        work.layers.add(Amounts(module.sent_bytes(setup, rows, train.seq_len)) * runs)
        if mesh.keep_weights:
            travel(work.alone, shapes.specs_of(module), count / mesh.stage if staged else count, 1, staged)
        else:
            times = count * schedule.rounds if setup.streams else runs
            travel(work.weights, shapes.specs_of(module), times, setup.passes - 1, staged)

    heads, nodes = 1 + bool(shapes.mtp_of(config, model)), shapes.variables_of(model)
    outer = tuple(path for path in nodes if not path.startswith(("stack.", "mtp.mla.", "mtp.ffn.")))
    outer += ("embed_tokens", "lm_head") * (heads - 1) * (not mesh.keep_weights)
    travel(
        work.alone, tuple(x for x, _ in _stacks(model, outer)), 1 if mesh.keep_weights else schedule.rounds
    )
    logits = heads * own * tokens * cfg.vocab_size
    work.kernels.add({"matmul": 8 * logits * cfg.hidden_size, "memory": _LOGIT * logits})

    trained = _stacks(model, shapes.trained_paths(config, model))
    update = Amounts(_update(trained, config.optimizer, layout, setup.dtype))
    unfrozen = stored_bytes(config, platform).unfrozen
    work.kernels.add({"matmul": update.pop("matmul", 0), "memory": _STORED * unfrozen / 4})
    offloaded = offloaded_by_kind(config, platform)
    work.alone.add(update + _pipeline(config, setup) + {"host": 2 * offloaded["optimizer"]})
    work.weights.add({"host": 2 * schedule.rounds * offloaded["activations"]})
    if setup.dtype.itemsize == 4:
        work.kernels["float32"] = sum(work.kernels.pop(x, 0) for x in ("matmul", "grouped", "attention"))
    return work
