"""The one stack runner: training, pipeline stages and decoding all take their layers through `run_block`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.model import ModelConfig
from k3train.core.stats import Loss, Max, Stats, Sum, is_loss
from k3train.errors import InputError
from k3train.execution.remat import offloading, rematerialized
from k3train.execution.scans import Block, ByKind, concatenate, kinds_in, plan_blocks, run_plan, share_out
from k3train.model.attn_res import Depth
from k3train.model.k3 import sublayer
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache, Sublayer
from k3train.model.tuning import unfolded
from k3train.ops.buffers import choose
from k3train.parallel.weights import gather_weights

PADDING = -1
# The statistics that the runner adds to every sub-layer's own.
DEPTH_WEIGHTS, OUTPUT_PEAK, HIDDEN_STATE = "depth_weights", "output_peak", "hidden_state"

Caches = dict[str, Any]
"""One layer's, by kind."""


class Carry(NamedTuple):
    depth: Depth
    caches: Caches
    """Empty unless decoding."""


def numbered(cfg: ModelConfig, modules: ByKind) -> ByKind:
    """Pairs each stack with its layers' numbers, which tell it where it is."""
    return {kind: (each, jnp.array(cfg.layers_of(kind))) for kind, each in modules.items()}


def _checked(module: Sublayer, x_BTD: Array, result: Any, second: type) -> tuple[Array, Any]:
    name, pair = type(module).__name__, isinstance(result, tuple) and len(result) == 2
    if not pair or getattr(result[0], "shape", None) != x_BTD.shape or not isinstance(result[1], second):
        raise InputError(f"{name} must return an array of its input's shape and a {second.__name__}")
    return result[0].astype(x_BTD.dtype), result[1]


def _summed(module: Sublayer, stats: dict[str, Any], tokens: Tokens) -> Stats:
    """Losses become sums over the real tokens. Only they have a gradient."""
    found: Stats = {}
    for name, x in stats.items():
        if isinstance(x, Loss) and is_loss(name) and jnp.shape(x.value) == tokens.real_BT.shape:
            found[name] = Sum(jnp.where(tokens.real_BT, x.value, 0).sum(dtype=jnp.float32))
        elif isinstance(x, Sum | Max) and not is_loss(name):
            found[name] = jax.lax.stop_gradient(x)
        else:
            raise InputError(
                f"{type(module).__name__}: the statistic {name!r} must be a Sum or a Max, or else a Loss of "
                "[rows, tokens] values with a name that ends in _loss"
            )
    return found


# Jitted so that a kind is traced and differentiated once, however many bodies use it.
@jax.jit
def call(module: Sublayer, x_BTD: Array, tokens: Tokens, cache: Cache | None) -> tuple[Array, Stats, Any]:
    """A sub-layer after its norm: the output, the statistics, and the cache that follows `cache`."""
    module, x_BTD = unfolded(module, tokens.setup), module.read.normalize(x_BTD)
    if cache is None:
        y_BTD, stats = _checked(module, x_BTD, module(x_BTD, tokens), dict)
        size_BTD = jnp.abs(jax.lax.stop_gradient(y_BTD))
        size_BT = jnp.where(jnp.isnan(size_BTD), jnp.inf, size_BTD).max(-1).astype(jnp.float32)
        stats = stats | {OUTPUT_PEAK: Max(jnp.where(tokens.real_BT, size_BT, 0).max())}
        return y_BTD, _summed(module, stats, tokens), None
    decode, kind = (module.speculate, tuple) if tokens.setup.speculative else (module.decode, Cache)
    y_BTD, after = _checked(module, x_BTD, decode(x_BTD, tokens, cache), kind)
    return y_BTD, {}, after


def trace_sublayer(cfg: ModelConfig, kind: str) -> None:
    """Finds, from shapes alone, most of what can be wrong with a user's class."""
    x_BTD, ids_BT = jax.ShapeDtypeStruct((2, 16, cfg.hidden_size), "f4"), jax.ShapeDtypeStruct((2, 16), "i4")
    jax.eval_shape(
        lambda module, x, ids: call(module, x, Tokens(ids, Setup()), None), sublayer(cfg, kind), x_BTD, ids_BT
    )


