"""The pure training step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from k3train.core.mesh import BATCH, STORAGE_AXES, active
from k3train.core.params import fill, map_params, partition_specs, specs, unfrozen, values, with_frozen
from k3train.core.stats import Stats, Sum, all_reduce, is_loss, unwrap
from k3train.data.batch import Batch
from k3train.errors import InputError
from k3train.execution.model import Model, on_shards
from k3train.objectives.base import Objective
from k3train.objectives.batches import accumulate
from k3train.optim.recipe import Arrays, build_optimizer, next_biases, qk_clip
from k3train.parallel.weights import sum_over_copies, wire_type
from k3train.trainer.state import TrainState


def _loss(objective: Objective, counts: Arrays, model: Model, rows: Batch) -> tuple[Array, Stats]:
    """What one device's microbatch adds to the loss. `counts` are the whole batch's."""
    (found, stats), total = objective.values(model, rows), jnp.zeros(())
    if hasattr(rows, "pixels") and objective.trains("vision.") and "vision.quads" not in stats:
        raise InputError("objective: values() must use model.embed_images, and return its statistics too")
    for name in list(filter(is_loss, stats)):
        part = stats[name].value.sum() / jnp.maximum(counts["tokens"], 1)
        stats[f"terms.{name}"], total = Sum(part), total + part
    for name, (weights_BT, scale) in objective.terms(rows, model.setup.mesh).items():
        if name not in found or jnp.shape(found[name]) != weights_BT.shape:
            raise InputError(f"objective: values() must give {name!r}, in the shape of that term's weights")
        part = jnp.sum(found[name] * weights_BT) / jnp.where(counts[name] == 0, 1, counts[name])
        stats[f"terms.{name}"], total = Sum(part), total + scale * part if scale else total
    return total, stats


def _narrowed(model: Model) -> Model:
    """Routed experts that never travel are rounded once a step, and their gradients as if they did travel."""
    mesh, dtype = model.setup.mesh, model.setup.dtype
    if active(mesh, STORAGE_AXES):
        return model
    return map_params(lambda spec, x: x.astype(wire_type(spec, mesh, dtype)) if spec.mx_axis else x, model)


def gradients(objective: Objective, model: Model, batch: Batch) -> tuple[Arrays, Arrays]:
    """The gradient of the objective, and the batch's statistics. Terms other than `loss` are `terms.NAME`.

    Each device differentiates its own loss. Collectives transpose to collectives, so each shard gets the
    gradient of all devices' losses, and only copies of a weight remain to be summed.
    """
    mesh = model.setup.mesh

    def local(model: Model, batch: Batch) -> tuple[Arrays, Arrays]:
        # Weights are quantised, sent to their stages and perhaps gathered once a step, and come back once.
        def arrange(trained: Model) -> tuple[Model, Model]:
            return unfrozen(whole := with_frozen(trained, model).arranged()), whole

        working, to_stored, whole = jax.vjp(arrange, unfrozen(model), has_aux=True)
        # Counted first, so that a microbatch or a device with fewer targets weighs less.
        counts = {name: Sum(term.weights_BT.sum()) for name, term in objective.terms(batch, mesh).items()}
        if "loss" not in counts or counts.keys() & {"step", "tokens", "lr", "grad_norm"}:
            raise InputError("objective: terms() must have 'loss', and no step, tokens, lr or grad_norm")
        counts["tokens"] = Sum((batch.segment_ids != 0).sum())
        counts = unwrap(all_reduce(counts, active(mesh, ("replica", "data", "expert", "context"))))

        def loss(trained: Model, rows: Batch) -> tuple[Array, Stats]:
            return _loss(objective, counts, with_frozen(trained, whole), rows)

        working = _narrowed(working)

        def microbatch(rows: Batch) -> Any:
            found, stats = jax.grad(loss, has_aux=True)(working, rows)
            # Gradients add up over microbatches as statistics do.
            return Sum(jax.tree.map(lambda x: x.astype(jnp.float32), found)), stats

        total, stats = accumulate(microbatch, model, batch)
        stats = unwrap(all_reduce(stats, active(mesh)))
        stats |= {"loss": stats.pop("terms.loss"), "targets": counts["loss"], "tokens": counts["tokens"]}
        found = values(sum_over_copies(to_stored(total.value)[0], mesh, model.setup.dtype), nnx.Param)
        return {path: found[path] for path in paths}, stats

    stored, paths = partition_specs(model, mesh), [path for path, x in specs(model).items() if not x.frozen]
    results = {path: stored[path] for path in paths}, jax.sharding.PartitionSpec()
    return on_shards(local, model, (BATCH,), results)(model, batch)


def batch_hash(batch: Batch) -> Array:
    """64 bits that depend on every token and its place, as a sum, so that the mesh does not matter."""
    place = jnp.arange(batch.inputs.size, dtype=jnp.uint32).reshape(batch.inputs.shape)
    halves = []
    for seed in (0x9E3779B9, 0x7F4A7C15):
        x = place
        for tokens in (jnp.uint32(seed), batch.inputs, batch.targets):
            x = (x ^ tokens.astype(jnp.uint32)) * jnp.uint32(0x85EBCA6B)
            x = (x ^ (x >> 15)) * jnp.uint32(0xC2B2AE35)
            x ^= x >> 16
        halves.append(x.sum())
    return jnp.stack(halves)


def train_step(
    objective: Objective, model: Model, state: TrainState, batch: Batch, learning_rate: Array
) -> tuple[TrainState, Arrays]:
    """One update of `state`, and what the host logs about it. `model` gives the structure only."""
    cfg = objective.config.optimizer
    grads, stats = gradients(objective, fill(model, state.params | state.biases), batch)
    param_specs, grads, old_params, old_biases = (
        objective.trained(model, x) for x in (specs(model), grads, state.params, state.biases)
    )
    squares = {path: jnp.square(x).sum(range(-len(param_specs[path].shape), 0)) for path, x in grads.items()}
    norm = jnp.sqrt(sum(x.sum() for x in squares.values()))
    if cfg.clip_norm is not None:
        grads = {path: x * (cfg.clip_norm / jnp.maximum(norm, cfg.clip_norm)) for path, x in grads.items()}

    optimizer = build_optimizer(cfg, param_specs, learning_rate, model.setup.dtype)
    moments = state.optimizer
    if model.setup.compute.offload_optimizer:
        moments = jax.device_put(moments, jax.memory.Space.Device)
    updates, new_moments = optimizer.update(grads, moments, old_params)
    params = optax.apply_updates(old_params, updates)
    if cfg.qk_clip is not None:
        params = qk_clip(params, param_specs, stats, cfg.qk_clip)
    # Else weight decay would wear the tower away in a run, or a stage, that has only text.
    for path in (path for path in params if path.startswith("vision.")):
        params[path] = jnp.where(stats.get("vision.quads", 0) > 0, params[path], old_params[path])
    biases = next_biases(cfg, old_biases, stats, model.cfg.num_experts_per_token)

    finite = jnp.isfinite(stats["loss"]) & jnp.isfinite(norm)
    taken = finite & objective.has_signal(stats)
    params, biases, moments = jax.tree.map(
        lambda new, old: jnp.where(taken, new, old),
        (params, biases, new_moments),
        (old_params, old_biases, moments),
    )
    state = TrainState(
        state.params | params, state.biases | biases, moments, state.rng, state.skipped + ~finite
    )

    report = {name: x for name, x in stats.items() if not name.endswith(".histogram")}
    report |= {"grad_norm": norm, "finite": finite, "skipped": state.skipped, "batch_hash": batch_hash(batch)}
    report |= {f"{path}_range": x.max(-1) - x.min(-1) for path, x in state.biases.items()}
    for kind in model.stack:
        own = [x for path, x in squares.items() if path.startswith(f"stack.{kind}.")]
        report[f"stack.{kind}.grad_norm"] = jnp.sqrt(sum(own, jnp.zeros(len(model.cfg.layers_of(kind)))))
    return state, report
