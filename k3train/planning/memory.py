"""One device's memory by kind, estimated from shapes."""

import functools
import math

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from k3train.config.execution import MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.schema import Config
from k3train.core.mesh import device_count
from k3train.execution.images import spread_of
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup
from k3train.model.sublayer import Sublayer
from k3train.objectives.registry import objective_for
from k3train.ops.cross_entropy import tokens_at_once
from k3train.optim.state import state_bytes
from k3train.planning.counts import vision_params
from k3train.planning.shapes import (
    gathered_size,
    intermediates,
    layout_of,
    microbatch_tokens,
    model_of,
    mtp_of,
    setup_of,
    stack_of,
    variables_of,
)

_SAVED_SHARE = {"none": 1, "matmuls": 0.3, "selective": 0, "full": 0}
# How far buffers overlap, fitted to compiles of K3: outside a stream without a pipeline, and with one.
_OVERLAP = 1.4, 0.8


def stored_bytes(config: Config) -> tuple[int, int]:
    """Bytes of one device's shards: of the weights, and of the optimiser's state."""
    trained = tuple(objective_for(config).trained(variables_of(config.model)))
    return _stored(config.model, layout_of(config.mesh), config.optimizer, trained)


@functools.cache
def _stored(
    cfg: ModelConfig, mesh: MeshConfig, optimizer: OptimizerConfig, trained: tuple
) -> tuple[int, int]:
    nodes, weights = variables_of(cfg), 0
    for node in nodes.values():
        shape = node.get_value().shape
        if not isinstance(node, nnx.Param):
            weights += 4 * math.prod(shape)
            continue
        shards = device_count(mesh, sum(node.spec.placement(mesh, len(shape)), ()))
        weights += 4 * math.prod(shape) // shards
    params = {path: node for path in trained if isinstance(node := nodes[path], nnx.Param)}
    return weights, state_bytes(optimizer, params, mesh)


def _kept(module: Sublayer, config: Config, setup: Setup) -> tuple[float, float]:
    """Bytes a token that a sub-layer saves: its input, and what else remat does not recompute."""
    compute, size = config.compute, config.model.hidden_size
    inside = _SAVED_SHARE[compute.remat] * intermediates(module, config, setup)
    inside += module.kept_bytes(setup) * (compute.remat in ("selective", "matmuls"))
    return size * (1 if compute.saved_activations == "fp8" else setup.dtype.itemsize), inside


def _saved(config: Config, setup: Setup) -> tuple[float, float]:
    """Bytes that wait for the backward pass, on the device and on the host, for a token of a microbatch."""
    cfg, mesh, compute, schedule = config.model, config.mesh, config.compute, setup.schedule
    row, kept = cfg.hidden_size * setup.dtype.itemsize, [_kept(x, config, setup) for x, _ in stack_of(cfg)]
    sums, inside = np.dot([count for _, count in stack_of(cfg)], kept)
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
    if not (inside := sum(intermediates(module, config, setup) for module in mtp_of(config))):
        return 0
    # The norms and the projection that join the two inputs; each sub-layer's input; and the head's norm.
    return 11 * config.model.hidden_size * setup.dtype.itemsize + _SAVED_SHARE[config.compute.remat] * inside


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
    weights, moments = stored_bytes(config)
    return {
        "optimizer": moments * config.compute.offload_optimizer,
        "activations": int(microbatch_tokens(config) * _saved(config, setup_of(config, platform))[1]),
        "models": objective_for(config).models_on_host * weights,
    }


def cache_bytes(config: Config, dtype: DTypeLike) -> int:
    """One device's share of the rows that decode together, and of the prefix cache."""

    def size(rows: int, capacity: int) -> int:
        rows = -(-rows // device_count(config.mesh))
        return sum(
            count * x.size * x.dtype.itemsize
            for module, count in stack_of(config.model)
            for x in jax.tree.leaves(
                jax.eval_shape(functools.partial(module.empty_cache, rows, capacity, dtype))
            )
        )

    rl = config.rl
    return size(rl.rows or config.train.batch_size, config.train.seq_len) + size(
        rl.cache_blocks, rl.cache_block
    )


def _kept_weights(config: Config) -> int:
    """Bytes of all the weights that a device uses, gathered."""
    cfg, mesh = config.model, config.mesh
    stack = sum(count * gathered_size(module, mesh.expert) for module, count in stack_of(cfg))
    once = sum(gathered_size(module, mesh.expert) for module, _ in stack_of(cfg))
    return 4 * (stack // mesh.stage + gathered_size(model_of(cfg), mesh.expert) - once)


def estimate_memory(config: Config, platform: str) -> dict[str, int]:
    """The weights and the optimiser are exact. `config`'s choices must be made."""
    cfg, mesh, train, setup = config.model, config.mesh, config.train, setup_of(config, platform)
    tokens, width, schedule = microbatch_tokens(config), setup.dtype.itemsize, setup.schedule
    weights, moments = stored_bytes(config)
    rounded = (config.qat.start_step is not None) * weights  # Nearly all weights are routed experts'.
    working = _kept_weights(config) if mesh.keep_weights else weights
    copies = 1 + (schedule.rounds > 1) + (mesh.stage > 1)

    # The MTP layer follows the pipeline, and takes all of a stage's own microbatches at once.
    together, rows = tokens * schedule.per_stage, tokens * mesh.context // train.seq_len
    modules = [(x, tokens) for x, _ in stack_of(cfg)]
    modules += [(x, tokens if setup.streams else together) for x in mtp_of(config)]
    sizes = [gathered_size(module, mesh.expert) for module, _ in modules]
    # In a stream, a neighbour's weights are on their way, and so are its gradients, sent and received.
    moving = [setup.streams * 3 * width * max((x for x in sizes if x != own), default=own) for own in sizes]
    sublayer = max(
        count * intermediates(module, config, setup)
        + module.workspace_bytes(setup, rows, train.seq_len)
        + size * (4 + width)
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
        "gradients": copies * working,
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
