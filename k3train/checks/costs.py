"""What one device does in a step, read from the traced or the compiled program."""

import collections
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend import core
from jax.interpreters import partial_eval

from k3train.ops.blocks import trips_p
from k3train.trainer.cluster.collectives import KINDS

_COMPILED = re.compile(
    r" = (.*?) ((?:ragged-)?all-to-all|all-gather|all-reduce|collective-permute|reduce-scatter)(?:-start)?\("
)


def _trips(equation: Any) -> float | None:
    """How often an equation runs its body. A `while` must say so itself."""
    if equation.primitive.name != "while":
        return equation.params["length"] if equation.primitive.name == "scan" else 1
    body = equation.params["body_jaxpr"].eqns
    return next((each.params["trips"] for each in body if each.primitive is trips_p), None)


def _total(jaxpr: Any, cost: Callable[[Any], dict[str, float]]) -> collections.Counter:
    total: collections.Counter = collections.Counter()
    for equation in jaxpr.eqns:
        total.update(cost(equation))
        inner = [_total(body, cost) for body in core.jaxprs_in_params(equation.params)]
        if equation.primitive.name == "cond":
            inner = [max(inner, key=collections.Counter.total)]
        for name, amount in (item for part in inner for item in part.items()):
            if (trips := _trips(equation)) is None:
                raise ValueError(f"a loop of unknown length holds {name}; write it with block_loop")
            total[name] += round(amount * trips)
    return total


def _live(closed: Any) -> Any:
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))[0]


def matmul_flops(closed_jaxpr: Any) -> float:
    """Every matmul times its loops' trip counts, with all expert tiles in use and one document a row."""

    def cost(equation: Any) -> dict[str, float]:
        if equation.primitive.name != "dot_general":
            return {}
        contracted = equation.params["dimension_numbers"][0][0]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return {"matmuls": 2 * depth * equation.outvars[0].aval.size}

    return _total(_live(closed_jaxpr), cost).total()


def collective_bytes(closed_jaxpr: Any) -> dict[str, float]:
    """By kind: the larger of each collective's input and output, times its loops' trip counts."""

    def size(variables: Any) -> int:
        return sum(variable.aval.size * variable.aval.dtype.itemsize for variable in variables)

    def cost(equation: Any) -> dict[str, float]:
        name = equation.primitive.name
        if name not in KINDS:
            return {}
        inputs = equation.invars[:1] if name == "ragged_all_to_all" else equation.invars
        return {name: max(size(inputs), size(equation.outvars))}

    return dict(_total(_live(closed_jaxpr), cost))


def device_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    stored = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return stored + memory.temp_size_in_bytes


class Collective(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    bytes: int


def compiled_collectives(text: str) -> list[Collective]:
    """Each array in the result of each collective of `compiled.as_text()`, once."""
    found = []
    for results, kind in _COMPILED.findall(text):
        for bits, sizes in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", results):
            shape = tuple(int(size) for size in sizes.split(",") if size)
            found.append(Collective(kind, shape, math.prod(shape) * int(bits or 8) // 8))
    return found
