"""Sorts rows by expert into whole tiles.

`rows // tile + experts` tiles hold any routing, so shapes are static and no row is dropped.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """Where each row sits among the tiles' slots. An index past the end means "none"."""

    slot_SK: Array
    row_of_slot_NT: Array
    expert_N: Array
    used: Array
    """Tiles from this one on are empty."""
    counted: float = dataclasses.field(default=1.0, metadata={"static": True})
    """The share of the tiles that costs count: those of the mean load, with the most padding."""
    tiling: int = dataclasses.field(default=0, metadata={"static": True})
    """How Triton's kernels cut a tile into blocks."""

    @property
    def token_of_slot_NT(self) -> Array:
        return self.row_of_slot_NT // self.slot_SK.shape[1]


def tile_size(rows: int, experts: int) -> int:
    """An eighth of the mean group, so that padding adds about 6%; more of a small one, to feed a matmul."""
    mean = max(rows // experts, 1)
    size = max(mean // 8, min(mean // 4, 128), min(mean, 64), 8)
    return min(1 << (size.bit_length() - 1), 256)


def most_tiles(rows: int, experts: int, tile: int) -> int:
    return (rows + min(rows, experts) * (tile - 1)) // tile


def number_by_expert(experts_SK: Array, experts: int) -> tuple[Array, Array]:
    """How many earlier rows have each row's expert, and each expert's total: the core of a counting sort.

    Rows are the entries of `experts_SK`, in order. A comparison sort takes far longer to compile for TPUs.
    """
    counts_SE = (experts_SK[..., None] == jnp.arange(experts)).sum(1, dtype=jnp.int32)
    earlier_SK = jnp.take_along_axis(jnp.cumsum(counts_SE, 0) - counts_SE, experts_SK, axis=1, mode="clip")
    twins_SKK = (experts_SK[..., None] == experts_SK[:, None]) & jnp.tri(
        experts_SK.shape[1], k=-1, dtype=bool
    )
    return earlier_SK + twins_SKK.sum(-1, dtype=jnp.int32), counts_SE.sum(0)


def row_at(places_SK: Array, length: int) -> Array:
    """Inverts a placement of rows. A place that no row takes gets the number of rows."""
    rows = jnp.arange(places_SK.size, dtype=jnp.int32)
    return jnp.full(length, len(rows), jnp.int32).at[places_SK.ravel()].set(rows, mode="drop")


def sort_into_tiles(experts_SK: Array, experts: int, tile: int) -> Tiles:
    """Rows with the id `experts` belong to no one and get no slot."""
    count = most_tiles(experts_SK.size, experts, tile)
    number_SK, sizes = number_by_expert(experts_SK, experts)
    needed = -(-sizes // tile)
    ends = jnp.cumsum(needed)
    slot_SK = jnp.where(experts_SK < experts, (ends - needed)[experts_SK] * tile + number_SK, count * tile)
    return Tiles(
        slot_SK=slot_SK,
        row_of_slot_NT=row_at(slot_SK, count * tile).reshape(count, tile),
        expert_N=jnp.minimum((ends <= jnp.arange(count)[:, None]).sum(-1), experts - 1),
        used=ends[-1],
    )


def take_rows(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.custom_vjp
def move_rows(x: Array, source: Array, copies: Array) -> Array:
    """`x[source]`, zero where `source` is past the end.

    `copies[i]` lists where row `i` lands, which makes the gradient a gather too, not a slow scatter.
    """
    return take_rows(x, source)


def _move_rows_backward(copies: Array, d_moved: Array) -> tuple[Array, None, None]:
    gathered = take_rows(d_moved.reshape(-1, d_moved.shape[-1]), copies)
    return gathered.sum(1, dtype=jnp.float32).astype(d_moved.dtype), None, None


move_rows.defvjp(lambda x, source, copies: (take_rows(x, source), copies), _move_rows_backward)
