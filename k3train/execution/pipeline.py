"""The stack as a pipeline. From outside, `stage` is one more axis that splits the rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.config.model import ModelConfig
from k3train.core.params import ParamSpec, map_params
from k3train.core.stats import keep_if, merge_along
from k3train.execution.remat import offloading
from k3train.execution.scans import ByKind, concatenate, plan_blocks, run_plan, share_out
from k3train.execution.stack import Carry, run_block, run_layers
from k3train.execution.stage_plan import plan_stages
from k3train.model.attn_res import Depth
from k3train.model.setup import Tokens
from k3train.parallel.exchange import all_to_all
from k3train.parallel.pipeline import run_pipeline


def _by_stage(table: np.ndarray, mesh: MeshConfig) -> np.ndarray:
    """`[chunks, slots]` as `[stages, slots, interleave]`."""
    return table.reshape(mesh.interleave, mesh.stage, -1).transpose(1, 2, 0)


def to_stages(cfg: ModelConfig, modules: ByKind, mesh: MeshConfig) -> dict[str, ByKind]:
    """From a slice of every layer, which is how weights are stored, to all of this stage's layers."""
    plan, stage = plan_stages(cfg, mesh.stage * mesh.interleave), jax.lax.axis_index("stage")

    def swap(spec: ParamSpec, x: Array) -> Array:
        for dim, axes in enumerate(spec.placement(mesh, x.ndim)):
            if "stage" in axes:
                return all_to_all(x, "stage", 0, dim)
        return x

    leading, chunks = {}, {}
    for kind, module in modules.items():
        if count := sum(kind in layer for layer in cfg.layers[: plan.leading]):
            leading[kind] = jax.tree.map(lambda x, count=count: x[:count], module)
        if (table := plan.layers_of(kind)).size:
            # Padding slots get a copy of the first layer, so that what they compute is finite.
            index = np.searchsorted(cfg.layers_of(kind), _by_stage(table, mesh))
            swapped = map_params(swap, jax.tree.map(lambda x, index=index: x[index], module))
            # A tensor that `stage` does not split is still here for every stage.
            chunks[kind] = jax.tree.map(lambda x: x[stage] if len(x) > 1 else x[0], swapped)
    return {"leading": leading, "chunks": chunks}


def _in_layer_order(cfg: ModelConfig, kind: str, mesh: MeshConfig, stats: Any) -> Any:
    """This stage's `[interleave, slots]` statistics as `[layers]`, empty for other stages' layers."""
    table = _by_stage(plan_stages(cfg, mesh.stage * mesh.interleave).layers_of(kind), mesh)
    found = np.argwhere(table >= 0)
    owner, slot, virtual = found[np.argsort(table[table >= 0])].T
    return jax.vmap(keep_if)(
        owner == jax.lax.axis_index("stage"), jax.tree.map(lambda x: x[virtual, slot], stats)
    )


def run_stages(
    cfg: ModelConfig, staged: dict[str, ByKind], x_BTD: Array, tokens: Tokens, leave: Callable[[Depth], Array]
) -> tuple[Array, ByKind]:
    """`leave` of the last layer's state, for this stage's own rows."""
    setup, mesh = tokens.setup, tokens.setup.mesh
    plan, schedule = plan_stages(cfg, mesh.stage * mesh.interleave), setup.schedule
    leading = {
        kind: (module, jnp.array([layer for layer in cfg.layers_of(kind) if layer < plan.leading]))
        for kind, module in staged["leading"].items()
    }
    stage = jax.lax.axis_index("stage")
    chunks = {
        kind: (module, jnp.asarray(_by_stage(plan.layers_of(kind), mesh))[stage])
        for kind, module in staged["chunks"].items()
    }
    segments = plan_blocks(plan.segments, setup.compute.scan_layers)
    shares = share_out(segments, chunks)

    def begin(rows: tuple[Array, Array]) -> tuple[Depth, ByKind]:
        # These few layers' scans would be nested in the map below.
        kept = dataclasses.replace(
            setup, compute=dataclasses.replace(setup.compute, offload_activations=False)
        )
        return run_layers(cfg, cfg.layers[: plan.leading], leading, rows[0], Tokens(rows[1], kept))

    own = tuple(x.reshape(schedule.per_stage, -1, *x.shape[1:]) for x in (x_BTD, tokens.segment_ids_BT))
    begun, leading_stats = jax.lax.map(begin, own)
    waiting, segment_ids = jax.lax.all_gather((begun, own[1]), "stage", tiled=True)

    def enter(microbatch: Array) -> Depth:
        return jax.tree.map(lambda x: x[microbatch], waiting).with_slots(cfg.num_blocks)

    @offloading(setup.compute, own[0].shape[1:])
    def run_chunk(depth: Depth, microbatch: Array, virtual: Array, busy: Array) -> tuple[Depth, ByKind]:
        # An idle tick runs on padding tokens.
        seen = Tokens(segment_ids[microbatch] * busy, setup)
        carry, stats = run_plan(
            segments, functools.partial(run_block, cfg, seen, virtual), Carry(depth, {}), shares
        )
        return carry.depth, keep_if(busy, stats)

    results, stats = run_pipeline(schedule, enter, run_chunk, leave)
    stats = {kind: _in_layer_order(cfg, kind, mesh, found) for kind, found in stats.items()}
    return results.reshape(*x_BTD.shape[:2], -1), concatenate([merge_along(leading_stats), stats])
