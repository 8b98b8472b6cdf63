"""Shares out work that only some tokens bring, such as the patches of images, evenly over the devices.

The units of all the rows form one queue, which is cut between items into an equal share for each device. A
device works through its share in passes of fixed sizes, and sends the results back to their tokens. So the
time depends on how many units there are, not on which rows hold them, and no batch can overflow a buffer.

Units travel in two hops, by way of the device that their place in the queue names, modulo the devices. Each
device then sends every other equally many, so no exchange is ragged. A pass holds no collective, so devices
may take different numbers of them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.mesh import active, device_count
from k3train.ops.blocks import with_trips
from k3train.parallel.exchange import all_to_all

_NEVER = 2**31 - 1
_SMALLEST_EXTRA_PASS = 256
# Replicas are joined by slow links, so each has a queue of its own.
_AXES = ("stage", "data", "expert", "context")

# (weights, values, labels, slots, item ids) -> results, for a pass. Ids rise; filler is last, and all zeros.
Work = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Spread:
    mesh: MeshConfig
    largest: int
    """The most units that an item may have."""
    size: int
    """The units of the largest pass."""
    block: int
    """A power of two that divides `size`, and is near `largest` if that is small."""
    smaller: tuple[int, ...] = ()
    """Falling sizes of passes, for when the items that are left fit them. Each is compiled separately."""

    @classmethod
    def of(cls, mesh: MeshConfig, tokens: int, largest: int) -> "Spread":
        """For a device that holds `tokens`. A smaller pass would round off less, and run less well."""
        size = max(largest, least := min(tokens // 4, 1024))
        block = min(128, max(16, 1 << (largest - 1).bit_length()), 1 << max(size.bit_length() - 2, 0))
        smaller = (x + -x % block for x in (size // 4, size // 16) if x >= max(least, _SMALLEST_EXTRA_PASS))
        return cls(mesh, largest, size + -size % block, block, tuple(smaller))

    @property
    def axes(self) -> tuple[str, ...]:
        return active(self.mesh, _AXES)

    def rank(self) -> Array:
        return jax.lax.axis_index(self.axes) if self.axes else jnp.zeros((), jnp.int32)

    def hop(self, to_N: Array, slot_N: Array, slots: int) -> tuple[Callable, Callable]:
        """The functions that send each unit to a slot on a device, and that bring its result back."""
        size = device_count(self.mesh, _AXES) * slots
        place_N = jnp.where(to_N < 0, size, to_N * slots + slot_N)

        def there(x: Array) -> Array:
            sent = jnp.zeros((size, *x.shape[1:]), x.dtype).at[place_N].set(x, mode="drop")
            return all_to_all(sent, self.axes, 0, 0)

        return there, lambda y: _take(all_to_all(y, self.axes, 0, 0), place_N)


def _take(x: Array, index: Array, fill: int = 0) -> Array:
    return x.at[index].get(mode="fill", fill_value=fill)


def _for_each_pass(sizes: tuple[int, ...], ends_N: Array, update: Callable, carry: Any) -> tuple[Any, Array]:
    """Folds `update(carry, the pass's units)` over the passes, and counts them. Filler is out of range."""

    def one_pass(size: int, state: tuple) -> tuple:
        start, passes, carry = state
        start = with_trips(start, 0)  # FLOPs are counted for a batch of text.
        stop, at = jnp.searchsorted(ends_N, start + size, "right").astype(jnp.int32), start + jnp.arange(size)
        return stop, passes + 1, update(carry, jnp.where(at < stop, at, len(ends_N)))

    left_N = jnp.where(ends_N < _NEVER, ends_N - jnp.arange(len(ends_N)), 0)
    state = *jnp.zeros(2, jnp.int32), carry
    for size, smaller in zip(sizes, (*sizes[1:], 0), strict=True):
        # Up to the last item that a smaller pass cannot hold. One that none can hold ends the work.
        last = jnp.where(left_N > smaller, ends_N, 0).max()

        def goes_on(state: tuple, size: int = size, last: Array = last) -> Array:
            return (state[0] < last) & (_take(left_N, state[0]) <= size)

        with jax.named_scope("trips:0"):
            state = jax.lax.while_loop(goes_on, functools.partial(one_pass, size), state)
    return state[2], state[1]


def _pass(work: Work, learned: tuple, fixed: tuple, at: Array) -> Array:
    (weights, floats), (integers, tags, ends) = learned, fixed
    values, tags = _take(integers if floats is None else floats, at), _take(tags, at)
    return work(weights, values, tags[:, :-1], tags[:, -1], _take(ends, at))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_passes(sizes: tuple[int, ...], work: Work, learned: tuple, fixed: tuple) -> tuple[Array, Array]:
    run = jax.jit(functools.partial(_pass, work))  # Traced once, for its shape and for the loop.
    result = jax.eval_shape(run, learned, fixed, jnp.arange(sizes[0]))
    empty = jnp.zeros((len(fixed[2]), *result.shape[1:]), result.dtype)
    return _for_each_pass(
        sizes, fixed[2], lambda x, at: x.at[at].set(run(learned, fixed, at), mode="drop"), empty
    )


def _in_passes_backward(
    sizes: tuple[int, ...], work: Work, saved: tuple, cotangents: tuple[Array, Array]
) -> tuple:
    """Each pass is run again, so only one pass's activations ever exist."""
    learned, fixed = saved

    def add(total: tuple, at: Array) -> tuple:
        _, pull_back = jax.vjp(lambda learned: _pass(work, learned, fixed, at), learned)
        return jax.tree.map(jnp.add, total, pull_back(_take(cotangents[0], at))[0])

    return _for_each_pass(sizes, fixed[2], add, jax.tree.map(jnp.zeros_like, learned))[0], None


