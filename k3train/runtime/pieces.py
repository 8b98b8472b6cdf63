"""Cuts a traced step into programs that run one after another, so that what repeats is compiled once.

XLA inlines every call, so an unrolled stack takes as long to compile as it is deep. Its pieces are few.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Piece(NamedTuple):
    """A function from arrays to a list of arrays."""

    function: Callable
    inputs: list[jax.ShapeDtypeStruct]
    outputs: list[jax.ShapeDtypeStruct]
    is_glue: bool
    """Whether it lies between shared functions. Such a piece has many kernels, and they are plain."""
    donated: tuple[int, ...] = ()


class Plan(NamedTuple):
    arguments: int
    pieces: list[Piece]
    calls: list[tuple[int, list[int]]]
    """A piece, and its inputs. Values are numbered: the step's arguments, and then each call's results."""
    results: Any
    """The tree of the step's results, which are the last call's."""


def _signature(jaxpr: Any) -> Hashable:
    """Equal for jaxprs that differ only in their variables' names."""
    numbers: dict[core.Var, int] = collections.defaultdict(itertools.count().__next__)

    def atom(x: Any) -> tuple:
        return x.aval, numbers[x] if isinstance(x, core.Var) else np.asarray(x.val).tobytes()

    def equation(each: Any) -> tuple:
        params = dict(each.params)
        if each.primitive.name in ("custom_jvp_call", "custom_vjp_call"):  # Nothing will use their rules.
            body = params["call_jaxpr"]
            params = {"body": _signature(body.jaxpr), "consts": tuple(map(id, body.consts))}
        elif each.primitive.name in ("checkpoint", "remat2"):  # Each has a new copy of its body.
            params["jaxpr"] = _signature(params["jaxpr"])
        return each.primitive, each.ctx, frozenset(params.items()), *map(atom, (*each.invars, *each.outvars))

    return tuple(map(atom, jaxpr.invars)), tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def _part(jaxpr: Any, equations: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """Some of its equations, with an input for whatever else they or the outputs need."""
    made = {x for each in equations for x in each.outvars}
    used = itertools.chain(*(each.invars for each in equations), outputs)
    inputs = list(dict.fromkeys(x for x in used if isinstance(x, core.Var) and x not in made))
    return jaxpr.replace(constvars=[], invars=inputs, outvars=list(outputs), eqns=list(equations))


def _calls(equation: Any, names: Collection[str]) -> bool:
    return "jaxpr" in equation.params and equation.params.get("name") in names


def _parts(jaxpr: Any, shared: Collection[str]) -> list[Any]:
    """Each call of a `shared` function alone, and the equations between them. The last gives the results."""
    runs = itertools.groupby(jaxpr.eqns, lambda each: _calls(each, shared) and id(each))
    *groups, last = (list(run) for _, run in runs)
    parts = [_part(jaxpr, last, jaxpr.outvars)]
    wanted = set(parts[0].invars)
    for group in reversed(groups):
        parts.append(_part(jaxpr, group, [x for each in group for x in each.outvars if x in wanted]))
        wanted.update(parts[-1].invars)
    return parts[::-1]


def _function(jaxpr: Any, constants: Mapping[core.Var, Any]) -> Callable:
    """Of those inputs that are not `constants`."""

    def function(*arrays: Any) -> list:
        given = iter(arrays)
        return jax.core.eval_jaxpr(
            jaxpr, [], *(constants[x] if x in constants else next(given) for x in jaxpr.invars)
        )

    return function


def described(x: Any, mesh: Mesh, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec), weak_type=x.weak_type)


class _Builder:
    """Collects calls in order. A jaxpr's variables are known by their ids, as literals have no hash."""

    def __init__(self, step: Any, mesh: Mesh, shared: Collection[str]) -> None:
        self._mesh, self._shared = mesh, shared
        self._constants = dict(zip(step.jaxpr.constvars, step.consts, strict=True))
        self._numbers = {id(x): at for at, x in enumerate(step.jaxpr.invars)}
        self._values = [described(x.aval, mesh, x.aval.sharding.spec) for x in step.jaxpr.invars]
        self.pieces: dict[Hashable, tuple[int, Piece]] = {}
        self.calls: list[tuple[int, list[int]]] = []

    def _add(self, key: Hashable, function: Callable, part: Any, outputs: Sequence, specs: Any) -> None:
        numbers = [self._numbers[id(x)] for x in part.invars if x not in self._constants]
        is_glue = bool(self._shared) and not any(_calls(each, self._shared) for each in part.eqns)
        made = [described(x.aval, self._mesh, spec) for x, spec in zip(outputs, specs, strict=True)]
        piece = Piece(function, [self._values[at] for at in numbers], made, is_glue)
        self.calls.append((self.pieces.setdefault(key, (len(self.pieces), piece))[0], numbers))
        self._numbers |= {id(x): at for at, x in enumerate(outputs, len(self._values))}
        self._values += made

    def add(self, part: Any, specs: Any) -> None:
        self._add(len(self.calls), _function(part, self._constants), part, part.outvars, specs)

    def add_shard_map(self, mapped: Any) -> None:
        """Between its pieces, an array that claims to be the same on all devices is each one's own."""
        body, own = mapped.params["jaxpr"], PartitionSpec()
        self._numbers |= {
            id(x): self._numbers[id(y)] for x, y in zip(body.invars, mapped.invars, strict=True)
        }
        specs, parts = (
            dict(zip(body.invars, mapped.params["in_specs"], strict=True)),
            _parts(body, self._shared),
        )
        for part in parts:
            ins = tuple(specs.get(x, own) for x in part.invars)
            outputs, outs = part.outvars, [own] * len(part.outvars)
            if part is parts[-1]:
                outputs, outs = mapped.outvars, list(mapped.params["out_specs"])
            run = jax.shard_map(
                _function(part, {}), mesh=self._mesh, in_specs=ins, out_specs=outs, check_vma=False
            )
            self._add((_signature(part), ins, tuple(outs)), run, part, outputs, outs)


def cut(traced: jax.stages.Traced, mesh: Mesh, shardings: Any, shared: Collection[str]) -> Plan:
    """Cuts around the jitted functions that are named in `shared`, within the step's first `shard_map`.

    With no names there is one piece. `shardings` are those of the results, as `jax.jit` takes them.
    """
    jaxpr, found = traced.jaxpr.jaxpr, _Builder(traced.jaxpr, mesh, shared)
    start = [each.primitive.name for each in jaxpr.eqns].index("shard_map") + 1 if shared else 0
    last = _part(jaxpr, jaxpr.eqns[start:], jaxpr.outvars)
    if shared:
        *before, mapped = jaxpr.eqns[:start]
        made = {x for each in before for x in each.outvars}
        arguments = set(map(id, jaxpr.invars))
        wanted = [x for x in mapped.invars if id(x) not in arguments] + [x for x in last.invars if x in made]
        found.add(_part(jaxpr, before, wanted), [x.aval.sharding.spec for x in wanted])
        found.add_shard_map(mapped)
    specs = [x.spec for x in jax.tree.leaves(jax.tree.broadcast(shardings, traced.out_info))]
    found.add(last, specs)
    *pieces, final = (piece for _, piece in found.pieces.values())
    given = {at for at, x in enumerate(jax.tree.leaves(traced.args_info)) if x.donated}
    donated = tuple(at for at, number in enumerate(found.calls[-1][1]) if number in given)
    return Plan(
        len(jaxpr.invars),
        [*pieces, final._replace(donated=donated)],
        found.calls,
        jax.tree.structure(traced.out_info),
    )
