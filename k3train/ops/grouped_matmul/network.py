"""The experts' whole network on tiles: one grouped matmul after another, or fused kernels."""

import functools
from collections.abc import Callable

from jax import Array

from k3train.ops.backends import backend, kind_of
from k3train.ops.grouped_matmul.api import grouped_matmul
from k3train.ops.grouped_matmul.tiles import Tiles
from k3train.ops.situ import SituGlu

# (a matrix's input, the matrix as it is given) -> the two as they are multiplied
Prepare = Callable[[Array, Array], tuple[Array, Array]]

BACKENDS = {
    "reference": f"{__name__}:by_reference",
    "xla": f"{__name__}:by_xla",
    "triton": "k3train.ops.grouped_matmul.triton_situ:triton_situ_glu",
}


def _as_given(x: Array, w: Array) -> tuple[Array, Array]:
    return x, w


def run_network(
    network: SituGlu,
    x_NTL: Array,
    weights: tuple[Array, ...],
    scales_NT1: Array,
    tiles: Tiles,
    *,
    impl: str,
    prepare: Prepare = _as_given,
) -> Array:
    """Each tile through its expert. Only a network that rounds nothing has fused kernels."""
    if kind_of(impl) == "triton" and not network.narrow:
        ready = tuple(prepare(x_NTL, w)[1] for w in weights)
        return backend(BACKENDS, impl)(network, x_NTL, ready, scales_NT1, tiles)
    return network(x_NTL, weights, lambda x, w: grouped_matmul(*prepare(x, w), tiles, impl=impl), scales_NT1)


by_reference, by_xla = (functools.partial(run_network, impl=impl) for impl in ("reference", "xla"))