_in_passes.defvjp(lambda sizes, work, *x: (_in_passes(sizes, work, *x), x), _in_passes_backward)


def _run(spread: Spread, work: Work, weights: Any, values: Array, tags: Array, ends_N: Array) -> tuple:
    """`ends` is where each unit's item ends among these units, and 0 or less for filler."""
    floats, integers = (values, None) if jnp.issubdtype(values.dtype, jnp.floating) else (None, values)
    fixed = integers, tags, jnp.where(ends_N > 0, ends_N, _NEVER)
    return _in_passes((spread.size, *spread.smaller), work, (weights, floats), fixed)


def _places(spread: Spread, units_BT: Array) -> tuple[Array, Array]:
    """Where each token's first unit is in the queue, and the queue's length."""
    pieces, own_B = spread.mesh.context, units_BT.sum(1)
    counts = jax.lax.all_gather(own_B, spread.axes) if spread.axes else own_B
    # A row's pieces follow each other, so that an item which lies in two of them stays in one stretch.
    counts = counts.reshape(-1, pieces, len(own_B)).swapaxes(1, 2)
    starts = counts.ravel().cumsum().reshape(counts.shape) - counts
    first_B = starts[spread.rank() // pieces, :, spread.rank() % pieces]
    return first_B[:, None] + units_BT.cumsum(1) - units_BT, counts.sum()


def _shared_out(
    spread: Spread, work: Work, weights: Any, units: tuple[Array, ...], row_N: Array, rows: int, total: Array
) -> tuple[Array, Array]:
    """`_run`, on the devices whose shares the units are in.

    `units` are their values, their tags, and where they and their items' starts and ends are in the queue.
    """
    devices, (place_N, _, end_N) = device_count(spread.mesh, _AXES), units[2].T
    # Each row's units are a stretch of the queue, so the devices get equally many of them, to within one.
    lap_N = (place_N - place_N[jnp.searchsorted(row_N, row_N)]) // devices
    laps = -(-len(row_N) // rows // devices)
    out, out_back = spread.hop(jnp.where(end_N > 0, place_N % devices, -1), row_N * laps + lap_N, rows * laps)
    units = tuple(map(out, units))

    # An item goes to the device in whose share it begins, so none gets more than a share and one item.
    (place_N, begin_N, end_N), share = units[2].T, jnp.maximum(-(-total // devices), 1)
    owner_N, laps = jnp.where(end_N > 0, begin_N // share, -1), -(-(len(row_N) + spread.largest) // devices)
    onward, onward_back = spread.hop(owner_N, place_N // devices % laps, laps)
    values, tags, places_N3 = map(onward, units)

    place_N, _, end_N = places_N3.T
    start = jnp.where(end_N > 0, place_N, _NEVER).min()
    order = jnp.where(end_N > 0, place_N - start, len(end_N))
    queued = (jnp.zeros_like(x).at[order].set(x, mode="drop") for x in (values, tags, end_N - start))
    results, passes = _run(spread, work, weights, *queued)
    return out_back(onward_back(_take(results, order))), passes


def sums_by_token(
    spread: Spread, work: Work, weights: Any, values_BTSI: Array, labels_BTL: Array, shapes_BT3: Array
) -> tuple[Array, Array]:
    """The float32 sum of each token's results, and the passes that this device took.

    A token has `S` slots. `shapes` is how many of them hold units, its item's tokens, and its own number
    among those. `weights` must be whole.
    """
    (rows, length, slots, _), (units_BT, tokens_BT, number_BT) = (
        values_BTSI.shape,
        jnp.unstack(shapes_BT3, axis=2),
    )
    (first_BT, total), count = _places(spread, units_BT), rows * length * slots
    (index_N,) = jnp.nonzero((jnp.arange(slots) < units_BT[..., None]).ravel(), size=count, fill_value=count)
    token_N, slot_N = jnp.divmod(index_N, slots)
    begin_BT = first_BT - units_BT * number_BT
    spans_BT3 = jnp.stack([first_BT, begin_BT, begin_BT + units_BT * tokens_BT], axis=-1)
    first_N, begin_N, end_N = _take(spans_BT3.reshape(-1, 3), token_N).T
    values = _take(values_BTSI.reshape(count, -1), index_N)
    tags = jnp.column_stack([_take(labels_BTL.reshape(rows * length, -1), token_N), slot_N])
    if not spread.axes:
        results, passes = _run(spread, work, weights, values, tags, end_N)
    else:
        places_N3 = jnp.column_stack([first_N + slot_N, begin_N, end_N])
        results, passes = _shared_out(
            spread, work, weights, (values, tags, places_N3), token_N // length, rows, total
        )
    sums = jax.ops.segment_sum(results.astype(jnp.float32), token_N, rows * length, indices_are_sorted=True)
    return sums.reshape(rows, length, -1), passes
