"""The convolution in plain JAX. Its gradient saves only the input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.ops.elementwise import l2_norm


def _windows(x_BSHK: Array, ids_BS: Array, width: int, reader: int = -1) -> list[Array]:
    """`x` at each place of a sliding window; zero outside the document of the token at place `reader`."""
    places = [np.s_[:, tap : tap + x_BSHK.shape[1] - width + 1] for tap in range(width)]
    return [
        jnp.where((ids_BS[at] == ids_BS[places[reader]])[..., None, None], x_BSHK[at], 0) for at in places
    ]


def _weighted(windows: list[Array], taps_WHK: Array) -> Array:
    return functools.reduce(jnp.add, (x.astype(jnp.float32) * taps_WHK[tap] for tap, x in enumerate(windows)))


def input_gradient(dz_BTHK: Array, taps_WHK: Array, ids_BS: Array) -> Array:
    """A token is read by those that follow it: the same convolution, backwards in time."""
    width = len(taps_WHK)
    dz = jnp.pad(dz_BTHK, [(0, 0), (width - 1, width - 1), (0, 0), (0, 0)])
    later = _windows(dz, jnp.pad(ids_BS, [(0, 0), (0, width - 1)]), width, reader=0)
    return _weighted(later, taps_WHK[::-1])


@jax.custom_vjp
def short_conv(x_BSHK: Array, taps_WHK: Array, ids_BS: Array) -> Array:
    """A causal depthwise convolution within documents, then SiLU. The first `W - 1` tokens are the halo."""
    z_BTHK = _weighted(_windows(x_BSHK, ids_BS, len(taps_WHK)), taps_WHK)
    # Given `z * sigmoid(z)`, XLA:CPU stores the sigmoid and convolves again for each reader.
    return z_BTHK / (1 + jnp.exp(-z_BTHK))


def _backward(saved: tuple[Array, Array, Array], dy_BTHK: Array) -> tuple[Array, Array, None]:
    # Else XLA recomputes during the forward pass, and keeps the result.
    (x_BSHK, taps_WHK, ids_BS), dy_BTHK = jax.lax.optimization_barrier((saved, dy_BTHK))
    windows = _windows(x_BSHK, ids_BS, len(taps_WHK))
    z_BTHK = _weighted(windows, taps_WHK)
    gate = jax.nn.sigmoid(z_BTHK)
    dz_BTHK = dy_BTHK * gate * (1 + z_BTHK * (1 - gate))
    d_taps = jnp.stack([(x * dz_BTHK).sum((0, 1)) for x in windows])
    return input_gradient(dz_BTHK, taps_WHK, ids_BS).astype(x_BSHK.dtype), d_taps, None


short_conv.defvjp(lambda *args: (short_conv(*args), args), _backward)


def xla_qkv(x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, ids_BS: Array) -> tuple[Array, ...]:
    q, k, v = jnp.split(short_conv(jnp.concatenate([halo_BWHK, x_BTHK], axis=1), taps_WHK, ids_BS), 3, axis=2)
    return tuple(x.astype(x_BTHK.dtype) for x in (l2_norm(q), l2_norm(k), v))
