"""The engine's side on the devices: the weights, the rows' caches, the pool, and the programs on them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from k3train.core.mesh import device_count
from k3train.execution.model import Model, ModelCache
from k3train.inference.cache import advance, empty_cache, for_decoding, place
from k3train.inference.pool import NOWHERE, copy, on_devices, put, take
from k3train.inference.sampling import BROKEN, sample

# Rows that a device prefills at once, and rows that one call copies to or from the pool.
LANES, COPIES = 4, 8


def _advance_rows(
    model: Model, cache: ModelCache, rows_B: Array | None, ids_BT: Array, count_B: Array
) -> tuple[Array, ModelCache]:
    """`advance` for only `rows`, which each device counts among its own; None is all of them."""
    if rows_B is None:
        return advance(model, cache, ids_BT, count_B)

    def gather(cache: ModelCache, rows_B: Array) -> ModelCache:
        return jax.tree.map(lambda x: take(x, rows_B), cache)

    def scatter(cache: ModelCache, rows_B: Array, some: ModelCache) -> ModelCache:
        return jax.tree.map(lambda x, new: put(x, rows_B, new), cache, some)

    [rows_B] = place(model, (rows_B,))
    logits_BV, some = advance(model, on_devices(gather, model.mesh)(cache, rows_B), ids_BT, count_B)
    return logits_BV, on_devices(scatter, model.mesh)(cache, rows_B, some)


@functools.lru_cache(16)
def _programs(structure: Any, vocab_size: int) -> tuple[Callable, Callable]:
    """They take the model's leaves: flattening a module would cost a small model more than the token does."""

    def prefill(leaves: list, cache: ModelCache, rows_B: Array, ids_BT: Array, count_B: Array) -> ModelCache:
        return _advance_rows(jax.tree.unflatten(structure, leaves), cache, rows_B, ids_BT, count_B)[1]

    def draw(logits_V: Array, seed: Array, position: Array, temperature: Array) -> tuple[Array, Array]:
        key, allowed_V = jax.random.fold_in(jax.random.key(seed), position), logits_V[:vocab_size]
        drawn = sample(key, allowed_V, jnp.maximum(temperature, 1e-20), None)
        token = jnp.where(temperature > 0, drawn, allowed_V.argmax())
        log_prob = logits_V[token] - jax.nn.logsumexp(logits_V)
        return jnp.where(jnp.isfinite(logits_V).all(), token, BROKEN), log_prob

    def decode(leaves: list, cache: ModelCache, rows_B: Array | None, ids_B: Array, *how: Array) -> tuple:
        model = jax.tree.unflatten(structure, leaves)
        count_B = (how[1] > 0).astype(jnp.int32)  # Only an unused lane draws for position 0.
        logits_BV, cache = _advance_rows(model, cache, rows_B, ids_B[:, None], count_B)
        drawn = on_devices(jax.vmap(draw), model.mesh)(logits_BV, *place(model, how))
        return place(model, drawn, PartitionSpec()), cache

    return jax.jit(prefill, donate_argnums=1), jax.jit(decode, donate_argnums=1)


def _spread(lanes: Sequence[int], values: Any, size: int, dtype: Any = np.int32, fill: int = 0) -> np.ndarray:
    values = np.asarray(values, dtype)
    spread = np.full((size, *values.shape[1:]), fill, dtype)
    spread[lanes] = values
    return spread


