"""What one device does in a step, read from the traced program."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from k3train.config.execution import MeshConfig
from k3train.core.amounts import Amounts
from k3train.core.mesh import AXES, device_count
from k3train.ops.blocks import trips_p
from k3train.parallel.links import sent_within
from k3train.trainer.cluster.collectives import KINDS


def _trips(equation: Any) -> float | None:
    """How often an equation runs its body. A `while` must say so itself."""
    if equation.primitive.name != "while":
        return equation.params["length"] if equation.primitive.name == "scan" else 1
    body = equation.params["body_jaxpr"].eqns
    return next((each.params["trips"] for each in body if each.primitive is trips_p), None)


def _total(jaxpr: Any, cost: Callable[[Any], dict[str, float]]) -> Amounts:
    total = Amounts()
    for equation in jaxpr.eqns:
        total.add(cost(equation))
        inner = [_total(body, cost) for body in core.jaxprs_in_params(equation.params)]
        if equation.primitive.name == "cond":
            inner = [max(inner, key=Amounts.total)]
        for name, amount in (item for part in inner for item in part.items()):
            if (trips := _trips(equation)) is None:
                raise ValueError(f"a loop of unknown length holds {name}; write it with block_loop")
            total[name] += round(amount * trips)
    return total


def _live(closed: Any) -> Any:
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))[0]


def _bytes(variables: Any) -> int:
    return sum(variable.aval.size * variable.aval.dtype.itemsize for variable in variables)


def _sent(equation: Any) -> int:
    """What a device gives to a collective. A ragged one is taken to send all that it could."""
    return _bytes(equation.invars[:1] if equation.primitive.name == "ragged_all_to_all" else equation.invars)


def flops_by_precision(closed_jaxpr: Any) -> Amounts:
    """Every matmul times its loops' trip counts, with the most padding of tiles and one document a row.

    `tf32` is float32 at the default precision, which an accelerator rounds.
    """

    def cost(equation: Any) -> dict[str, float]:
        if equation.primitive.name != "dot_general":
            return {}
        contracted = equation.params["dimension_numbers"][0][0]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        name = max((x.aval.dtype for x in equation.invars), key=lambda dtype: dtype.itemsize).name
        rounded = name == "float32" and "HIGHEST" not in str(equation.params["precision"])
        return {"tf32" if rounded else name: 2 * depth * equation.outvars[0].aval.size}

    return _total(_live(closed_jaxpr), cost)


def matmul_flops(closed_jaxpr: Any) -> float:
    return flops_by_precision(closed_jaxpr).total()


def collective_bytes(closed_jaxpr: Any) -> dict[str, float]:
    """By kind: the larger of each collective's input and output, times its loops' trip counts."""

    def cost(equation: Any) -> dict[str, float]:
        name = equation.primitive.name
        return {name: max(_sent(equation), _bytes(equation.outvars))} if name in KINDS else {}

    return dict(_total(_live(closed_jaxpr), cost))


def bytes_by_link(closed_jaxpr: Any, mesh: MeshConfig, kinds: tuple[str, ...] = KINDS) -> Amounts:
    """What a device sends in its domain (`near`) and out of it (`far`), and trades with its `host`."""
    ids = np.arange(device_count(mesh)).reshape([getattr(mesh, axis) for axis in AXES])

    def cost(equation: Any) -> dict[str, float]:
        name, params = equation.primitive.name, equation.params
        if name == "device_put":
            moves = zip(equation.invars, params["devices"], strict=True)
            return {"host": _bytes(x for x, to in moves if isinstance(to, jax.memory.Space))}
        if name not in kinds:
            return {}
        axes = [AXES.index(axis) for axis in np.atleast_1d(params.get("axis_name", params.get("axes")))]
        ranks = np.moveaxis(ids, axes, range(len(axes))).reshape(math.prod(np.take(ids.shape, axes)), -1)[
            :, 0
        ]
        groups = params.get("perm") or params.get("axis_index_groups") or [range(len(ranks))]
        return sent_within(ranks[np.array(groups)], mesh.domain or ids.size, name, _sent(equation))

    return _total(_live(closed_jaxpr), cost).positive()


def device_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    stored = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return stored + memory.temp_size_in_bytes
