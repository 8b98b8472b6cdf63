"""One device's memory by kind, estimated from shapes."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from k3train.config.execution import MeshConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.schema import Config
from k3train.core.mesh import device_count
from k3train.execution.images import spread_of
from k3train.execution.model import Model
from k3train.execution.stage_plan import plan_stages
from k3train.inference.sizes import lay_out, rollout_sizes
from k3train.model.setup import Setup
from k3train.model.sublayer import Sublayer
from k3train.objectives.registry import objective_for
from k3train.ops.cross_entropy import tokens_at_once
from k3train.optim.state import state_bytes
from k3train.planning.counts import vision_params
from k3train.planning.shapes import (
    gathered_bytes,
    held_model,
    intermediates,
    layout_of,
    microbatch_tokens,
    mtp_of,
    setup_of,
    stack_of,
    trained_paths,
    variables_of,
)

_SAVED_SHARE = {"none": 1, "matmuls": 0.3, "selective": 0, "full": 0}
# The gradients that are written by hand make the rest of MLA's and the MoE's values again. Fitted to a trace.
_MTP_SAVES = 0.65
# How far buffers overlap, fitted to compiles of K3: outside a stream without a pipeline, and with one.
_OVERLAP = 1.4, 0.8


class Stored(NamedTuple):
    """Bytes of one device's shards."""

    weights: int
    moments: int
    unfrozen: int
    """Those of the weights that have a gradient."""


def stored_bytes(config: Config, platform: str = "cpu") -> Stored:
    model = held_model(config, platform)
    return _stored(model, layout_of(config.mesh), config.optimizer, trained_paths(config, model))


@functools.cache
def _stored(model: Model, mesh: MeshConfig, optimizer: OptimizerConfig, trained: tuple) -> Stored:
    nodes, sizes = variables_of(model), {}
    for path, node in nodes.items():
        x, is_param = node.get_value(), isinstance(node, nnx.Param)
        shards = device_count(mesh, sum(node.spec.placement(mesh, x.ndim), ())) if is_param else 1
        sizes[path] = x.dtype.itemsize * x.size // shards
    params = {path: node for path in trained if isinstance(node := nodes[path], nnx.Param)}
    frozen = sum(map(sizes.__getitem__, model.frozen_paths()))
    return Stored(total := sum(sizes.values()), state_bytes(optimizer, params, mesh), total - frozen)


def _kept(module: Sublayer, config: Config, setup: Setup) -> tuple[float, float]:
    """Bytes a token that a sub-layer saves: its input, and what else remat does not recompute."""
    compute, size = config.compute, config.model.hidden_size
    inside = _SAVED_SHARE[compute.remat] * intermediates(module, config, setup)
    inside += module.kept_bytes(setup) * (compute.remat in ("selective", "matmuls"))
    return size * (1 if compute.saved_activations == "fp8" else setup.dtype.itemsize), inside


def _saved(config: Config, setup: Setup) -> tuple[float, float]:
    """Bytes that wait for the backward pass, on the device and on the host, for a token of a microbatch."""
    cfg, mesh, compute, schedule = config.model, config.mesh, config.compute, setup.schedule
    stack = stack_of(held_model(config, setup.platform))
    row, kept = cfg.hidden_size * setup.dtype.itemsize, [_kept(x, config, setup) for x, _ in stack]
    sums, inside = np.dot([count for _, count in stack], kept)
    if setup.streams:
        # When offloading, one sub-layer's are in use and the next one's are on their way.
        whole, moving = schedule.per_stage * (sums + inside), schedule.per_stage * 2 * max(map(sum, kept))
        return (moving, whole) if compute.offload_activations else (whole, 0)
    if mesh.stage == 1:
        rest, movable = inside, sums + cfg.num_blocks**2 * row * (1 if compute.scan_layers else 0.5)
        moving = 2 * (cfg.attn_res_block_size * sums / cfg.num_hidden_layers + cfg.num_blocks * row)
    else:
        plan = plan_stages(cfg, mesh.stage * mesh.interleave)
        share = len(plan.template) / cfg.num_hidden_layers
        tick = share * sums + (len(plan.segments) + 1) * cfg.num_blocks * row
        rest = schedule.ticks * share * inside + 4 * schedule.per_stage * mesh.stage * row
        movable, moving = schedule.ticks * tick, 2 * tick
    return (rest + moving, movable) if compute.offload_activations else (rest + movable, 0)


def _saved_by_mtp(config: Config, setup: Setup) -> float:
    """Bytes a token. It is never offloaded."""
    modules = mtp_of(config, held_model(config, setup.platform))
    if not (inside := sum(intermediates(module, config, setup) for module in modules)):
        return 0
    # The norms and the projection that join the two inputs; each sub-layer's input; and the head's norm.
    kept = min(_SAVED_SHARE[config.compute.remat], _MTP_SAVES)
    return 11 * config.model.hidden_size * setup.dtype.itemsize + kept * inside


