"""Carries out the pool's copies: between pages, rows' states, devices and host memory.

Each copy reads some pages into a parcel, of which one device's share matters, and writes that out.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from k3train.core.mesh import AXES, in_turn
from k3train.inference.cache import ROWS, RowCache, place
from k3train.inference.pool import Copy, Place
from k3train.inference.sizes import Layout
from k3train.ops.pages import NOWHERE, put, take, word_of


def _word(arrays: Any) -> jnp.dtype:
    return word_of(min((x.dtype for x in jax.tree.leaves(arrays)), key=lambda dtype: dtype.itemsize))


def _words_in(x: Array, word: jnp.dtype) -> int:
    """Those of one row, or one page."""
    return math.prod(x.shape[1:]) * x.dtype.itemsize // word.itemsize


def _read_pages(_: None, entries: Any, pages_N: Array) -> list[Array]:
    return [take(x, pages_N) for x in jax.tree.leaves(entries)]


def _write_pages(entries: Any, parcel: list[Array], pages_N: Array) -> Any:
    parts = iter(parcel)
    return jax.tree.map(lambda x: put(x, pages_N, next(parts)), entries)


def _read_state(_: None, halves: Any, row_G: Array) -> list[Array]:
    """A row's states end to end, cut into a page for each group."""
    (states, slots), word, groups = map(jax.tree.leaves, halves), _word(halves), len(row_G)
    words = jnp.concatenate([take(x, row_G[:1]).ravel().view(word) for x in states])
    sizes = [_words_in(x, word) for x in slots]
    words_GW = jnp.pad(words, (0, groups * sum(sizes) - len(words))).reshape(groups, -1)
    parts = jnp.split(words_GW, np.cumsum(sizes)[:-1], axis=1)
    return [part.view(x.dtype).reshape(groups, *x.shape[1:]) for part, x in zip(parts, slots, strict=True)]


def _write_state(states: Any, parcel: list[Array], row_G: Array) -> Any:
    word = _word((states, parcel))
    words = jnp.concatenate([x.reshape(len(x), -1).view(word) for x in parcel], axis=1).ravel()
    parts = iter(jnp.split(words, np.cumsum([_words_in(x, word) for x in jax.tree.leaves(states)])))
    return jax.tree.map(
        lambda x: put(x, row_G[:1], next(parts).view(x.dtype).reshape(1, *x.shape[1:])), states
    )


def _share(_: None, parcel: list[Array], __: Array) -> list[Array]:
    """The other devices have read zeros."""
    return jax.lax.psum(parcel, AXES)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _on_devices(mesh: Mesh | None, local: Callable, held: Any, given: Any, index: Any) -> Any:
    if mesh is not None:
        local = jax.shard_map(local, mesh=mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False)
    return local(held, given, place(mesh, index, ROWS))


class Copier:
    """It holds the host pool: in each process, the part for its own devices."""

    def __init__(self, mesh: Mesh | None, layout: Layout, cache: RowCache) -> None:
        self._mesh, self._layout, slots = mesh, layout, jax.tree.leaves(cache.halves()[1])
        self._sharding = slots[0].sharding
        self._host = {
            self._device_of(shard.index, layout.pages): [
                np.empty((layout.host_pages, *x.shape[1:]), x.dtype) for x in slots
            ]
            for shard in slots[0].addressable_shards
        }

    @staticmethod
    def _device_of(index: Any, each: int) -> int:
        return (index[0].start or 0) // each

    def _where(self, end: Place | int) -> Place:
        if isinstance(end, Place):
            return end
        own, device = divmod(end, self._layout.devices)
        return Place(device, False, (own,) * self._layout.groups)

    def _run(self, local: Callable, held: Any, given: Any, where: Place) -> Any:
        index = np.full((self._layout.devices, len(where.pages)), NOWHERE, np.int32)
        index[where.device] = where.pages
        return in_turn(self._mesh, _on_devices(self._mesh, local, held, given, index.ravel()))

    def _from_host(self, source: Place) -> list[Array]:
        count = len(source.pages)

        def own(slot: int, like: np.ndarray, index: Any) -> np.ndarray:
            if self._device_of(index, count) == source.device:
                return self._host[source.device][slot][list(source.pages)]
            return np.zeros((count, *like.shape[1:]), like.dtype)

        return [
            jax.make_array_from_callback(
                (self._layout.devices * count, *x.shape[1:]), self._sharding, functools.partial(own, slot, x)
            )
            for slot, x in enumerate(next(iter(self._host.values())))
        ]

    def _to_host(self, parcel: list[Array], target: Place) -> None:
        for slot, x in enumerate(parcel):
            for shard in x.addressable_shards:
                if self._device_of(shard.index, len(target.pages)) == target.device:
                    self._host[target.device][slot][list(target.pages)] = np.asarray(shard.data)

    def copy(self, cache: RowCache, copies: list[Copy]) -> RowCache:
        """In order. The result takes the memory of `cache`."""
        states, entries = cache.halves()
        for ends in copies:
            source, target = map(self._where, ends)
            if source.on_host:
                parcel = self._from_host(source)
            elif isinstance(ends[0], Place):
                parcel = self._run(_read_pages, None, entries, source)
            else:
                parcel = self._run(_read_state, None, (states, entries), source)
            if source.device != target.device:
                parcel = self._run(_share, None, parcel, source)
            if target.on_host:
                self._to_host(parcel, target)
            elif isinstance(ends[1], Place):
                entries = self._run(_write_pages, entries, parcel, target)
            else:
                states = self._run(_write_state, states, parcel, target)
        return cache.with_halves(states, entries)

    def rehearse(self, cache: RowCache) -> RowCache:
        """Compiles every kind of copy, on a pool that holds nothing yet."""
        last, groups = self._layout.devices - 1, tuple(range(self._layout.groups))
        page, checkpoint = Place(0, False, (0,)), Place(0, False, groups)
        return self.copy(cache, [(page, page._replace(device=last)), (0, checkpoint), (checkpoint, last)])
