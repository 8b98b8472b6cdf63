"""The decoding step's made-up inputs and its FLOPs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from k3train.ops.kda.trial import made_up_gate
from k3train.ops.kda_step.api import BACKENDS, State, Token
from k3train.ops.trials import Draw, Trial


@dataclasses.dataclass(frozen=True)
class KdaStep(Trial):
    """Forward only. Every third row is padding."""

    op, backends = "kda_step", BACKENDS
    rows: int
    heads: int
    size: int
    taps: int

    @property
    def flops(self) -> float:
        return 6.0 * self.rows * self.heads * self.size**2

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        shape, channels = (self.rows, 1, self.heads, self.size), (3 * self.heads, self.size)
        qkv_BSHK, real_B1 = draw(self.rows, self.taps, *channels).astype(dtype), jnp.arange(self.rows) % 3 < 2
        gates = made_up_gate(draw, shape, dtype), jax.nn.sigmoid(draw(*shape[:3])), draw(*shape).astype(dtype)
        # So small that the norm's epsilon matters.
        state = State(draw(self.rows, self.heads, self.size, self.size) / 30, qkv_BSHK[:, :-1])
        weights = draw(self.taps, *channels) / 2, 1 + draw(self.size) / 4
        return (), (Token(qkv_BSHK[:, -1:], *gates, real_B1[:, None]), state, *weights)

    def apply(self, function: Any, inputs: Any, fixed: Any) -> Any:
        return function(*fixed, 1e-5)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, heads=-(-self.heads // 8))


EXAMPLES = KdaStep(4, 2, 24, 4), KdaStep(3, 1, 8, 1), KdaStep(3, 1, 128, 2)
