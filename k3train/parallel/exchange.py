"""All-to-all exchanges. Rows move between expert ranks by `ragged_all_to_all`, or on CPU its emulation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.buffers import zeros_with


class Slices(NamedTuple):
    """For each rank: where its slice starts here, its size, where it lands, and what that rank sends."""

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array
    recv_sizes: Array


def packed_slices(sizes_RR: Array, rank: Array) -> tuple[Slices, Slices]:
    """There and back, for `sizes[source, destination]` rows, with no gaps in either buffer."""

    def one_way(sizes_RR: Array) -> Slices:
        sent, received = sizes_RR[rank], sizes_RR[:, rank]
        return Slices(jnp.cumsum(sent) - sent, sent, (jnp.cumsum(sizes_RR, 0) - sizes_RR)[rank], received)

    return one_way(sizes_RR), one_way(sizes_RR.T)


def all_to_all(x: Array, axes: str | tuple[str, ...], split: int, concat: int, groups: Any = None) -> Array:
    # XLA:CPU cuts the operand into slices, and fails if it then simplifies them to different layouts.
    x = jax.lax.optimization_barrier(x)
    return jax.lax.all_to_all(x, axes, split, concat, axis_index_groups=groups, tiled=True)


def emulated_ragged_all_to_all(
    operand: Array,
    output: Array,
    input_offsets: Array,
    send_sizes: Array,
    output_offsets: Array,
    recv_sizes: Array,
    *,
    axis_name: str | tuple[str, ...],
) -> Array:
    """`jax.lax.ragged_all_to_all` from a padded `all_to_all`, for CPUs, which lack it.

    Gradients that are sent back overwrite, so some are lost when send slices overlap. To make that plain,
    here overlapping slices turn every rank's result into NaN.
    """

    row = jnp.arange(min(len(operand), len(output)))
    source = jnp.where(row < send_sizes[:, None], input_offsets[:, None] + row, len(operand))
    arrived = all_to_all(operand.at[source].get(mode="fill", fill_value=0), axis_name, 0, 0)
    place_SM = jnp.arange(len(output)) - all_to_all(output_offsets, axis_name, 0, 0)[:, None]
    covers_SM = (place_SM >= 0) & (place_SM < recv_sizes[:, None])
    written = covers_SM.any(0).reshape(-1, *[1] * (output.ndim - 1))
    result = jnp.where(written, arrived[covers_SM.argmax(0), (place_SM * covers_SM).sum(0)], output)
    reads = jnp.zeros(len(operand), jnp.int32).at[source].add(1, mode="drop")
    return result * jnp.where(jax.lax.pmax(reads.max(), axis_name) > 1, jnp.nan, 1).astype(result.dtype)


def _ragged_all_to_all(operand: Array, output: Array, slices: Slices, platform: str) -> Array:
    op = emulated_ragged_all_to_all if platform == "cpu" else jax.lax.ragged_all_to_all
    return op(operand, output, *slices, axis_name="expert")


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def exchange(rows: Array, slices: tuple[Slices, Slices], sizes: tuple[int, int], platform: str) -> Array:
    """Sends `rows` by `slices[0]`; gradients return by `slices[1]`. `sizes` are the two buffers' lengths.

    Rows that no rank writes are zero.
    """
    rows, buffer = zeros_with(rows, (sizes[1], *rows.shape[1:]), rows.dtype)
    return _ragged_all_to_all(rows, buffer, slices[0], platform)


exchange.defvjp(
    lambda rows, slices, *rest: (exchange(rows, slices, *rest), slices),
    lambda sizes, platform, slices, gradient: (exchange(gradient, slices[::-1], sizes[::-1], platform), None),
)
