"""The feed-forward of dense layers and of all experts."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from k3train.ops.elementwise import cheap, gated
from k3train.ops.matmul import project


@dataclasses.dataclass(frozen=True)
class SituGlu:
    """A SwiGLU with both branches softly capped, at c and d.

    y = (c tanh(g / c) ⊙ σ(g) ⊙ d tanh(u / d)) W_2,    g = x W_1,    u = x W_3
    """

    gate_cap: float
    up_cap: float
    narrow: Callable[[Array], Array] | None = None
    """Rounds the input of the last matrix."""

    def _situ(self, gate: Array, up: Array) -> Array:
        capped_gate = self.gate_cap * jnp.tanh(gate.astype(jnp.float32) / self.gate_cap)
        return gated(capped_gate * self.up_cap * jnp.tanh(up.astype(jnp.float32) / self.up_cap), gate)

    def __call__(
        self,
        x: Array,
        weights: tuple[Array, ...],
        multiply: Callable[[Array, Array], Array] = project,
        scales: Array | None = None,
    ) -> Array:
        """`weights` are W_1, W_3 and W_2. `scales` multiply the rows that go into the last."""
        inner = cheap(self._situ)(multiply(x, weights[0]), multiply(x, weights[1]))
        inner = self.narrow(inner) if self.narrow else inner
        if scales is not None:
            inner = cheap(lambda inner, scales: (inner * scales).astype(inner.dtype))(inner, scales)
        return multiply(inner, weights[2])
