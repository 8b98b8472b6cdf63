"""One device's memory by kind, estimated from shapes."""

import dataclasses
import functools
import math

from flax import nnx

from k3train.config.execution import MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.mesh import ROW_AXES, device_count
from k3train.core.params import variables
from k3train.execution.images import spread_of
from k3train.execution.model import Model
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup
from k3train.parallel.moonep import most_loans
from k3train.parallel.pipeline import Schedule
from k3train.planning.counts import vision_params

_SAVED_SHARE = {"none": 1, "matmuls": 0.3, "full": 0}


@functools.cache
def _stored(cfg: ModelConfig, mesh: MeshConfig, optimizer: str) -> tuple[int, int]:
    """Bytes of one device's shards: of the weights, and of the optimiser's state."""
    weights = moments = 0
    for node in variables(Model(cfg)).values():
        shape = node.get_value().shape
        if not isinstance(node, nnx.Param):
            weights += 4 * math.prod(shape)
            continue
        shards = device_count(mesh, sum(node.spec.placement(mesh, len(shape)), ()))
        size = 4 * math.prod(shape) // shards
        weights += size
        moments += size if node.spec.matrix and optimizer == "muon" else 2 * size
    return weights, moments


def _mtp_kinds(config: Config) -> tuple[str, ...]:
    """The MTP layer's sub-layers, if it runs."""
    if not (config.model.mtp_layers and (config.train.mtp_weight or config.model.draft)):
        return ()
    return "mla", "moe" if config.model.layers_of("moe") else "dense"


def _intermediates(config: Config, width: int) -> dict[str, float]:
    """Bytes a token that the backward pass of one sub-layer of each kind needs from its forward pass."""
    cfg, mesh = config.model, config.mesh
    kda, mla = cfg.kda_num_heads * cfg.kda_head_dim, cfg.num_attention_heads * cfg.v_head_dim
    queries = cfg.num_attention_heads * (cfg.qk_nope_head_dim + cfg.qk_rope_head_dim)
    pairs = cfg.num_experts_per_token
    if mesh.dispatch == "plain":
        pairs = mesh.expert * min(pairs, cfg.num_experts // mesh.expert)
    pair = 3 * cfg.routed_expert_hidden_size + 4 * cfg.moe_intermediate_size
    own = {
        "kda": kda * (64 + 8 * width),
        "mla": queries * (4 + width) + mla * (8 + 3 * width),
        "dense": 4 * cfg.intermediate_size * width,
        "moe": (1.1 * pairs * pair + 4 * cfg.num_shared_experts * cfg.moe_intermediate_size) * width,
    }
    used = {kind for layer in (*cfg.layers, _mtp_kinds(config)) for kind in layer}
    return {kind: size + 8 * cfg.hidden_size for kind, size in own.items() if kind in used}


def _saved(config: Config, width: int) -> float:
    """Bytes a token of a microbatch that wait for the backward pass."""
    cfg, mesh, compute = config.model, config.mesh, config.compute
    row = cfg.hidden_size * width
    sums = cfg.hidden_size if compute.saved_activations == "fp8" else row
    share = _SAVED_SHARE[compute.remat]
    inside = sum(
        share * size * len(cfg.layers_of(kind)) for kind, size in _intermediates(config, width).items()
    )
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


def _saved_by_mtp(config: Config, width: int) -> float:
    """Bytes a token. It is never offloaded."""
    if not (kinds := _mtp_kinds(config)):
        return 0
    inside = sum(_intermediates(config, width)[kind] for kind in kinds)
    # The norms and the projection that join the two inputs; each sub-layer's input; and the head's norm.
    return 11 * config.model.hidden_size * width + _SAVED_SHARE[config.compute.remat] * inside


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
    compute, mesh = config.compute, dataclasses.replace(config.mesh, interleave=1)
    weights, moments = _stored(config.model, mesh, config.optimizer.name)
    total = moments if compute.offload_optimizer else 0
    if compute.offload_activations:
        kept = dataclasses.replace(config, compute=dataclasses.replace(compute, offload_activations=False))
        width = Setup(compute, platform=platform).dtype.itemsize
        total += int(_microbatch_tokens(config) * _saved(kept, width))
    if config.objective == "distill" and config.distill.keep_on_host:  # Each as large as the student.
        total += len({teacher.path for teacher in config.distill.teachers}) * weights
    return total


def cache_bytes(config: Config, width: int) -> int:
    """One device's share of the rows that decode together, and of the prefix cache."""
    cfg, rl, devices = config.model, config.rl, device_count(config.mesh)
    state = 4 * cfg.kda_head_dim + 3 * (cfg.short_conv_kernel_size - 1) * width
    row = len(cfg.layers_of("kda")) * cfg.kda_num_heads * cfg.kda_head_dim * state
    token = len(cfg.layers_of("mla")) * (cfg.kv_lora_rank + cfg.qk_rope_head_dim) * width
    rows, blocks = (-(-count // devices) for count in (rl.rows or config.train.batch_size, rl.cache_blocks))
    return rows * (row + config.train.seq_len * token) + blocks * (row + rl.cache_block * token)


def estimate_memory(config: Config, platform: str) -> dict[str, int]:
    """The weights and the optimiser are exact. `config.mesh.data` must be set."""
    cfg, mesh, train = config.model, config.mesh, config.train
    width = Setup(config.compute, platform=platform).dtype.itemsize
    tokens = _microbatch_tokens(config)
    weights, moments = _stored(cfg, dataclasses.replace(mesh, interleave=1), config.optimizer.name)
    rounded = (config.qat.start_step is not None) * weights  # Nearly all weights are routed experts'.
    copies = 1 + (Schedule(mesh, train.microbatches).rounds > 1) + (mesh.stage > 1)

    own = cfg.num_experts // mesh.expert
    held = (
        2 * own + most_loans(own, mesh.expert) / 3 if mesh.expert > 1 and mesh.dispatch == "moonep" else own
    )
    expert = 3 * cfg.routed_expert_hidden_size * cfg.moe_intermediate_size
    whole = {
        "moe": held * expert * (4 + width),
        "dense": 3 * cfg.intermediate_size * cfg.hidden_size * (4 + width),
    }
    if mesh.context > 1:  # Every shard's KDA summary, with its scan and gradient; and MLA's whole latent.
        rows = tokens * mesh.context // train.seq_len
        whole["kda"] = 4 * rows * mesh.context * cfg.kda_num_heads * 2 * cfg.kda_head_dim**2 * 4
        whole["mla"] = 3 * rows * train.seq_len * (cfg.kv_lora_rank + cfg.qk_rope_head_dim) * width
    # The MTP layer follows the pipeline, and takes all of a stage's own microbatches at once.
    after = tokens * Schedule(mesh, train.microbatches).per_stage
    sublayer = max(
        (after if kind in _mtp_kinds(config) else tokens) * size + whole.get(kind, 0)
        for kind, size in _intermediates(config, width).items()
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
        "activations": int(tokens * _saved(config, width) + after * _saved_by_mtp(config, width)) + images,
        "workspace": int(overlap * (weights + bank + max(sublayer, head, tower))) + rounded,
    }
    if config.samples:
        # A teacher or the reference, the copy that decodes, and the caches. They and the update take turns.
        sampling = weights + weights * width // 4 + cache_bytes(config, width)
        update = memory["gradients"] + memory["activations"] + memory["workspace"]
        memory["sampling"] = max(sampling - update, 0)
    return memory
