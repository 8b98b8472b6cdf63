"""The grouped matmul's made-up inputs and its FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from k3train.ops.grouped_matmul.api import BACKENDS
from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from k3train.ops.trials import Draw, Trial


@dataclasses.dataclass(frozen=True)
class Experts(Trial):
    op, backends = "experts", BACKENDS
    rows: int
    experts: int
    tile: int
    width: int
    inner: int

    @property
    def flops(self) -> float:
        return 6.0 * self.rows * self.width * self.inner

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        # Uneven loads, and none for the last expert.
        chosen = (jax.scipy.stats.norm.cdf(draw(self.rows, 1)) ** 1.5 * (self.experts - 1)).astype(jnp.int32)
        tiles = sort_into_tiles(chosen, self.experts, self.tile)
        x = draw(*tiles.row_of_slot_NT.shape, self.width) * (tiles.row_of_slot_NT < self.rows)[..., None]
        return (x.astype(dtype), draw(self.experts, self.width, self.inner) * self.width**-0.5), tiles

    def apply(self, function: Callable, inputs: Any, tiles: Any) -> Any:
        return function(*inputs, tiles)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, rows=max(self.rows // 8, 1), experts=max(self.experts // 8, 2))


EXAMPLES = Experts(200, 3, 128, 70, 65), Experts(130, 3, 64, 128, 64)
