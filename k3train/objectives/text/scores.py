"""The evaluation step: sums of the next-token loss, by context size and by row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.mesh import BATCH, ROW_AXES, active
from k3train.core.stats import Stats, Sum, all_reduce, unwrap
from k3train.data.batch import Batch
from k3train.execution.model import Model, on_shards
from k3train.objectives.batches import accumulate
from k3train.ops.blocks import join_blocks, split_blocks
from k3train.parallel.context import first_position, whole_row

_FIRST_BUCKET = 8
_ARGMAX_AT_ONCE = 1024


def bucket_ends(length: int) -> list[int]:
    """The longest context in each bucket, for rows of `length`: 8, 16, 32 and so on."""
    return [_FIRST_BUCKET << doubling for doubling in range(((length - 1) // _FIRST_BUCKET).bit_length() + 1)]


def _context_sizes(segment_ids_BT: Array, mesh: MeshConfig) -> Array:
    """How many tokens each prediction sees: those of its segment up to its own input."""
    length, row_BT = segment_ids_BT.shape[1], whole_row(segment_ids_BT, mesh)
    place_T = jnp.arange(row_BT.shape[1])
    start_BT = jax.lax.cummax(jnp.where(row_BT != jnp.roll(row_BT, 1, axis=1), place_T, 0), axis=1)
    return jax.lax.dynamic_slice_in_dim(place_T + 1 - start_BT, first_position(length, mesh), length, axis=1)


def _likeliest(model: Model, features_BTD: Array, among: int) -> Array:
    rows, length, width = features_BTD.shape
    blocks = split_blocks(features_BTD.reshape(-1, width), min(rows * length, _ARGMAX_AT_ONCE))
    chosen = jax.lax.map(lambda block: model.logits(block[None])[0, :, :among].argmax(-1), blocks)
    return join_blocks(chosen, rows * length).reshape(rows, length)


def _answers(rows: Batch, missed_BT: Array, mesh: MeshConfig) -> Stats:
    """An answer is a run of targets with a weight. It is counted where it starts and first goes wrong."""
    length = missed_BT.shape[1]
    counted_BS, missed_BS = whole_row(rows.weights > 0, mesh), whole_row(missed_BT, mesh)

    def before(x_BS: Array) -> Array:
        return jnp.pad(x_BS, [(0, 0), (1, 0)])[:, :-1]

    def latest(happens_BS: Array) -> Array:
        return jax.lax.cummax(happens_BS * jnp.arange(1, happens_BS.shape[1] + 1), axis=1)

    starts_BS = counted_BS & ~before(counted_BS)
    found = {"answers": starts_BS, "wrong": missed_BS & (before(latest(missed_BS)) < latest(starts_BS))}
    first = first_position(length, mesh)
    return {name: Sum(jax.lax.dynamic_slice_in_dim(x, first, length, 1).sum()) for name, x in found.items()}


def _score_rows(
    model: Model,
    rows: Batch,
    numbers_B: Array,
    batch_size: int,
    token_bytes_V: Array,
    greedy_among: int | None,
) -> Stats:
    """Sums over the targets that have a weight.

    `loss`, `targets` and `bytes` are by bucket of context size. `row_loss` is by row of the whole batch, and
    so is `row_misses`: the targets that are not the likeliest of the first `greedy_among` ids, if given.
    With it come the counts of `answers`, and of those that are `wrong`.
    """
    mesh, counted_BT = model.setup.mesh, rows.weights > 0
    features_BTD, _ = model.features(rows.inputs, rows.segment_ids, embedded_BTD=model.embed_images(rows)[0])
    loss_BT = jnp.where(counted_BT, -model.log_probs(features_BTD, rows.targets) * rows.weights, 0)

    ends = bucket_ends(rows.inputs.shape[1] * mesh.context)
    above, most = (np.array(bounds, np.int32)[:, None, None] for bounds in ([0, *ends[:-1]], ends))
    sizes_BT = _context_sizes(rows.segment_ids, mesh)
    inside = counted_BT & (above < sizes_BT) & (sizes_BT <= most)

    def by_bucket(x_BT: Array) -> Sum:
        return Sum(jnp.where(inside, x_BT, 0).sum((1, 2)))

    def by_row(x_BT: Array) -> Sum:
        return Sum(jnp.zeros(batch_size, x_BT.dtype).at[numbers_B].add(x_BT.sum(1)))

    sums: Stats = {
        "loss": by_bucket(loss_BT),
        "targets": by_bucket(jnp.ones_like(rows.targets)),
        "bytes": by_bucket(token_bytes_V[rows.targets].astype(jnp.float32)),
        "row_loss": by_row(loss_BT),
    }
    if greedy_among is not None:
        missed_BT = counted_BT & (_likeliest(model, features_BTD, greedy_among) != rows.targets)
        sums |= {"row_misses": by_row(missed_BT.astype(jnp.int32)), **_answers(rows, missed_BT, mesh)}
    return sums


@functools.partial(jax.jit, static_argnums=3)
def eval_step(model: Model, batch: Batch, token_bytes: Array, greedy_among: int | None) -> dict[str, Array]:
    """The whole batch's sums, as `_score_rows` names them."""
    size = len(batch.inputs)

    def local(model: Model, batch: Batch) -> dict[str, Array]:
        working, own = model.arranged(), len(batch.inputs)

        def microbatch(part: tuple[Batch, Array]) -> Stats:
            return _score_rows(working, *part, size, token_bytes, greedy_among)

        numbered = batch, jax.lax.axis_index(ROW_AXES) * own + jnp.arange(own)
        return unwrap(all_reduce(accumulate(microbatch, model, numbered), active(model.setup.mesh)))

    return on_shards(local, model, (BATCH,), jax.sharding.PartitionSpec())(model, batch)
