"""The convolution's made-up inputs and its FLOPs."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from k3train.ops.convolution.api import BACKENDS
from k3train.ops.trials import Draw, Trial, documents


@dataclasses.dataclass(frozen=True)
class Convolution(Trial):
    op, backends = "kda_conv", BACKENDS
    rows: int
    length: int
    heads: int
    size: int
    taps: int

    @property
    def flops(self) -> float:
        return 18.0 * self.rows * self.length * self.heads * self.size * self.taps

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        channels = 3 * self.heads, self.size
        x, halo = (draw(self.rows, count, *channels).astype(dtype) for count in (self.length, self.taps - 1))
        ids = jnp.pad(documents(self.rows, self.length), [(0, 0), (self.taps - 1, 0)], "edge")
        return (x, halo, draw(self.taps, *channels) / 2), (ids,)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, rows=1, heads=-(-self.heads // 8))


EXAMPLES = Convolution(2, 300, 2, 24, 4), Convolution(1, 45, 1, 128, 6), Convolution(3, 1, 1, 8, 1)
