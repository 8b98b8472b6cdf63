"""The made-up inputs and the FLOPs of the grouped matmul, the experts' network and its results' sums."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from k3train.ops.grouped_matmul import api, network, sums
from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from k3train.ops.situ import SituGlu
from k3train.ops.trials import Draw, Trial


@dataclasses.dataclass(frozen=True)
class Experts(Trial):
    op, backends, tilings = "experts", api.BACKENDS, 3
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


@dataclasses.dataclass(frozen=True)
class ExpertsNetwork(Experts):
    op, backends = "experts_network", network.BACKENDS

    @property
    def flops(self) -> float:
        return 3 * super().flops

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        (x, w1), tiles = super().inputs(draw, dtype)
        w3, w2 = (draw(*shape) * shape[1] ** -0.5 for shape in (w1.shape, w1.mT.shape))
        return (x, (w1, w3, w2), draw(*x.shape[:2], 1)), tiles

    def apply(self, function: Callable, inputs: Any, tiles: Any) -> Any:
        return function(SituGlu(2.0, 3.0), *inputs, tiles)  # Caps that such inputs reach.


@dataclasses.dataclass(frozen=True)
class ExpertsSums(Trial):
    """One of `ranks` devices, which has `experts`. Forward only."""

    op, backends = "experts_sums", sums.BACKENDS
    tokens: int
    pairs: int
    ranks: int
    experts: int
    tile: int
    width: int

    @property
    def flops(self) -> float:
        return self.tokens * self.pairs * self.width / self.ranks

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        chosen = jax.scipy.stats.norm.cdf(draw(self.tokens, self.pairs)) * self.experts * self.ranks
        tiles = sort_into_tiles(jnp.minimum(chosen.astype(jnp.int32), self.experts), self.experts, self.tile)
        rows_NT = tiles.row_of_slot_NT[: -(-self.tokens * self.pairs // self.ranks // self.tile)]
        y_NTL = draw(*rows_NT.shape, self.width).astype(dtype)
        return (), (y_NTL, dataclasses.replace(tiles, row_of_slot_NT=rows_NT))

    def smaller(self) -> Trial:
        return dataclasses.replace(self, tokens=-(-self.tokens // 8))


EXAMPLES = (
    *(
        kind(*sizes)
        for kind in (Experts, ExpertsNetwork)
        for sizes in [(200, 3, 128, 70, 65), (130, 3, 64, 128, 64)]
    ),
    ExpertsSums(150, 3, 2, 3, 16, 70),
    ExpertsSums(5, 4, 3, 2, 8, 4100),
)
