"""Dispatch across hosts: every rank gathers all ranks' tokens, and the results are reduced back to them.

With 16 experts a token and 4 hosts, a token needs nearly every host. So it crosses once to each, whatever it
chose: all shapes are static, and there is no ragged exchange. Within a domain, each rank lends its busiest
experts to all, and their pairs are dealt to the ranks that have least to do. A rank works through its pairs
in a pass that holds a little over the mean, and any others in a loop with no collective. None is dropped.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.mesh import near_sizes
from k3train.ops.blocks import block_loop
from k3train.ops.buffers import ALWAYS_SAVED, gradients_together, saved_as
from k3train.ops.grouped_matmul.network import run_network
from k3train.ops.grouped_matmul.sums import sum_by_token
from k3train.ops.grouped_matmul.tiles import (
    Tiles,
    most_tiles,
    number_by_expert,
    sort_into_tiles,
    take_rows,
    tile_size,
)
from k3train.ops.routing import count_by_expert
from k3train.ops.situ import SituGlu
from k3train.parallel.links import Hop, hops
from k3train.parallel.weights import wire_type

# The first pass has room for this share of the mean load more, and a later pass for this share of the first.
_SLACK, _LATER = 1 / 8, 1 / 4


def loans_of(own: int, mesh: MeshConfig) -> int:
    """How many experts each rank lends."""
    return min(mesh.loans, own) if near_sizes(mesh)["expert"] > 1 else 0


def deal(counts_NE: Array, loans: int) -> tuple[Array, Array]:
    """From the pairs of each expert of a domain's ranks: the experts `[N, loans]` that each rank lends.

    And the edges `[N + 1]` of the ranks' shares of those experts' pairs, which level their loads.
    """
    lent_pairs, lent_NL = jax.lax.top_k(counts_NE, loans)
    fixed_N, pool = counts_NE.sum(1) - lent_pairs.sum(1), lent_pairs.sum()
    ranks_N = jnp.arange(1, len(fixed_N) + 1)
    level = ((pool + jnp.sort(fixed_N).cumsum() + ranks_N - 1) // ranks_N).min()
    return lent_NL, jnp.minimum(jnp.pad(jnp.maximum(level - fixed_N, 0).cumsum(), (1, 0)), pool)


def _slots(experts_GK: Array, counts_E: Array, own: int, mesh: MeshConfig) -> tuple[Array, Array]:
    """Each pair's slot among the experts that this rank holds, or one past them; and those that it lends."""
    rank, near, loans = jax.lax.axis_index("expert"), near_sizes(mesh)["expert"], loans_of(own, mesh)
    pooled = near * loans
    slots_GK = jnp.where(experts_GK // own == rank, experts_GK % own, own + pooled)
    if not loans:
        return slots_GK, jnp.zeros(0, jnp.int32)
    domain, place = jnp.divmod(rank, near)
    lent_NL, edges = deal(counts_E.reshape(-1, near, own)[domain], loans)
    matches = experts_GK[..., None] == (lent_NL + own * (domain * near + jnp.arange(near)[:, None])).ravel()
    pool_GK = jnp.where(matches, jnp.arange(pooled), pooled).min(-1)
    number_GK, sizes = number_by_expert(pool_GK, pooled)
    number_GK += jnp.where(matches, sizes.cumsum() - sizes, 0).sum(-1)
    mine_GK = (edges[place] <= number_GK) & (number_GK < edges[place + 1])
    return jnp.where(pool_GK < pooled, own + jnp.where(mine_GK, pool_GK, pooled), slots_GK), lent_NL[place]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_loans(mesh: MeshConfig, dtype: jnp.dtype, w_E: Array, lent_L: Array) -> Array:
    """This rank's experts, then all that its domain lends. They travel as `dtype`."""
    narrow = w_E.astype(dtype)
    pooled = jax.lax.collapse(_domain(mesh).gather(narrow[lent_L]), 0, 2)
    return jnp.concatenate([narrow, pooled]).astype(w_E.dtype)


def _domain(mesh: MeshConfig) -> Hop:
    return hops(mesh, ("expert",)).near


def _repay(mesh: MeshConfig, dtype: jnp.dtype, lent_L: Array, gradient: Array) -> tuple[Array, None]:
    near = _domain(mesh)
    own, pooled = jnp.split(gradient, [len(gradient) - near.size * len(lent_L)])
    returned = near.scatter_as(pooled.reshape(near.size, -1, *own.shape[1:]), wire_type(None, mesh, dtype))
    # Not a scatter, so that it fuses with whatever reads the gradient.
    for loan, expert in enumerate(lent_L):
        own += jnp.where((jnp.arange(len(own)) == expert)[:, None, None], returned[loan], 0)
    return own, None


_with_loans.defvjp(lambda mesh, dtype, w, lent: (_with_loans(mesh, dtype, w, lent), lent), _repay)


class _Passes(NamedTuple):
    """Cuts a rank's tiles into a first pass, and later ones that most batches do not need."""

    network: SituGlu
    impl: str
    first: int
    counted: float

    @property
    def later(self) -> int:
        return max(int(self.first * _LATER), 1)

    def tiles(self, tiles: Tiles, number: Array | None) -> Tiles:
        """Those of a later pass, counted from 0, or of the first. Empty slots name no pair."""
        start, size = (0, self.first) if number is None else (self.first + number * self.later, self.later)
        index = start + jnp.arange(size)
        rows_NT = tiles.row_of_slot_NT.at[index].get(mode="fill", fill_value=tiles.slot_SK.size)
        experts_N = tiles.expert_N.at[index].get(mode="clip")
        return Tiles(tiles.slot_SK, rows_NT, experts_N, jnp.clip(tiles.used - start, 0, size), self.counted)

    def for_later(self, tiles: Tiles, add: Callable[[Tiles, Any], Any], sums: Any) -> Any:
        count = -(-jnp.maximum(tiles.used - self.first, 0) // self.later)
        return block_loop(0, count, lambda number, sums: add(self.tiles(tiles, number), sums), sums, 0)

    def run(self, inputs: tuple[Array, Array, tuple[Array, ...]], tiles: Tiles) -> Any:
        """One pass's results by slot, and the function from their gradient to those of its three inputs."""

        def products(x_NTL: Array, scales_NT: Array, weights: tuple[Array, ...]) -> Array:
            return run_network(self.network, x_NTL, weights, scales_NT[..., None], tiles, impl=self.impl)

        x_GL, scales_P, weights = inputs
        rows = take_rows(x_GL, tiles.token_of_slot_NT), take_rows(scales_P, tiles.row_of_slot_NT)
        return jax.vjp(products, *rows, tuple(w.astype(jnp.float32) for w in weights))


def _forward(passes: _Passes, x_GL: Array, scales_P: Array, weights: tuple[Array, ...], tiles: Tiles) -> Any:
    inputs = x_GL, scales_P, tuple(w.astype(x_GL.dtype) for w in weights)

    def add(own: Tiles, y_GL: Array) -> Array:
        return y_GL.at[own.token_of_slot_NT].add(passes.run(inputs, own)[0], mode="drop")

    first = passes.tiles(tiles, None)
    y_NTL, pull_back = passes.run(inputs, first)
    y_GL = sum_by_token(y_NTL, first, impl=passes.impl)
    return passes.for_later(tiles, add, y_GL), (inputs, tiles, pull_back)


def _backward(passes: _Passes, saved: Any, dy_GL: Array) -> tuple:
    inputs, tiles, pull_back = saved

    def found(own: Tiles) -> Any:
        return passes.run(inputs, own)[1](take_rows(dy_GL, own.token_of_slot_NT))

    def with_scales(own: Tiles, d_scales_P: Array, d_scales_NT: Array) -> Array:
        return d_scales_P.at[own.row_of_slot_NT].set(d_scales_NT, mode="drop")

    def add_rows(own: Tiles, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        dx_NTL, d_scales_NT, _ = found(own)
        return sums[0].at[own.token_of_slot_NT].add(dx_NTL, mode="drop"), with_scales(
            own, sums[1], d_scales_NT
        )

    # The gradient is not read until the products have been recomputed, so that it travels meanwhile.
    first, (leaves, structure) = passes.tiles(tiles, None), jax.tree.flatten(pull_back)
    by_slot = {at: x for at, x in enumerate(leaves) if x.shape[:2] == first.row_of_slot_NT.shape}
    by_slot, dy_GL = jax.lax.optimization_barrier((by_slot, dy_GL))
    pull_back = jax.tree.unflatten(structure, [by_slot.get(at, x) for at, x in enumerate(leaves)])
    dx_NTL, d_scales_NT, d_weights = pull_back(take_rows(dy_GL, first.token_of_slot_NT))
    # Else XLA takes the scales' sum inside their scatter, from float32 copies of its terms.
    dx_NTL, d_scales_NT = jax.lax.optimization_barrier((dx_NTL, d_scales_NT))
    sums = (
        sum_by_token(dx_NTL, first, impl=passes.impl),
        with_scales(first, jnp.zeros_like(inputs[1]), d_scales_NT),
    )
    # Two loops, so that the rows' gradients can travel while those of the weights are computed.
    d_weights = passes.for_later(tiles, lambda own, x: jax.tree.map(jnp.add, x, found(own)[2]), d_weights)
    return *passes.for_later(tiles, add_rows, sums), d_weights, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_passes(
    passes: _Passes, x_GL: Array, scales_P: Array, weights: tuple[Array, ...], tiles: Tiles
) -> Array:
    """For every gathered token, the sum of those of its pairs that have a slot here."""
    return _forward(passes, x_GL, scales_P, weights, tiles)[0]


_in_passes.defvjp(_forward, _backward)


def run_gathered(
    x_SL: Array,
    scales_SK: Array,
    experts_SK: Array,
    real_S: Array,
    weights: tuple[Array, ...],
    network: SituGlu,
    mesh: MeshConfig,
    impl: str,
) -> Array:
    """`run_experts`. The results are summed in the type of `x`, and padding gets zeros."""
    own, both, pairs = len(weights[0]), hops(mesh, ("expert",)), experts_SK.size
    # Padding tokens are all alike, and would crowd a few experts.
    experts_SK = jnp.where(real_S[:, None], experts_SK, own * mesh.expert)
    counts_E = saved_as(ALWAYS_SAVED, jax.lax.psum(count_by_expert(experts_SK, own * mesh.expert), "expert"))

    def of_all(x: Array) -> Array:
        return jax.lax.collapse(both.gather(x), 0, 3)

    slots_GK, lent_L = _slots(of_all(experts_SK), counts_E, own, mesh)
    if len(lent_L):
        weights = tuple(_with_loans(mesh, x_SL.dtype, w, lent_L) for w in weights)
    # So that the tokens' gradients make both hops beside the matmuls that give the weights'.
    x_SL, weights = gradients_together((x_SL, weights))
    tiles = sort_into_tiles(slots_GK, len(weights[0]), tile_size(pairs, own))
    mean = most_tiles(pairs, len(weights[0]), tile_size(pairs, own))
    first = min(int(mean * (1 + _SLACK)), len(tiles.expert_N))
    passes = _Passes(network, impl, first, mean / first)
    y_GL = _in_passes(passes, of_all(x_SL), of_all(scales_SK).ravel(), weights, tiles)
    return both.scatter(y_GL.reshape(both.near.size, both.far.size, *x_SL.shape))
