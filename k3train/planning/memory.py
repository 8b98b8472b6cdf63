"""One device's memory by kind, estimated from shapes."""

import dataclasses
import functools
import math

import jax
from flax import nnx
from jax.typing import DTypeLike

from k3train.config.execution import MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.schema import Config
from k3train.core.mesh import ROW_AXES, device_count
from k3train.core.params import variables
from k3train.execution.images import spread_of
from k3train.execution.stage_plan import plan_stages
from k3train.model.k3 import K3
from k3train.model.setup import Setup
from k3train.model.sublayer import Sublayer
from k3train.objectives.registry import objective_for
from k3train.optim.state import state_bytes
from k3train.parallel.pipeline import Schedule
from k3train.planning.counts import vision_params

_SAVED_SHARE = {"none": 1, "matmuls": 0.3, "full": 0}


@functools.cache
def _variables(cfg: ModelConfig) -> dict[str, nnx.Variable]:
    return variables(_shapes(cfg))


def stored_bytes(config: Config) -> tuple[int, int]:
    """Bytes of one device's shards: of the weights, and of the optimiser's state."""
    trained = tuple(objective_for(config).trained(_variables(config.model)))
    return _stored(config.model, dataclasses.replace(config.mesh, interleave=1), config.optimizer, trained)


@functools.cache
def _stored(
    cfg: ModelConfig, mesh: MeshConfig, optimizer: OptimizerConfig, trained: tuple
) -> tuple[int, int]:
    nodes, weights = _variables(cfg), 0
    for node in nodes.values():
        shape = node.get_value().shape
        if not isinstance(node, nnx.Param):
            weights += 4 * math.prod(shape)
            continue
        shards = device_count(mesh, sum(node.spec.placement(mesh, len(shape)), ()))
        weights += 4 * math.prod(shape) // shards
    params = {path: node for path in trained if isinstance(node := nodes[path], nnx.Param)}
    return weights, state_bytes(optimizer, params, mesh)


@functools.cache
def _shapes(cfg: ModelConfig) -> K3:
    return K3(cfg)


def stack_of(cfg: ModelConfig) -> list[tuple[Sublayer, int]]:
    """Each kind of sub-layer in the stack, and how many there are of it."""
    return _shapes(cfg).sublayers()[: len(cfg.kinds)]


def _mtp_of(config: Config) -> list[Sublayer]:
    """The MTP layer's sub-layers, if it runs."""
    cfg = config.model
    return [x for x, _ in _shapes(cfg).sublayers()[len(cfg.kinds) :] if config.train.mtp_weight or cfg.draft]


def _intermediates(module: Sublayer, config: Config, setup: Setup) -> float:
    """Bytes a token that its backward pass needs from its forward pass, with those of its mix and norm."""
    return module.saved_bytes(setup, config.train.seq_len) + 8 * config.model.hidden_size


def _saved(config: Config, setup: Setup) -> float:
    """Bytes a token of a microbatch that wait for the backward pass."""
    cfg, mesh, compute = config.model, config.mesh, config.compute
    row = cfg.hidden_size * setup.dtype.itemsize
    sums = cfg.hidden_size if compute.saved_activations == "fp8" else row
    share = _SAVED_SHARE[compute.remat]
    inside = sum(share * _intermediates(module, config, setup) * count for module, count in stack_of(cfg))
    layer = 2 * sums + inside / cfg.num_hidden_layers
    # When offloading, one block or tick is in use and the next is on its way.
    if mesh.stage == 1 and compute.offload_activations:
        return 2 * (cfg.attn_res_block_size * layer + cfg.num_blocks * row)
    if mesh.stage == 1:
        return cfg.num_hidden_layers * layer + cfg.num_blocks**2 * row * (1 if compute.scan_layers else 0.5)
    plan, schedule = plan_stages(cfg, mesh.stage * mesh.interleave), Schedule(mesh, config.train.microbatches)
    tick = len(plan.template) * layer + (len(plan.segments) + 1) * cfg.num_blocks * row
    ticks = 2 if compute.offload_activations else schedule.ticks
    return ticks * tick + 4 * schedule.per_stage * mesh.stage * row


def _saved_by_mtp(config: Config, setup: Setup) -> float:
    """Bytes a token. It is never offloaded."""
    if not (inside := sum(_intermediates(module, config, setup) for module in _mtp_of(config))):
        return 0
    # The norms and the projection that join the two inputs; each sub-layer's input; and the head's norm.
    return 11 * config.model.hidden_size * setup.dtype.itemsize + _SAVED_SHARE[config.compute.remat] * inside


