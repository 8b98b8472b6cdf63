"""The stack of layers, and the AttnRes state that runs along it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.params import stack
from k3train.core.stats import Max, Stats, Sum
from k3train.execution.remat import offloading, rematerialized
from k3train.execution.scans import Block, ByKind, concatenate, kinds_in, plan_blocks, run_plan, share_out
from k3train.model.kda import KDA
from k3train.model.mla import MLA
from k3train.model.moe import Dense, MoE
from k3train.model.setup import Past, Tokens
from k3train.ops.buffers import choose
from k3train.parallel.weights import gather_weights

SUBLAYERS = {"kda": KDA, "mla": MLA, "dense": Dense, "moe": MoE}
ATTENTION = ("kda", "mla")
PADDING = -1


class Depth(NamedTuple):
    """The closed blocks, and the running sum of the open one."""

    bank_NBTD: Array
    partial_BTD: Array

    def with_slots(self, slots: int) -> "Depth":
        padding = [(0, slots - len(self.bank_NBTD)), (0, 0), (0, 0), (0, 0)]
        return Depth(jnp.pad(self.bank_NBTD, padding), self.partial_BTD)


def build_stack(cfg: ModelConfig) -> ByKind:
    """One stacked module for each kind of sub-layer that the model has."""
    counts = {kind: len(cfg.layers_of(kind)) for kind in SUBLAYERS}
    return {kind: stack(SUBLAYERS[kind](cfg), count) for kind, count in counts.items() if count}


def numbered(cfg: ModelConfig, modules: ByKind) -> ByKind:
    """Pairs each stack with its layers' numbers, which tell a scanned body where it is."""
    return {kind: (module, jnp.array(cfg.layers_of(kind))) for kind, module in modules.items()}


# Jitted so that a kind is traced and differentiated once, however many bodies use it.
@jax.jit
def _call(module: Any, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
    return module(module.read.normalize(x_BTD), tokens)


def _sublayer(
    cfg: ModelConfig,
    kind: str,
    partial: Array,
    bank: Array,
    module: Any,
    layer: Array,
    tokens: Tokens,
    lap: Array | None,
) -> tuple[Array, Stats]:
    """What one sub-layer adds to the running sum."""
    if lap is not None:
        module = jax.tree.map(lambda x: x[lap], module)
    module = gather_weights(module, tokens.setup.mesh, tokens.setup.dtype, staged=lap is not None)
    block, position = jnp.divmod(layer, cfg.attn_res_block_size)
    is_open = (position > 0) | (kind not in ATTENTION)
    x_BTD, weights_MBT = module.read.mix(bank, partial, jnp.append(jnp.arange(len(bank)) <= block, is_open))
    y_BTD, stats = _call(module, x_BTD, tokens)

    weights_M = (weights_MBT * tokens.real_BT).sum((1, 2))
    closed = jnp.pad(weights_M[:-1], (0, cfg.num_blocks - len(bank)))
    size_BT = jnp.where(jnp.isnan(y_BTD), jnp.inf, jnp.abs(y_BTD)).max(-1).astype(jnp.float32)
    stats["depth_weights"] = Sum(jnp.append(closed, weights_M[-1]))
    stats["output_peak"] = Max(jnp.where(tokens.real_BT, size_BT, 0).max())
    return y_BTD, jax.lax.stop_gradient(stats)


def run_block(
    cfg: ModelConfig, tokens: Tokens, lap: Array | None, block: Block, depth: Depth, shares: list[Any]
) -> tuple[Depth, ByKind]:
    """In a pipeline, each share holds a layer for every `lap`, and that layer may be padding."""

    def number(layer: Array) -> Array:
        return layer if lap is None else layer[..., lap]

    share: Any = shares
    while isinstance(share, list):
        share = share[0]
    first = number(share[1]).ravel()[0]
    starts = (first != PADDING) & (first % cfg.attn_res_block_size == 0)
    slot_N = starts & (jnp.arange(len(depth.bank_NBTD)) == first // cfg.attn_res_block_size)
    bank = choose(slot_N[:, None, None, None], depth.partial_BTD, depth.bank_NBTD)

    # A scan saves its carry at every iteration, so the bank stays out of it.
    def apply(kind: str, partial: Array, share: tuple[Any, Array]) -> tuple[Array, ByKind]:
        module, layer = share[0], number(share[1])
        seen = tokens if lap is None else Tokens(tokens.segment_ids_BT * (layer != PADDING), tokens.setup)
        function = rematerialized(functools.partial(_sublayer, cfg, kind), tokens.setup.compute)
        y_BTD, stats = function(partial, bank, module, jnp.maximum(layer, 0), seen, lap)
        y_BTD = y_BTD if lap is None else choose(layer != PADDING, y_BTD, 0)
        return partial + y_BTD, {kind: jax.tree.map(lambda x: x[None], stats)}

    partial, stats = run_plan(block.body, apply, choose(~starts, depth.partial_BTD, 0), shares)
    return Depth(bank, partial), stats


def run_layers(
    cfg: ModelConfig, layers: Sequence[tuple[str, str]], weights: ByKind, x_BTD: Array, tokens: Tokens
) -> tuple[Depth, ByKind]:
    """The model's first `layers`, from the embedding. `weights` are `numbered`."""
    size = cfg.attn_res_block_size
    blocks = [sum(layers[start : start + size], ()) for start in range(0, len(layers), size)]
    plan = plan_blocks(blocks, tokens.setup.compute.scan_layers)
    apply = functools.partial(run_block, cfg, tokens, None)
    offload = offloading(tokens.setup.compute, x_BTD.shape)
    depth, stats = Depth(jnp.zeros((0, *x_BTD.shape), x_BTD.dtype), x_BTD), []
    for item, share in zip(plan, share_out(plan, weights), strict=True):
        # The bank grows between scans, so that early layers do not mix empty slots.
        slots = len(depth.bank_NBTD) + -(-len(kinds_in(item)) // (2 * size))
        depth, found = run_plan((item,), apply, depth.with_slots(slots), [share], offload)
        stats.append(found)
    return depth, concatenate(stats)


def decode_layers(
    cfg: ModelConfig, modules: ByKind, x_BTD: Array, tokens: Tokens, past: Past
) -> tuple[Depth, list]:
    """The same layers after cached tokens. Returns the memories that follow `past.memory`, one a layer.

    `modules` holds lists, not stacks: for each token, a scan would copy out every weight and every cache.
    """
    depth, memories = Depth(jnp.zeros((0, *x_BTD.shape), x_BTD.dtype), x_BTD), []
    waiting = {kind: iter(each) for kind, each in modules.items()}
    for layer, (kinds, memory) in enumerate(zip(cfg.layers, past.memory, strict=True)):
        bank, partial = depth
        if layer % cfg.attn_res_block_size == 0:
            bank, partial = jnp.concatenate([bank, partial[None]]), jnp.zeros_like(partial)
        for kind in kinds:
            seen = dataclasses.replace(
                tokens, past=past._replace(memory=memory) if kind in ATTENTION else None
            )
            y_BTD, stats = _sublayer(
                cfg, kind, partial, bank, next(waiting[kind]), jnp.array(layer), seen, None
            )
            partial += y_BTD
            memories += [stats["memory"].value] if kind in ATTENTION else []
        depth = Depth(bank, partial)
    return depth, memories
