"""Attention's made-up inputs and its FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.attention.api import BACKENDS, Mask
from k3train.ops.matmul import project
from k3train.ops.trials import Draw, Trial, documents


def _expand(weights: tuple[Array, Array], latent_BSL: Array) -> tuple[Array, Array]:
    return project(latent_BSL, weights[0]), project(latent_BSL, weights[1])


@dataclasses.dataclass(frozen=True)
class Attention(Trial):
    """The last `length` queries of rows with `keys` keys, which are expanded from a latent as MLA's are."""

    op, backends, tilings = "attention", BACKENDS, 3
    rows: int
    length: int
    keys: int
    heads: int
    key_size: int
    value_size: int
    latent: int

    @property
    def flops(self) -> float:
        pairs = self.length * (self.keys - self.length / 2) + self.keys * self.latent
        return 6.0 * self.rows * self.heads * (self.key_size + self.value_size) * pairs

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        q = draw(self.rows, self.length, self.heads, self.key_size).astype(dtype)
        sizes = self.key_size, self.value_size
        weights = tuple(draw(self.latent, self.heads, size) * self.latent**-0.5 for size in sizes)
        latent = draw(self.rows, self.keys, self.latent).astype(dtype)
        return (q, latent, weights), documents(self.rows, self.keys)

    def apply(self, function: Callable, inputs: Any, ids_BS: Array) -> Any:
        (q, latent, weights), offset = inputs, self.keys - self.length
        mask = Mask(ids_BS[:, offset:], ids_BS, jnp.asarray(offset))
        return function(q, latent, jax.tree_util.Partial(_expand, weights), mask)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, rows=1, heads=-(-self.heads // 8))


EXAMPLES = (Attention(2, 45, 90, 2, 40, 24, 7),)
