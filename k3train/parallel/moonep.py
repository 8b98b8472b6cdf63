"""MoonEP's planner: every rank computes the same number of token-expert pairs, by borrowing experts.

Expert `e` lives on rank `e // (E / R)`. All ranks derive the same plan from the same counts. Both loops take
the most trips that they can need, since a GPU would ask its host after each whether to go on. Those that
are left over move nothing.
"""

import jax
import jax.numpy as jnp
from jax import Array


def homes(experts: int, ranks: int) -> Array:
    """`[E, R]`, true where the expert lives."""
    return jnp.arange(experts)[:, None] // (experts // ranks) == jnp.arange(ranks)


def allocate_at_home(counts_RE: Array) -> Array:
    """Plain expert parallelism. `[E, R]`: how many of each expert's pairs each rank computes."""
    return homes(*counts_RE.shape[::-1]) * counts_RE.sum(0)[:, None]


def _quotas(excess_R: Array) -> Array:
    """`[giver, receiver]`. A receiver is filled in one go, so it borrows from one rank only."""

    def fill(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        excess, quota = state
        giver, receiver = jnp.argmax(excess), jnp.argmin(excess)
        room = -excess[receiver]
        return excess.at[giver].add(-room).at[receiver].set(0), quota.at[giver, receiver].set(room)

    start = excess_R, jnp.zeros((len(excess_R),) * 2, excess_R.dtype)
    return jax.lax.fori_loop(0, len(excess_R) - 1, fill, start)[1]


def _give_away(own_pairs: Array, quota_R: Array) -> Array:
    """`[own experts, R]`: one rank's gifts, the busiest expert to the largest quota each time."""

    def give(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, quota, given = state
        expert, receiver = jnp.argmax(left), jnp.argmax(quota)
        amount = jnp.minimum(left[expert], quota[receiver])
        given = given.at[expert, receiver].add(amount)
        return left.at[expert].add(-amount), quota.at[receiver].add(-amount), given

    start = own_pairs, quota_R, jnp.zeros((len(own_pairs), len(quota_R)), own_pairs.dtype)
    return jax.lax.fori_loop(0, most_loans(len(own_pairs), len(quota_R)), give, start)[2]


def allocate(counts_RE: Array) -> Array:
    """`[E, R]`: how many of each expert's pairs each rank computes. All ranks have as many pairs."""
    ranks, experts = counts_RE.shape
    pairs = counts_RE.sum(0).reshape(ranks, -1)
    given_ER = jax.vmap(_give_away)(pairs, _quotas(pairs.sum(1) - counts_RE[0].sum())).reshape(experts, ranks)
    return given_ER + homes(experts, ranks) * (pairs.ravel() - given_ER.sum(1))[:, None]


def most_loans(own_experts: int, ranks: int) -> int:
    """How many copies one rank can have to lend: each gift uses up an expert or a receiver's quota."""
    return own_experts + ranks - 2


def weight_slots(alloc_ER: Array) -> Array:
    """`[E, R]`: where each rank holds each expert that it uses. Its own come first, then loans by size."""
    experts, ranks = alloc_ER.shape
    at_home, own = homes(experts, ranks), experts // ranks
    by_size = jnp.argsort(jnp.argsort(jnp.where(at_home, 1, -alloc_ER), axis=0), axis=0)
    return jnp.where(at_home, jnp.arange(experts)[:, None] % own, own + by_size)