def run_sublayer(
    cfg: ModelConfig,
    kind: str,
    partial: Array,
    bank: Array,
    module: Sublayer,
    layer: Array,
    tokens: Tokens,
    cache: Cache | None,
    virtual_stage: Array | None,
) -> tuple[Array, Stats, Any]:
    """What one sub-layer adds to the running sum."""
    setup, is_attention = tokens.setup, any(kind == first for first, _ in cfg.layers)
    if virtual_stage is not None:
        module = jax.tree.map(lambda x: x[virtual_stage], module)
    module = gather_weights(module, setup.mesh, setup.dtype, staged=virtual_stage is not None)
    block, position = jnp.divmod(layer, cfg.attn_res_block_size)
    filled_M = jnp.append(jnp.arange(len(bank)) <= block, (position > 0) | (not is_attention))
    x_BTD, weights_MBT = module.read.mix(bank, partial, filled_M, setup.compute.attn_res)
    y_BTD, stats, cache = call(module, x_BTD, tokens, cache)
    if cache is not None:
        return y_BTD, stats, cache

    weights_M = (weights_MBT * tokens.real_BT).sum((1, 2))
    closed = jnp.pad(weights_M[:-1], (0, cfg.num_blocks - len(bank)))
    stats[DEPTH_WEIGHTS] = Sum(jax.lax.stop_gradient(jnp.append(closed, weights_M[-1])))
    if setup.hidden_states and is_attention:
        stats[HIDDEN_STATE] = Sum(x_BTD)
    return y_BTD, stats, None


def run_block(
    cfg: ModelConfig,
    tokens: Tokens,
    virtual_stage: Array | None,
    block: Block,
    carry: Carry,
    shares: list[Any],
) -> tuple[Carry, ByKind]:
    """Runs a block's sub-layers, after closing the open AttnRes block if the first of them starts a new one.

    `shares` are nested as `block.body` is, around pairs of a sub-layer's weights and its layer's number. In a
    pipeline, each pair holds a layer for every virtual stage, and that layer may be padding.
    """
    staged = virtual_stage is not None

    def number(layer: Any) -> Any:
        return layer[..., virtual_stage] if staged else layer

    share: Any = shares
    while isinstance(share, list):
        share = share[0]
    first = jnp.ravel(number(share[1]))[0]
    starts = (first != PADDING) & (first % cfg.attn_res_block_size == 0)
    bank, partial = carry.depth.closed(first // cfg.attn_res_block_size, starts)

    # A scan saves its carry at every iteration, so the bank stays out of it.
    def apply(kind: str, inner: tuple[Array, Caches], share: tuple[Sublayer, Any]) -> tuple[Any, ByKind]:
        (partial, caches), module, layer = inner, share[0], number(share[1])
        seen = Tokens(tokens.segment_ids_BT * (layer != PADDING), tokens.setup) if staged else tokens
        function = rematerialized(functools.partial(run_sublayer, cfg, kind), tokens.setup.compute)
        cache = caches.get(kind)
        y_BTD, stats, cache = function(
            partial, bank, module, jnp.maximum(layer, 0), seen, cache, virtual_stage
        )
        y_BTD = choose(layer != PADDING, y_BTD, 0) if staged else y_BTD
        caches = caches | {kind: cache} if caches else caches
        return (partial + y_BTD, caches), {kind: jax.tree.map(lambda x: x[None], stats)}

    (partial, caches), stats = run_plan(block.body, apply, (partial, carry.caches), shares)
    return Carry(Depth(bank, partial), caches), stats


def run_layers(
    cfg: ModelConfig,
    layers: Sequence[tuple[str, str]],
    weights: ByKind,
    x_BTD: Array,
    tokens: Tokens,
) -> tuple[Depth, ByKind]:
    """The model's first `layers`, from the embedding. `weights` are `numbered`."""
    size = cfg.attn_res_block_size
    blocks = [sum(layers[start : start + size], ()) for start in range(0, len(layers), size)]
    plan = plan_blocks(blocks, tokens.setup.compute.scan_layers)
    apply = functools.partial(run_block, cfg, tokens, None)
    offload = offloading(tokens.setup.compute, x_BTD.shape)
    carry, stats = Carry(Depth(jnp.zeros((0, *x_BTD.shape), x_BTD.dtype), x_BTD), {}), []
    for item, share in zip(plan, share_out(plan, weights), strict=True):
        # The bank grows between scans, so that early layers do not mix empty slots.
        slots = len(carry.depth.bank_NBTD) + -(-len(kinds_in(item)) // (2 * size))
        carry, found = run_plan((item,), apply, Carry(carry.depth.with_slots(slots), {}), [share], offload)
        stats.append(found)
    return carry.depth, concatenate(stats)
