"""Collectives in two hops, so that as little as can be crosses the slow links.

The devices of a collective form `F` domains of `N`, which share fast links. The far hop joins the devices
that have the same place in their domains, and carries only their own pieces. The near hop stays in a domain.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.config.execution import MeshConfig
from k3train.core.amounts import Amounts
from k3train.core.mesh import AXES, active, device_count, near_sizes
from k3train.parallel.exchange import all_to_all


class Hop(NamedTuple):
    axes: tuple[str, ...]
    size: int
    groups: Any
    """As `axis_index_groups`. None if the hop joins all the devices along `axes`."""

    def gather(self, x: Array) -> Array:
        if self.size == 1:
            return x[None]
        return jax.lax.all_gather(x[None], self.axes, axis_index_groups=self.groups, tiled=True)

    def scatter(self, x: Array) -> Array:
        """The transpose of `gather`. The sum is taken on the way, in the type of `x`."""
        if self.size == 1:
            return x[0]
        return jax.lax.psum_scatter(x, self.axes, axis_index_groups=self.groups, tiled=True)[0]

    def scatter_as(self, x: Array, dtype: DTypeLike) -> Array:
        """`scatter` whose terms travel as `dtype`, and are summed in float32 where they arrive."""
        if self.size == 1 or jnp.dtype(dtype) == jnp.float32:
            return self.scatter(x.astype(jnp.float32))
        return all_to_all(x.astype(dtype), self.axes, 0, 0, self.groups).sum(0, dtype=jnp.float32)


class Hops(NamedTuple):
    near: Hop
    far: Hop

    def gather(self, x: Array) -> Array:
        """`[N, F, ...]`. Along the axes, in the mesh's order, device `f * N + n` gave piece `[n, f]`."""
        return self.near.gather(self.far.gather(x))

    def scatter(self, x_NF: Array) -> Array:
        return self.far.scatter(self.near.scatter(x_NF))

    def scatter_as(self, x_NF: Array, dtype: DTypeLike) -> Array:
        return self.far.scatter_as(self.near.scatter_as(x_NF, dtype), dtype)

    def sent(self, piece: float) -> Amounts:
        """The bytes that a device sends by link in any of those, if a piece has so many."""
        far, near = self.far.size, self.near.size
        return Amounts(far=piece * (far - 1), near=piece * far * (near - 1))


def hops(mesh: MeshConfig, axes: tuple[str, ...]) -> Hops:
    axes = tuple(axis for axis in active(mesh, AXES) if axis in axes)
    total, near = device_count(mesh, axes), math.prod(near_sizes(mesh)[axis] for axis in axes)
    ranks_FN = np.arange(total).reshape(-1, near)
    split = 1 < near < total
    return Hops(*(Hop(axes, x.shape[1], x.tolist() if split else None) for x in (ranks_FN, ranks_FN.T)))


def _link_bytes(kind: str, size: float, devices: int, near: int) -> dict[str, float]:
    """What a device sends over each link, in a collective to which it gives `size` bytes.

    `near` of the `devices` are in its domain. A gather or a sum over both kinds of link is taken to run as
    rings, which share the domain's links to the network evenly.
    """
    if kind.endswith("all_to_all"):
        return {"near": size * (near - 1) / devices, "far": size * (devices - near) / devices}
    if kind == "ppermute":  # It is as slow as its slowest pair.
        return {"near" if near == devices else "far": size}
    ring = size * (devices - 1) / devices
    sent = {"all_gather": devices * ring, "reduce_scatter": ring}.get(kind, 2 * ring)
    far = 0 if near == devices else sent / near
    return {"near": sent - far, "far": far}


def sent_within(groups: Any, domain: int, kind: str, size: float) -> dict[str, float]:
    """By link, for a collective whose groups, or pairs, are given by the devices' places in the mesh."""
    domains = np.asarray(groups) // domain
    return _link_bytes(kind, size, domains.shape[1], int((domains == domains[:, :1]).sum(1).min()))


def sent_along(mesh: MeshConfig, axes: tuple[str, ...], **sizes: float) -> Amounts:
    """The same for collectives along whole `axes`, given as `kind=size`."""
    devices, near = device_count(mesh, axes), math.prod(near_sizes(mesh)[axis] for axis in axes)
    total = Amounts()
    for kind, size in sizes.items() if devices > 1 else ():
        total.add(_link_bytes(kind, size, devices, near))
    return total
