"""KDA's decay, in the form in which a kernel can work it out for itself."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.elementwise import cheap

# An `f` that gives no decay, at any rate that `decay_gate` allows.
NO_DECAY = -1e17


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gate:
    """`log α = floor σ(rate (f + bias))`, for each key channel. `f` is narrow, and `log α` float32."""

    f_BTHK: Array
    rate_HK: Array
    bias_HK: Array
    floor: float = dataclasses.field(metadata={"static": True})

    def log_decay(self) -> Array:
        return cheap(lambda x: x.floor * jax.nn.sigmoid(x.rate_HK * (x.f_BTHK + x.bias_HK)))(self)


def decay_gate(f_BTHK: Array, a_log_H: Array, dt_bias_HK: Array, lower_bound: float) -> Gate:
    """The rate is `e^A`."""
    # Beyond these the sigmoid is flat or a step, and an infinite rate would make its zero slope NaN.
    rate_H = jnp.exp(jnp.clip(a_log_H, -30, 30))
    return Gate(f_BTHK, jnp.broadcast_to(rate_H[:, None], dt_bias_HK.shape), dt_bias_HK, lower_bound)
