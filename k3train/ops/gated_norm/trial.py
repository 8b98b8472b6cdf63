"""The gated norm's made-up inputs and its FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.typing import DTypeLike

from k3train.ops.gated_norm.api import BACKENDS
from k3train.ops.trials import Draw, Trial


@dataclasses.dataclass(frozen=True)
class GatedNorm(Trial):
    op, backends = "kda_norm", BACKENDS
    rows: int
    length: int
    heads: int
    size: int

    @property
    def flops(self) -> float:
        return 18.0 * self.rows * self.length * self.heads * self.size

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        x, gate = (draw(self.rows, self.length, self.heads, self.size) for _ in range(2))
        # So small that the norm's epsilon matters.
        return ((x / 100).astype(dtype), gate.astype(dtype), 1 + draw(self.size) / 4), ()

    def apply(self, function: Callable, inputs: Any, _: Any) -> Any:
        return function(*inputs, 1e-5)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, rows=1, heads=-(-self.heads // 8))


EXAMPLES = GatedNorm(2, 90, 3, 24), GatedNorm(1, 1, 1, 128)