def _vision(config: Config, setup: Setup, tokens: int) -> tuple[int, int]:
    """Bytes that images keep through a step, and those of a pass of the tower. A microbatch has `tokens`."""
    if not (cfg := config.model.vision):
        return 0, 0
    mesh, train, frames = config.mesh, config.train, cfg.init_pos_emb_time
    own, length, width = (
        tokens * setup.schedule.per_stage,
        train.seq_len // mesh.context,
        setup.dtype.itemsize,
    )
    spread = spread_of(Setup(mesh=mesh), own // length, length, frames, cfg.max_patches)
    merged, pixels = 4 * cfg.vt_hidden_size, frames * cfg.quad_size
    kept = pixels * (tokens * train.microbatches + own) + own * merged * width
    block = spread.size * (4 * merged + 8 * cfg.vt_intermediate_size + 24 * cfg.qkv_hidden_size) * width
    share = {"none": 1, "matmuls": 0.5}.get(config.compute.remat, 0)
    saved = cfg.vt_num_hidden_layers * (share * block + spread.size * merged * width)
    if config.compute.remat in ("selective", "matmuls"):  # Attention's output, in float32.
        saved += cfg.vt_num_hidden_layers * spread.size * 16 * cfg.qkv_hidden_size
    sent = 2 * (own * frames + spread.largest) * (cfg.quad_size + merged * width)
    whole = 4 * vision_params(config.model)
    return kept + whole, int(2 * whole + saved + 2 * block + sent + 8 * own * merged)


def offloaded_by_kind(config: Config, platform: str) -> dict[str, int]:
    """The bytes that one device keeps in its host's memory. `config`'s choices must be made."""
    weights, moments, _ = stored_bytes(config, platform)
    return {
        "optimizer": moments * config.compute.offload_optimizer,
        "activations": int(microbatch_tokens(config) * _saved(config, setup_of(config, platform))[1]),
        "models": objective_for(config).models_on_host * weights,
        "prefixes": int(config.rl.host_cache_gib * 2**30) * config.samples,
    }


def cache_bytes(config: Config, dtype: DTypeLike) -> int:
    """One device's share of the states of the rows that decode together, and of the pool."""
    cfg = rollout_sizes(config.rl, config.rl.rows or config.train.batch_size, config.train.seq_len)
    caches = [
        cache
        for module, count in stack_of(held_model(config, "cpu"))
        for cache in [jax.eval_shape(functools.partial(module.empty_cache, 1, 1, dtype))] * count
    ]
    layout = lay_out(cfg, caches, device_count(config.mesh))
    return -(-cfg.rows // layout.devices) * layout.state_bytes + layout.pages * layout.page_bytes


def _kept_weights(model: Model, mesh: MeshConfig) -> int:
    """Bytes of all the weights that a device uses, gathered."""

    def size(module: nnx.Module) -> int:
        return gathered_bytes(module, mesh.expert, model.setup.dtype)[0]

    stack = sum(count * size(module) for module, count in stack_of(model))
    return stack // mesh.stage + size(model) - sum(size(module) for module, _ in stack_of(model))


def estimate_memory(config: Config, platform: str) -> dict[str, int]:
    """The weights and the optimiser are exact. `config`'s choices must be made."""
    cfg, mesh, train, setup = config.model, config.mesh, config.train, setup_of(config, platform)
    tokens, width, schedule = microbatch_tokens(config), setup.dtype.itemsize, setup.schedule
    model, (weights, moments, unfrozen) = held_model(config, platform), stored_bytes(config, platform)
    # Nearly all weights are routed experts'.
    rounded = (config.qat.start_step is not None and not config.tuning.packed) * weights
    working = _kept_weights(model, mesh) if mesh.keep_weights else weights
    copies = 1 + (schedule.rounds > 1) + (mesh.stage > 1)

    # The MTP layer follows the pipeline, and takes all of a stage's own microbatches at once.
    together, rows = tokens * schedule.per_stage, tokens * mesh.context // train.seq_len
    modules = [(x, tokens) for x, _ in stack_of(model)]
    modules += [(x, tokens if setup.streams else together) for x in mtp_of(config, model)]
    sizes, sent = ([gathered_bytes(x, mesh.expert, setup.dtype)[at] for x, _ in modules] for at in (1, 2))
    # In a stream, a neighbour's weights are on their way, and so are its gradients, sent and received.
    moving = [setup.streams * max((x for x in sent if x != own), default=own) for own in sent]
    sublayer = max(
        count * intermediates(module, config, setup)
        + module.workspace_bytes(setup, rows, train.seq_len)
        + size
        + beside
        for (module, count), size, beside in zip(modules, sizes, moving, strict=True)
    )
    head = cfg.vocab_size * (
        cfg.hidden_size * (8 + width) + 8 * min(together, tokens_at_once(cfg.vocab_size, platform))
    )
    slots = (cfg.num_blocks + 1) * cfg.hidden_size * width
    images, tower = _vision(config, setup, tokens)
    if setup.streams:
        workspace = (2 * together + tokens) * slots + max(sublayer, head, tower)
    else:
        workspace = _OVERLAP[mesh.stage > 1] * (working + 3 * tokens * slots + max(sublayer, head, tower))
    memory = {
        "weights": weights,
        "optimizer": 0 if config.compute.offload_optimizer else moments,
        "gradients": copies * working * unfrozen // weights,
        "activations": int(tokens * _saved(config, setup)[0] + together * _saved_by_mtp(config, setup))
        + images,
        "workspace": int(workspace) + rounded + (working if working > weights else 0),
    }
    if objective_for(config).samples:
        # A teacher or the reference, the copy that decodes, and the caches. They and the update take turns.
        sampling = weights + weights * width // 4 + cache_bytes(config, setup.dtype)
        update = memory["gradients"] + memory["activations"] + memory["workspace"]
        memory["sampling"] = max(sampling - update, 0)
    return memory
