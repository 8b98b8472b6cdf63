"""Compiles the pieces of a step for CPUs, and runs them in arrays that are used again."""

import collections
import concurrent.futures
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from k3train.core.flags import quick_cpu_options
from k3train.runtime.pieces import Piece, Plan

Kind = jax.ShapeDtypeStruct
_BYTES_WORTH_KEEPING = 2**15


class _Call(NamedTuple):
    piece: int
    inputs: list[int]
    taken: list[Kind]
    """From the pool, for its results."""
    returned: dict[int, Kind]
    """The values that no later call reads."""


def _is_kept(x: Kind) -> bool:
    return x.size * x.dtype.itemsize >= _BYTES_WORTH_KEEPING and not x.weak_type


def _with_pool(plan: Plan, spares: list[list[Kind]]) -> list[_Call]:
    made = [x for piece, _ in plan.calls[:-1] for x in plan.pieces[piece].outputs]
    last_use = {number: at for at, (_, inputs) in enumerate(plan.calls) for number in inputs}
    calls = [_Call(piece, inputs, spares[piece], {}) for piece, inputs in plan.calls]
    for number, kind in enumerate(made, plan.arguments):
        if _is_kept(kind):
            calls[last_use.get(number, -1)].returned[number] = kind
    return calls


def _lower(piece: Piece, spares: list[Kind]) -> jax.stages.Lowered:
    """It also takes `spares`, and writes its results over them."""
    count = len(piece.inputs)

    def train_step(*arrays: jax.Array) -> list[jax.Array]:
        return list(piece.function(*arrays[:count]))

    return jax.jit(
        train_step,
        out_shardings=[x.sharding for x in piece.outputs],
        donate_argnums=(*piece.donated, *range(count, count + len(spares))),
        keep_unused=True,
    ).lower(*piece.inputs, *spares)


class PlannedStep:
    """Arrays that pass between pieces come from a pool. Freed, they would leave holes that none fits."""

    def __init__(self, plan: Plan, options: dict[str, Any]) -> None:
        spares = [*(list(filter(_is_kept, piece.outputs)) for piece in plan.pieces[:-1]), []]
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "compile") as threads:
            compiling = [  # The last takes the longest.
                threads.submit(
                    _lower(piece, own).compile, options | (quick_cpu_options() if piece.is_glue else {})
                )
                for piece, own in zip(plan.pieces[::-1], spares[::-1], strict=True)
            ]
            self.programs = [each.result() for each in reversed(compiling)]
        self._calls, self._results = _with_pool(plan, spares), plan.results
        self._pool: dict[Kind, list[jax.Array]] = {}

    def _filled_pool(self) -> dict[Kind, list[jax.Array]]:
        held, most = collections.Counter[Kind](), collections.Counter[Kind]()
        for call in self._calls:
            held.update(call.taken)
            most |= held
            held.subtract(call.returned.values())
        shardings = [[kind.sharding] * count for kind, count in most.items()]
        zeros = jax.jit(
            lambda: [[jnp.zeros(x.shape, x.dtype)] * n for x, n in most.items()], out_shardings=shardings
        )
        return dict(zip(most, zeros(), strict=True)) if most else {}

    def __call__(self, *arguments: Any) -> Any:
        pool, self._pool = self._pool or self._filled_pool(), {}  # After an error, it is made anew.
        made: list[jax.Array]
        values, made = jax.tree.leaves(arguments), []
        for piece, inputs, taken, returned in self._calls:
            given = *(values[number] for number in inputs), *(pool[kind].pop() for kind in taken)
            before, made = made, self.programs[piece](*given)
            jax.block_until_ready(before[:1])  # CPU devices deadlock when very many programs are queued.
            values += made
            for number, kind in returned.items():
                pool[kind].append(values[number])
        self._pool = pool
        return jax.tree.unflatten(self._results, made)
