"""KDA's made-up inputs and its FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.kda.api import BACKENDS, Operands
from k3train.ops.kda.gate import Gate
from k3train.ops.matmul import einsum
from k3train.ops.trials import Draw, Trial, documents


def made_up_gate(draw: Draw, shape_BTHK: tuple[int, ...], dtype: DTypeLike, floor: float = -5.0) -> Gate:
    """Channels run from almost no decay to the floor."""
    rate_HK, bias_HK = draw(2, *shape_BTHK[2:]) / 4
    rate_HK = jnp.broadcast_to(rate_HK[:, :1], bias_HK.shape)
    return Gate(
        draw(*shape_BTHK).astype(dtype), 1 + rate_HK, bias_HK + jnp.linspace(-9, 6, shape_BTHK[3]), floor
    )


@dataclasses.dataclass(frozen=True)
class Kda(Trial):
    op, backends, tilings = "kda", BACKENDS, 3
    rows: int
    length: int
    heads: int
    key_size: int
    value_size: int
    summary: bool = False
    """Whether the incoming state depends on `(M, Z)`, as on a context shard."""

    @property
    def flops(self) -> float:
        return 18.0 * self.rows * self.length * self.heads * self.key_size * self.value_size

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        shape = self.rows, self.length, self.heads
        q, k = (draw(*shape, self.key_size) for _ in range(2))
        q, k = ((x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype) for x in (q, k))
        g = made_up_gate(draw, q.shape, dtype)
        v, beta = draw(*shape, self.value_size).astype(dtype), jax.nn.sigmoid(draw(*shape))
        state = draw(self.rows, self.heads, self.key_size, self.value_size)
        ids = documents(self.rows, self.length)
        starts_BT = jnp.diff(ids, prepend=ids[:, :1]) != 0
        if not self.summary:
            return (q, k, v, g, beta, state), starts_BT
        # A restart, or a long row of ordinary writes, would leave `M` zero and so untested.
        weak = min(1, 128 / self.length)
        return (q, k, v, dataclasses.replace(g, floor=g.floor * weak), beta * weak, state), jnp.zeros_like(
            starts_BT
        )

    def apply(self, function: Callable, inputs: Any, starts_BT: Array) -> Any:
        *tokens, state = inputs

        def twice(m: Array, z: Array) -> Array:
            return einsum("bhij,bhjv->bhiv", m, state) + z

        return function(Operands._make((*tokens, starts_BT)), twice if self.summary else state)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, rows=1, heads=-(-self.heads // 8))


EXAMPLES = Kda(2, 70, 3, 24, 8), Kda(1, 70, 1, 12, 20, summary=True)
