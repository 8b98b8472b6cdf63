"""A cache's entries where they lie: in the pages of a pool, with a table of each row's pages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# An index past the end of everything: it reads zeros, and what is written to it is dropped.
NOWHERE = 2**30


def take(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(x: Array, index: Any, new: Array) -> Array:
    return x.at[index].set(new, mode="drop", wrap_negative_indices=False)


def word_of(dtype: DTypeLike) -> jnp.dtype:
    """A pool holds integers, as a page may hold any bits, and copying floats may change those of a NaN."""
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """It stands for an array `[rows, capacity, ...]`. What a row has not written may be anything at all."""

    words_PS: Array
    """`[pages, tokens in a page, ...]`."""
    table_BN: Array
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, entries_BS: Array) -> "Pages":
        """With one page for each row."""
        words_BS = entries_BS.view(word_of(entries_BS.dtype))
        return cls(words_BS, jnp.arange(len(entries_BS))[:, None], entries_BS.dtype)

    @property
    def size(self) -> int:
        return self.words_PS.shape[1]

    @property
    def capacity(self) -> int:
        return self.size * self.table_BN.shape[1]

    def _pages(self, places_BT: Array, wanted_BT: Array) -> Array:
        pages_BT = jnp.take_along_axis(self.table_BN, places_BT // self.size, 1, mode="clip")
        return jnp.where(wanted_BT & (places_BT < self.capacity), pages_BT, NOWHERE)

    def addresses(self, places_BT: Array, wanted_BT: Array) -> Array:
        """Of some places in each row, for `at`. They count from 1, so that padding reads zeros."""
        pages_BT = self._pages(places_BT, wanted_BT)
        return jnp.where(pages_BT < len(self.words_PS), 1 + pages_BT * self.size + places_BT % self.size, 0)

    def addresses_below(self, length_B: Array) -> Array:
        places_BS = jnp.broadcast_to(jnp.arange(self.capacity), (len(length_B), self.capacity))
        return self.addresses(places_BS, places_BS < length_B[:, None])

    def at(self, addresses: Array) -> Array:
        return take(jax.lax.collapse(self.words_PS, 0, 2), addresses - 1).view(self.dtype)

    def written(self, places_BT: Array, wanted_BT: Array, new_BT: Array) -> "Pages":
        where = self._pages(places_BT, wanted_BT), places_BT % self.size
        words_PS = put(self.words_PS, where, new_BT.astype(self.dtype).view(self.words_PS.dtype))
        return dataclasses.replace(self, words_PS=words_PS)
