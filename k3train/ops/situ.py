"""The feed-forward of dense layers and of all experts."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.elementwise import cheap, gated
from k3train.ops.matmul import project


def _capped(x: Array, cap: float) -> Array:
    return cap * jnp.tanh(x.astype(jnp.float32) / cap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _situ(gate_cap: float, up_cap: float, gate: Array, up: Array) -> Array:
    return gated(_capped(gate, gate_cap) * _capped(up, up_cap), gate)


def _situ_gradients(gate_cap: float, up_cap: float, saved: tuple[Array, Array], dy: Array) -> tuple:
    gate, up, dy = jax.lax.optimization_barrier((*saved, dy))
    g, u, share = _capped(gate, gate_cap), _capped(up, up_cap), jax.nn.sigmoid(gate.astype(jnp.float32))
    d_gate = dy * share * u * (1 - (g / gate_cap) ** 2 + g * (1 - share))
    return d_gate.astype(gate.dtype), (dy * share * g * (1 - (u / up_cap) ** 2)).astype(up.dtype)


_situ.defvjp(lambda *inputs: (_situ(*inputs), inputs[2:]), _situ_gradients)


@dataclasses.dataclass(frozen=True)
class SituGlu:
    """A SwiGLU with both branches softly capped, at c and d.

    y = (c tanh(g / c) ⊙ σ(g) ⊙ d tanh(u / d)) W_2,    g = x W_1,    u = x W_3
    """

    gate_cap: float
    up_cap: float
    narrow: Callable[[Array], Array] | None = None
    """Rounds the input of the last matrix."""

    def activate(self, gate: Array, up: Array, scales: Array | None = None) -> Array:
        """The input of the last matrix."""
        inner = _situ(self.gate_cap, self.up_cap, gate, up)
        inner = self.narrow(inner) if self.narrow else inner
        if scales is None:
            return inner
        return cheap(lambda inner, scales: (inner * scales).astype(inner.dtype))(inner, scales)

    def __call__(
        self,
        x: Array,
        weights: tuple[Array, ...],
        multiply: Callable[[Array, Array], Array] = project,
        scales: Array | None = None,
    ) -> Array:
        """`weights` are W_1, W_3 and W_2. `scales` multiply the rows that go into the last."""
        return multiply(self.activate(multiply(x, weights[0]), multiply(x, weights[1]), scales), weights[2])
