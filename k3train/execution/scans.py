"""Runs an irregular sequence of sub-layers with as few traced bodies as `lax.scan` allows.

Weights and statistics are dicts from each kind of sub-layer to a tree stacked in order of use, so what is
stored never depends on the plan.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

ByKind = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Repeat:
    body: "Plan"
    count: int


@dataclasses.dataclass(frozen=True)
class Block:
    """Sub-layers of which only the first can start an AttnRes block."""

    body: "Plan"


Item = str | Repeat | Block
Plan = tuple[Item, ...]


def traced_bodies(plan: Plan) -> int:
    return sum(1 if isinstance(item, str) else traced_bodies(item.body) for item in plan)


@functools.cache
def fold(items: Plan) -> Plan:
    """The nesting of repeats that traces the fewest sub-layers, by dynamic programming over suffixes."""
    best: dict[int, tuple[int, Plan]] = {len(items): (0, ())}
    for start in reversed(range(len(items))):
        options: list[tuple[int, Item, int]] = [(traced_bodies((items[start],)), items[start], 1)]
        for period in range(1, (len(items) - start) // 2 + 1):
            body, count = items[start : start + period], 1
            while items[start + count * period :][:period] == body:
                count += 1
            if count > 1:
                cost = traced_bodies(fold(body))
                options += [(cost, Repeat(fold(body), n), n * period) for n in range(count, 1, -1)]
        cost, first, length = min(options, key=lambda option: option[0] + best[start + option[2]][0])
        best[start] = cost + best[start + length][0], (first, *best[start + length][1])
    return best[0][1]


@functools.cache
def flat_repeats(items: tuple) -> list[tuple[int, int, int]]:
    """The loops, none inside another, that trace the fewest items: each one's start, length and trips."""
    best: dict[int, tuple[int, list]] = {len(items): (0, [])}
    for start in reversed(range(len(items))):
        options = [(1, 1)]
        for period in range(1, (len(items) - start) // 2 + 1):
            count = 1
            while items[start + count * period :][:period] == items[start : start + period]:
                count += 1
                options.append((period, count))
        period, count = min(options, key=lambda loop: loop[0] + best[start + loop[0] * loop[1]][0])
        cost, later = best[start + period * count]
        best[start] = cost + period, [(start, period, count), *later]
    return best[0][1]


def plan_blocks(blocks: Sequence[tuple[str, ...]], scan: bool) -> Plan:
    return fold(tuple(Block(fold(kinds)) for kinds in blocks)) if scan else tuple(map(Block, blocks))


def kinds_in(item: Item) -> list[str]:
    """The sub-layers that an item runs, in order."""
    if isinstance(item, str):
        return [item]
    return [kind for part in item.body for kind in kinds_in(part)] * getattr(item, "count", 1)


def _split(tree: Any, counts: list[int], axis: int) -> list[Any]:
    """A stack, in pieces of so many layers."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = zip(*(jax.lax.split(leaf, counts, axis) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, piece) for piece in pieces]


def share_out(plan: Plan, weights: ByKind, axis: int = 0) -> list[Any]:
    """The stacks, cut into lists nested like the plan, with a leading axis for each enclosing repeat.

    This happens before any scan: a slice taken inside one would be saved at every iteration.
    """
    uses = [collections.Counter(kinds_in(item)) for item in plan]
    shares: list[ByKind] = [{} for _ in plan]
    for kind, tree in weights.items():
        users = [index for index, use in enumerate(uses) if use[kind]]
        for index, piece in zip(
            users, _split(tree, [uses[index][kind] for index in users], axis), strict=True
        ):
            shares[index][kind] = piece

    def nest(item: Item, share: ByKind) -> Any:
        if isinstance(item, str):
            return jax.tree.map(lambda x: x.squeeze(axis), share[item])
        if isinstance(item, Block):
            return share_out(item.body, share, axis)
        share = jax.tree.map(
            lambda x: x.reshape(*x.shape[:axis], item.count, -1, *x.shape[axis + 1 :]), share
        )
        return share_out(item.body, share, axis + 1)

    return [nest(item, share) for item, share in zip(plan, shares, strict=True)]


def concatenate(parts: Sequence[ByKind]) -> ByKind:
    kinds = sorted({kind for part in parts for kind in part})
    return {
        kind: jax.tree.map(lambda *xs: jnp.concatenate(xs), *(part[kind] for part in parts if kind in part))
        for kind in kinds
    }


def run_plan(
    plan: Plan,
    apply: Callable[[Any, Any, Any], tuple[Any, ByKind]],
    carry: Any,
    shares: list[Any],
    outermost: Callable[[Callable], Callable] = lambda body: body,
) -> tuple[Any, ByKind]:
    """`apply(item, carry, its share) -> (carry, its statistics)` for every item but the repeats, in order.

    `outermost` decorates each of this plan's own items, or for a repeat its body.
    """
    stats = []
    for item, share in zip(plan, shares, strict=True):
        if isinstance(item, Repeat):
            carry, found = jax.lax.scan(
                outermost(functools.partial(run_plan, item.body, apply)), carry, share
            )
            found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)
        else:
            carry, found = outermost(functools.partial(apply, item))(carry, share)
        stats.append(found)
    return carry, concatenate(stats)
