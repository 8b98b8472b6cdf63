"""The convolution in plain JAX. Its gradient saves only the input, and q and k, which KDA saves anyway."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.ops.elementwise import L2_EPS, gated, inner_products
from k3train.ops.matmul import einsum

# The gradient makes a dozen passes, so a CPU takes it this many tokens at a time.
_IN_CACHE = 16


def _windows(x_BS: Array, width: int) -> list[Array]:
    """`x` at each place of a sliding window."""
    return [x_BS[:, tap : tap + x_BS.shape[1] - width + 1] for tap in range(width)]


def _convolved(x_BSHK: Array, taps_WHK: Array, ids_BS: Array, reader: int = -1) -> Array:
    """Each window's sum, within the document of its token at place `reader`."""
    windows, ids = (_windows(x, len(taps_WHK)) for x in (x_BSHK, ids_BS[..., None, None]))
    masked = (jnp.where(own == ids[reader], x, 0) for own, x in zip(ids, windows, strict=True))
    return functools.reduce(jnp.add, (x.astype(jnp.float32) * taps_WHK[tap] for tap, x in enumerate(masked)))


def input_gradients(dz_BTHK: Array, taps_WHK: Array, ids_BS: Array) -> tuple[Array, Array]:
    """Those of `x` and of its halo: the same convolution, backwards in time."""
    reach = len(taps_WHK) - 1
    dz = jnp.pad(dz_BTHK, [(0, 0), (reach, reach), (0, 0), (0, 0)])
    ids = jnp.pad(ids_BS, [(0, 0), (0, reach)])
    dx, d_halo = (
        _convolved(dz[at], taps_WHK[::-1], ids[at], 0) for at in (np.s_[:, reach:], np.s_[:, : 2 * reach])
    )
    return dx, d_halo


def _forward(x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, ids_BS: Array) -> tuple[tuple, tuple]:
    x_BSHK, heads = jnp.concatenate([halo_BWHK, x_BTHK], axis=1), x_BTHK.shape[2] // 3
    parts = [np.s_[..., at * heads : (at + 1) * heads, :] for at in range(3)]
    q, k, v = (gated(z, z) for z in (_convolved(x_BSHK[part], taps_WHK[part], ids_BS) for part in parts))
    scales = [jax.lax.rsqrt((y * y).sum(-1, keepdims=True) + L2_EPS) for y in (q, k)]
    q, k, v = (y.astype(x_BTHK.dtype) for y in (q * scales[0], k * scales[1], v))
    return (q, k, v), (taps_WHK, x_BSHK, ids_BS, (q, k), scales)


def _gradients(
    taps_WHK: Array, x_BSHK: Array, ids_BS: Array, units: Any, scales: Any, cotangents: Any
) -> tuple[Array, Array, Array]:
    dy = [each.astype(jnp.float32) for each in cotangents]
    for at, (unit, scale) in enumerate(zip(units, scales, strict=True)):
        dy[at] = scale * (dy[at] - unit * inner_products(dy[at], unit))
    z_BTHK = _convolved(x_BSHK, taps_WHK, ids_BS)
    gate = jax.nn.sigmoid(z_BTHK)
    dz_BTHK = jnp.concatenate(dy, axis=2) * gate * (1 + z_BTHK * (1 - gate))
    windows, ids = (_windows(x, len(taps_WHK)) for x in (x_BSHK, ids_BS))
    d_taps = [einsum("bt,bthk->hk", own == ids[-1], x * dz_BTHK) for own, x in zip(ids, windows, strict=True)]
    return *input_gradients(dz_BTHK, taps_WHK, ids_BS), jnp.stack(d_taps)


def _by_blocks(size: int, saved: tuple, cotangents: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    taps_WHK, *with_halo, units, scales = saved
    (rows, length, *_), reach, dtype = cotangents[0].shape, len(taps_WHK) - 1, with_halo[0].dtype

    def step(carry: tuple[Array, ...], start: Array) -> tuple[tuple[Array, ...], None]:
        def take(count: int, arrays: Any) -> Any:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, axis=1, allow_negative_indices=False)
            return jax.tree.map(lambda x: cut(x, start, count), arrays)

        inputs = *take(reach + size, with_halo), *take(size, (units, scales, cotangents))
        dx, d_halo, d_taps = _gradients(taps_WHK, *inputs)
        dx += jax.lax.pad(carry[1], 0.0, [(0, 0, 0), (size - reach, 0, 0), (0, 0, 0), (0, 0, 0)])
        dx = jax.lax.dynamic_update_slice_in_dim(
            carry[0], dx.astype(dtype), start, 1, allow_negative_indices=False
        )
        return (dx, d_halo, carry[2] + d_taps), None

    zeros = (jnp.zeros((rows, n, *taps_WHK.shape[1:]), kind) for n, kind in ((length, dtype), (reach, "f4")))
    start = *zeros, jnp.zeros(taps_WHK.shape, jnp.float32)
    (dx, d_halo, d_taps), _ = jax.lax.scan(step, start, jnp.arange(0, length, size), reverse=True)
    return dx, d_halo.astype(dtype), d_taps.astype(taps_WHK.dtype)


def _backward(saved: tuple, cotangents: tuple[Array, ...]) -> tuple:
    length, reach = cotangents[0].shape[1], len(saved[0]) - 1
    size = _IN_CACHE if length % _IN_CACHE == 0 and reach <= _IN_CACHE else length
    on_cpu, whole = (functools.partial(_by_blocks, each) for each in (size, length))
    # Else XLA recomputes during the forward pass, and keeps the result.
    inputs = jax.lax.optimization_barrier((saved, cotangents))
    return *jax.lax.platform_dependent(*inputs, cpu=on_cpu, default=whole), None


@jax.custom_vjp
def xla_qkv(x_BTHK: Array, halo_BWHK: Array, taps_WHK: Array, ids_BS: Array) -> tuple[Array, ...]:
    return _forward(x_BTHK, halo_BWHK, taps_WHK, ids_BS)[0]


xla_qkv.defvjp(_forward, _backward)
