"""Padding an axis, cutting it into equal blocks for a loop, and joining them again."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

# The identity, which lowers to nothing. By it a traced loop's body says how often it runs.
trips_p = core.Primitive("trips")
trips_p.def_impl(lambda x, trips: x)
trips_p.def_abstract_eval(lambda x, trips: x)
mlir.register_lowering(trips_p, lambda _, x, trips: [x])
batching.primitive_batchers[trips_p] = lambda xs, axes, trips: (trips_p.bind(*xs, trips=trips), axes[0])


def padded(x: Array, *multiples: int) -> Array:
    """`x` with zeros at the end of its first axes, up to a multiple of each of `multiples`."""
    extra = [-size % multiple for size, multiple in itertools.zip_longest(x.shape, multiples, fillvalue=1)]
    return jnp.pad(x, [(0, size) for size in extra]) if any(extra) else x


def split_blocks(x: Array, size: int, axis: int = 0) -> Array:
    """Zero-pads `axis` to a multiple of `size`, and moves the count of blocks to the front."""
    x = padded(x, *[1] * axis, size)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def join_blocks(x: Array, length: int, axis: int = 0) -> Array:
    """Undoes `split_blocks` for an axis of `length`."""
    x = jnp.moveaxis(x, 0, axis)
    x = x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
    return x[(slice(None),) * axis + (slice(length),)]


def block_at(x: Array, index: Array, axis: int = 0) -> Array:
    """For a loop's counter. Wrapping negative indices would add kernels to every trip."""
    return jax.lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)


def with_block(x: Array, index: Array, block: Array, axis: int = 0) -> Array:
    return jax.lax.dynamic_update_index_in_dim(
        x, block.astype(x.dtype), index, axis, allow_negative_indices=False
    )


def with_trips(counter: Array, trips: float) -> Array:
    """The `counter` of a loop whose length depends on the data. Costs count its body `trips` times."""
    return trips_p.bind(counter, trips=round(trips, 6))  # Equal ratios then give equal counts.


def block_loop(start: Array | int, stop: Array, body: Callable, carry: Any, nominal_trips: float) -> Any:
    """A `fori_loop` whose bounds depend on the data."""
    with jax.named_scope(f"trips:{nominal_trips:g}"):  # For those who read the compiled program.
        return jax.lax.fori_loop(start, stop, lambda i, x: body(with_trips(i, nominal_trips), x), carry)