class Rows:
    """Row `r` lives on device `r % devices`, so that the first few rows spread over all of them."""

    def __init__(
        self, model: Model, rows: int, capacity: int, block: int, slots: int, vocab_size: int
    ) -> None:
        self.layout: Any = jax.tree.structure(model)
        self.mesh = model.mesh
        self.devices, self.block, self.pages = device_count(model.setup.mesh), block, -(-capacity // block)
        self.each = -(-rows // self.devices)
        model = self.load(model)
        self._prefill, self._decode = _programs(jax.tree.structure(model), vocab_size)
        self.cache = empty_cache(model, self.each * self.devices, self.pages * block)
        self.pool = empty_cache(model, max(1, -(-slots // self.devices)) * self.devices, block)
        if self.mesh is None:  # Else a program compiles again once its inputs are committed to the device.
            self.cache, self.pool = jax.device_put((self.cache, self.pool), self.leaves[0].sharding)

    def load(self, model: Model) -> Model:
        self.leaves: list[Array] = []  # The old weights go before the new ones come.
        model = for_decoding(model)
        self.leaves = jax.tree.leaves(model)
        if self.mesh is None:
            self.leaves = jax.device_put(self.leaves, self.leaves[0].sharding)
        return model

    def _index(self, row: int) -> int:
        return row % self.devices * self.each + row // self.devices

    def _deal(self, rows: Sequence[int], width: int) -> list[tuple[list[int], list[int], np.ndarray]]:
        """Calls that give each device `width` lanes: their rows, those rows' lanes, and each lane's row."""
        calls: dict[int, dict[int, int]] = {}
        turns = [itertools.count() for _ in range(self.devices)]
        for row in rows:
            call, lane = divmod(next(turns[row % self.devices]), width)
            calls.setdefault(call, {})[row] = row % self.devices * width + lane
        dealt = [(list(call), list(call.values())) for call in calls.values()]
        size = width * self.devices
        return [
            (some, at, _spread(at, np.array(some) // self.devices, size, fill=NOWHERE)) for some, at in dealt
        ]

    def _settle(self) -> None:
        """CPU devices deadlock when very many programs with collectives are queued."""
        if self.mesh is not None:
            jax.block_until_ready((self.cache.length_B, self.pool.length_B))

    def _batches(self, copies: list) -> Iterator[list]:
        for start in range(0, len(copies), COPIES):
            self._settle()
            yield copies[start : start + COPIES]

    def restore(self, hits: dict[int, list[int]]) -> None:
        """Each row starts again from the prefix in its slots, or from nothing."""
        for batch in self._batches(list(hits.items())):
            states, pages = (np.full((2, COPIES, n), NOWHERE, np.int32) for n in (1, self.pages))
            for at, (row, slots) in enumerate(batch):
                states[:, at, 0] = slots[-1] if slots else NOWHERE, self._index(row)
                pages[0, at, : len(slots)] = slots
                pages[1, at] = self._index(row) * self.pages + np.arange(self.pages)
            indices = states.reshape(2, -1), pages.reshape(2, -1)
            self.cache = copy(self.mesh, self.block, self.pool, self.cache, *indices)

    def save(self, blocks: dict[int, tuple[int, int]]) -> None:
        """Fills each slot with the state and the last page of a row, given with its length."""
        for batch in self._batches(list(blocks.items())):
            states, pages = np.full((2, 2, COPIES), NOWHERE, np.int32)
            for at, (slot, (row, length)) in enumerate(batch):
                states[:, at] = self._index(row), slot
                pages[:, at] = self._index(row) * self.pages + (length - 1) // self.block, slot
            self.pool = copy(self.mesh, self.block, self.cache, self.pool, states, pages)

    def prefill(self, pieces: dict[int, list[int]]) -> None:
        """Feeds each row up to a block of tokens."""
        for rows, lanes, own in self._deal(list(pieces), min(LANES, self.each)):
            ids = [pieces[row] + [0] * (self.block - len(pieces[row])) for row in rows]
            inputs = (_spread(lanes, x, len(own)) for x in (ids, [len(pieces[row]) for row in rows]))
            self._settle()
            self.cache = self._prefill(self.leaves, self.cache, own, *inputs)

    def decode(self, feeds: dict[int, tuple[int, int, int, float]]) -> Iterator[tuple[int, float]]:
        """From each row's last token, key, next position and temperature: a token and its log-probability."""
        own: np.ndarray | None
        # Once few rows are left, it pays to take them out and compute only those.
        if self.each >= 4 * LANES and len(calls := self._deal(list(feeds), self.each // 4)) == 1:
            [(_, lanes, own)] = calls
        else:
            lanes, own = [self._index(row) for row in feeds], None
        size = self.each * self.devices if own is None else len(own)
        columns = zip(
            zip(*feeds.values(), strict=True), (np.int32, np.uint32, np.int32, np.float32), strict=True
        )
        inputs = (_spread(lanes, column, size, dtype) for column, dtype in columns)
        drawn, self.cache = self._decode(self.leaves, self.cache, own, *inputs)
        return zip(*(np.asarray(x)[lanes].tolist() for x in drawn), strict=True)
