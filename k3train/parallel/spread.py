"""Shares out work that only some tokens bring, such as the patches of images, evenly over the devices.

The units of all the rows form one queue. Each pass takes as many whole items from its head as fit in the
devices' buffers, cuts them into equal shares, and sends the results back to their tokens. So the time depends
on how many units there are, not on which rows hold them, and no batch can overflow a buffer.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.mesh import AXES, active, device_count
from k3train.parallel.exchange import Slices, emulated_ragged_all_to_all, packed_slices

_NEVER = 2**31 - 1
# One item may be cut among this many devices, and one more. Each of them needs all the others' keys.
_MOST_PIECES = 4
# Replicas are joined by slow links, so each has a queue of its own.
_AXES = AXES[1:]


@dataclasses.dataclass(frozen=True)
class Spread:
    mesh: MeshConfig
    platform: str
    share: int
    """The units that one device takes in one pass."""
    largest: int
    """The most units that an item may have."""
    block: int
    """It divides `share`, and what `with_neighbours` adds."""

    @classmethod
    def of(cls, mesh: MeshConfig, platform: str, tokens: int, largest: int) -> "Spread":
        """For a device that holds `tokens`. A smaller share would round off less, and run less well."""
        share = max(-(-largest // min(device_count(mesh, _AXES), _MOST_PIECES)), min(tokens // 4, 1024))
        block = min(128, max(16, 1 << (largest - 1).bit_length()), 1 << max(share.bit_length() - 2, 0))
        return cls(mesh, platform, share + -share % block, largest, block)

    @property
    def axes(self) -> tuple[str, ...]:
        return active(self.mesh, _AXES)

    @property
    def devices(self) -> int:
        return device_count(self.mesh, _AXES)

    @property
    def reach(self) -> int:
        """How far an item can extend past either end of a share."""
        return min(self.largest + -self.largest % self.block, (self.devices - 1) * self.share)

    def rank(self) -> Array | int:
        return jax.lax.axis_index(self.axes) if self.axes else 0

    def with_neighbours(self, x: Array) -> Array:
        """A share, between the `reach` units on each side of it, which are zeros at the queue's ends."""
        parts = [x]
        for hop, covered in enumerate(range(0, self.reach, self.share), 1):
            size = min(self.share, self.reach - covered)
            onward = [(rank, rank + hop) for rank in range(self.devices - hop)]
            before = jax.lax.ppermute(x[-size:], self.axes, onward)
            parts = [before, *parts, jax.lax.ppermute(x[:size], self.axes, [pair[::-1] for pair in onward])]
        return jnp.concatenate(parts)

    def move(self, x: Array, slices: Slices, size: int) -> Array:
        op = emulated_ragged_all_to_all if self.platform == "cpu" else jax.lax.ragged_all_to_all
        return op(x, jnp.zeros((size, *x.shape[1:]), x.dtype), *slices, axis_name=self.axes)


class Queue(NamedTuple):
    """This device's units in their order, and then filler."""

    slots_N: Array
    """Where each is in the flattened `[B, T, slots a token]`."""
    places_N: Array
    """Where each is in the whole queue."""
    ends_N: Array
    """Where its item ends there."""
    total: Array