def _vision(config: Config, tokens: int, width: int) -> tuple[int, int]:
    """Bytes that images keep through a step, and those of a pass of the tower. A microbatch has `tokens`."""
    if not (cfg := config.model.vision):
        return 0, 0
    mesh, train, frames = config.mesh, config.train, cfg.init_pos_emb_time
    own, length = tokens * Schedule(mesh, train.microbatches).per_stage, train.seq_len // mesh.context
    spread = spread_of(Setup(mesh=mesh), own // length, length, frames, cfg.max_patches)
    merged, pixels = 4 * cfg.vt_hidden_size, frames * cfg.quad_size
    kept = pixels * (tokens * train.microbatches + own) + own * merged * width
    block = spread.size * (4 * merged + 8 * cfg.vt_intermediate_size + 24 * cfg.qkv_hidden_size) * width
    share = {"none": 1, "matmuls": 0.5, "full": 0}[config.compute.remat]
    saved = cfg.vt_num_hidden_layers * (share * block + spread.size * merged * width)
    sent = 2 * (own * frames + spread.largest) * (cfg.quad_size + merged * width)
    whole = 4 * vision_params(config.model)
    return kept + whole, int(2 * whole + saved + 2 * block + sent + 8 * own * merged)


def _microbatch_tokens(config: Config) -> int:
    rows = device_count(config.mesh, (*ROW_AXES, "context"))
    return config.train.batch_size * config.train.seq_len // rows // config.train.microbatches


def offloaded_bytes(config: Config, platform: str) -> int:
    """What one device keeps in its host's memory. `config.mesh.data` must be set."""
    compute, (weights, moments) = config.compute, stored_bytes(config)
    total = moments if compute.offload_optimizer else 0
    if compute.offload_activations:
        kept = dataclasses.replace(config, compute=dataclasses.replace(compute, offload_activations=False))
        total += int(_microbatch_tokens(config) * _saved(kept, Setup(compute, config.mesh, platform)))
    return total + objective_for(config).models_on_host * weights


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


def estimate_memory(config: Config, platform: str) -> dict[str, int]:
    """The weights and the optimiser are exact. `config.mesh.data` must be set."""
    cfg, mesh, train = config.model, config.mesh, config.train
    setup = Setup(config.compute, mesh, platform)
    tokens, width = _microbatch_tokens(config), setup.dtype.itemsize
    weights, moments = stored_bytes(config)
    rounded = (config.qat.start_step is not None) * weights  # Nearly all weights are routed experts'.
    copies = 1 + (Schedule(mesh, train.microbatches).rounds > 1) + (mesh.stage > 1)

    # The MTP layer follows the pipeline, and takes all of a stage's own microbatches at once.
    after = tokens * Schedule(mesh, train.microbatches).per_stage
    rows = tokens * mesh.context // train.seq_len
    sublayer = max(
        count * _intermediates(module, config, setup) + module.workspace_bytes(setup, rows, train.seq_len)
        for module, count in [(x, tokens) for x, _ in stack_of(cfg)] + [(x, after) for x in _mtp_of(config)]
    )
    head = cfg.vocab_size * (cfg.hidden_size * (8 + width) + 8 * min(tokens, 1024))
    bank = 3 * tokens * (cfg.num_blocks + 1) * cfg.hidden_size * width
    # Fitted to compiles of K3. Outside a pipeline it has many more traced sub-layers, whose buffers overlap.
    overlap = 0.8 if mesh.stage > 1 else 1.4
    images, tower = _vision(config, tokens, width)
    memory = {
        "weights": weights,
        "optimizer": 0 if config.compute.offload_optimizer else moments,
        "gradients": copies * weights,
        "activations": int(tokens * _saved(config, setup) + after * _saved_by_mtp(config, setup)) + images,
        "workspace": int(overlap * (weights + bank + max(sublayer, head, tower))) + rounded,
    }
    if objective_for(config).samples:
        # A teacher or the reference, the copy that decodes, and the caches. They and the update take turns.
        sampling = weights + weights * width // 4 + cache_bytes(config, setup.dtype)
        update = memory["gradients"] + memory["activations"] + memory["workspace"]
        memory["sampling"] = max(sampling - update, 0)
    return memory