def line_up(spread: Spread, units_BT: Array, left_BT: Array, slots: int) -> Queue:
    """Each token has up to `slots` units, and its item has `left` from the token's first one on."""
    pieces, own_B = spread.mesh.context, units_BT.sum(1)
    counts = jax.lax.all_gather(own_B, spread.axes) if spread.axes else own_B
    # A row's pieces follow each other, so that an item which lies in two of them stays in one stretch.
    counts = counts.reshape(-1, pieces, len(own_B)).swapaxes(1, 2)
    starts = counts.ravel().cumsum().reshape(counts.shape) - counts
    first_B = starts[spread.rank() // pieces, :, spread.rank() % pieces]
    first_BT = first_B[:, None] + units_BT.cumsum(1) - units_BT
    size = units_BT.size * slots
    (slots_N,) = jnp.nonzero((jnp.arange(slots) < units_BT[..., None]).ravel(), size=size, fill_value=size)
    places_N, ends_N = (
        jnp.where(slots_N < size, x_BT.ravel()[slots_N // slots] + offset, _NEVER)
        for x_BT, offset in ((first_BT, slots_N % slots), (first_BT + left_BT, 0))
    )
    return Queue(slots_N, places_N, ends_N, counts.sum())


def _take(x: Array, index: Array, fill: int = 0) -> Array:
    return x.at[index].get(mode="fill", fill_value=fill)


def _for_each_pass(spread: Spread, queue: Queue, update: Callable, carry: Any) -> tuple[Any, Array]:
    """Folds `update(carry, slots, offsets, ends)` of this device's units over the passes, and counts them."""
    room, filler = spread.devices * spread.share, len(queue.slots_N)
    sent = jnp.arange(min(room, max(filler, spread.share)))

    def anywhere(x: Array, axes: tuple[str, ...]) -> Array:
        return jax.lax.pmax(x, axes) if axes else x

    def one_pass(state: tuple) -> tuple:
        _, start, passes, carry = state
        fitting = jnp.searchsorted(queue.ends_N, start + room, "right")
        stop = anywhere(jnp.where(fitting > 0, queue.ends_N[fitting - 1], 0), spread.axes).clip(start)
        at = jnp.searchsorted(queue.places_N, start) + sent
        at = jnp.where(_take(queue.places_N, at, _NEVER) < stop, at, filler)
        offsets = _take(queue.places_N - start, at, room)
        carry = update(carry, _take(queue.slots_N, at, filler), offsets, _take(queue.ends_N, at))
        return anywhere((queue.total - stop) * (stop > start), replicas), stop, passes + 1, carry

    # Replicas take the same number of passes, since an accelerator's collectives may need them in step.
    replicas, zero = active(spread.mesh, ("replica",)), jnp.zeros((), jnp.int32)
    with jax.named_scope("trips=0"):  # FLOPs and traffic are counted for a batch of text.
        start = anywhere(queue.total, replicas), zero, zero, carry
        *_, passes, carry = jax.lax.while_loop(lambda state: state[0] > 0, one_pass, start)
    return carry, passes


def _on_shares(spread: Spread, work: Callable[..., Array], offsets_S: Array, *units: Array) -> Array:
    """`work(*units)` of this device's share of a pass. Returns the results for the units that it gave."""
    if not spread.axes:
        return work(*units)
    share, sizes_R = spread.share, jnp.bincount(offsets_S // spread.share, length=spread.devices)
    there, back = packed_slices(jax.lax.all_gather(sizes_R, spread.axes), jnp.asarray(spread.rank()))
    # Units arrive by sender, which with several rows and `context` is not the queue's order.
    order = share - spread.move((share - offsets_S % share)[:, None], there, share)[:, 0]
    arrived = (spread.move(x, there, share) for x in units)
    results = work(*(jnp.zeros_like(x).at[order].set(x, mode="drop") for x in arrived))
    return spread.move(_take(results, order), back, len(offsets_S))


class Job(NamedTuple):
    spread: Spread
    work: Callable[..., Array]
    """`(weights, values, labels, slots, item ids) -> results`, for a share. Filler is all zeros."""
    width: int
    """Of one result."""


def _pass(job: Job, learned: tuple, fixed: tuple, slots: Array, offsets: Array, ends: Array) -> Array:
    (weights, floats), (integers, labels) = learned, fixed
    values = integers if floats is None else floats
    token, slot = jnp.divmod(slots, len(values) // len(labels))

    def work(values: Array, tags: Array) -> Array:
        return job.work(weights, values, tags[:, :-2], tags[:, -2], tags[:, -1])

    tags = jnp.column_stack([_take(labels, token), slot, ends])
    return _on_shares(job.spread, work, offsets, _take(values, slots), tags).astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sums(job: Job, learned: tuple, fixed: tuple, queue: Queue) -> tuple[Array, Array]:
    tokens = len(fixed[1])

    def add(sums: Array, slots: Array, *rest: Array) -> Array:
        token = slots // (len(queue.slots_N) // tokens)
        return sums.at[token].add(_pass(job, learned, fixed, slots, *rest), mode="drop")

    return _for_each_pass(job.spread, queue, add, jnp.zeros((tokens, job.width), jnp.float32))


def _sums_backward(job: Job, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """Each pass is run again, so only one pass's activations ever exist."""
    (learned, fixed, queue), d_sums = saved, cotangents[0]

    def add(total: tuple, slots: Array, *rest: Array) -> tuple:
        _, pull_back = jax.vjp(lambda learned: _pass(job, learned, fixed, slots, *rest), learned)
        (found,) = pull_back(_take(d_sums, slots // (len(queue.slots_N) // len(d_sums))))
        return jax.tree.map(jnp.add, total, found)

    return _for_each_pass(job.spread, queue, add, jax.tree.map(jnp.zeros_like, learned))[0], None, None


_sums.defvjp(lambda job, *inputs: (_sums(job, *inputs), inputs), _sums_backward)


def sums_by_token(job: Job, weights: Any, values: Array, labels: Array, queue: Queue) -> tuple[Array, Array]:
    """The sum of each token's results, and the number of passes.

    `values` has a row for each slot, and `labels` a row of integers for each token.
    """
    floats, integers = (values, None) if jnp.issubdtype(values.dtype, jnp.floating) else (None, values)
    return _sums(job, (weights, floats), (integers, labels), queue)
