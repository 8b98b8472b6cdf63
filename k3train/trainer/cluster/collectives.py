"""Finds the collectives of a traced step, and tries each, forward and backward, against NumPy's answer."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.parallel.exchange import all_to_all, emulated_ragged_all_to_all, packed_slices
from k3train.trainer.program import equations

# Each kind of collective, and the one that carries its gradient back.
_BACKWARD = {
    "all_gather": "reduce_scatter",
    "all_to_all": "all_to_all",
    "pmax": None,
    "ppermute": "ppermute",
    "psum": "psum",
    "ragged_all_to_all": "ragged_all_to_all",
    "reduce_scatter": "all_gather",
}
KINDS = tuple(_BACKWARD)
_SUMS = ("psum", "reduce_scatter")
# Large enough for NCCL to use the protocol that it uses for a layer's weights.
_MOST_BYTES = 2**23
_WIDTH, _TABLE_ROWS, _TERMS = 128, 8191, 16


@dataclasses.dataclass(frozen=True, order=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    dtype: str
    pairs: tuple[tuple[int, int], ...] = ()
    """A `ppermute`'s sources and destinations."""
    groups: tuple[tuple[int, ...], ...] = ()
    """If it is one hop of two, the ranks along `axes` that it joins."""

    def __str__(self) -> str:
        hop = f", in groups such as {self.groups[0][:2]}..." if self.groups else ""
        return f"{self.kind} of {self.dtype} over {' x '.join(self.axes)}{hop}"


def used_by(traced: jax.stages.Traced, mesh: Mesh) -> dict[Collective, int]:
    """Each collective, with the elements of its largest array. Small types count as int32."""
    wide = tuple(axis for axis in mesh.axis_names if mesh.shape[axis] > 1)
    # Outside the `shard_map` the compiler adds sums of its own, such as that of the gradient's norm.
    found = {Collective("psum", wide, "float32"): 1} if wide else {}
    for equation in equations(traced.jaxpr.jaxpr):
        if (kind := equation.primitive.name) not in KINDS:
            continue
        names = equation.params.get("axis_name", equation.params.get("axes"))
        axes = tuple(axis for axis in (names if isinstance(names, tuple) else [names]) if axis in wide)
        for given, result in zip(equation.invars, equation.outvars if axes else (), strict=False):
            dtype = name if (name := result.aval.dtype.name) in ("float32", "bfloat16") else "int32"
            groups = tuple(map(tuple, equation.params.get("axis_index_groups") or ()))
            each = Collective(kind, axes, dtype, tuple(equation.params.get("perm", ())), groups)
            found[each] = max(found.get(each, 1), given.aval.size, result.aval.size)
    return dict(sorted(found.items()))


@functools.cache
def _table(dtype: str) -> np.ndarray:
    """Whole numbers, so small that `dtype` holds a sum of `_TERMS` exactly, in whatever order it is added."""
    top = 2 ** (8 if dtype == "bfloat16" else 24) // _TERMS
    return np.random.default_rng(0).integers(1, top, (_TABLE_ROWS, _WIDTH), np.int32)


class _Trial:
    """One collective in one direction. Devices are numbered as the flattened mesh has them."""

    def __init__(self, collective: Collective, elements: int, mesh: Mesh, backward: bool) -> None:
        self.collective, self.backward, self.dtype = collective, backward, jnp.dtype(collective.dtype)
        self.kind = _BACKWARD[collective.kind] if backward else collective.kind
        dims = [mesh.axis_names.index(axis) for axis in collective.axes]
        grid = np.moveaxis(np.arange(mesh.size).reshape(mesh.devices.shape), dims, range(-len(dims), 0))
        lines = grid.reshape(-1, math.prod(mesh.shape[axis] for axis in collective.axes))
        groups = lines[:, np.array(collective.groups)] if collective.groups else lines
        self.ranks = ranks = groups.shape[-1]
        self.groups = groups.reshape(-1, ranks)
        rows = -(-min(elements, _MOST_BYTES // self.dtype.itemsize) // _WIDTH)
        self.piece = max(rows // ranks, 3 if self.kind == "ragged_all_to_all" else 1)
        is_cut = self.kind not in ("psum", "pmax", "ppermute")
        self.rows = self.piece if self.kind == "all_gather" else ranks * self.piece if is_cut else rows
        if self.kind == "ragged_all_to_all":
            self.sizes_RR = np.random.default_rng(0).integers(1, self.piece + 1, (ranks, ranks), np.int32)
            self.sizes_RR[0, 1] = 0

    def values(self, device: int, rows: np.ndarray) -> np.ndarray:
        return _table(self.collective.dtype)[(2654435761 * int(device) + rows) % _TABLE_ROWS]

    def _adds(self, rank: int, rows: np.ndarray) -> np.ndarray:
        """In a sum, each row has at most `_TERMS` ranks that give more than zeros."""
        return (rows + rank) % -(-self.ranks // _TERMS) == 0

    def _place(self, device: int) -> tuple[np.ndarray, int]:
        (group,), (rank,) = np.nonzero(self.groups == device)
        return self.groups[group], int(rank)

    def given(self, device: int) -> np.ndarray:
        rows = np.arange(self.rows)
        values = self.values(device, rows)
        if self.kind in (*_SUMS, "pmax"):
            values[~self._adds(self._place(device)[1], rows)] = 0
        return values.astype(self.dtype)

    def answer(self, device: int) -> np.ndarray:
        (group, own), rows = self._place(device), np.arange(self.rows)
        mine = own * self.piece + np.arange(self.piece)
        if self.kind in ("all_gather", "all_to_all"):
            return np.concatenate(
                [self.values(x, rows if self.kind == "all_gather" else mine) for x in group]
            )
        rows = mine if self.kind == "reduce_scatter" else rows
        result = np.zeros((len(rows), _WIDTH), np.int32)
        if self.kind == "ppermute":
            for source, destination in (
                pair[::-1] if self.backward else pair for pair in self.collective.pairs
            ):
                if destination == own:
                    result = self.values(group[source], rows)
        elif self.kind == "ragged_all_to_all":
            sizes = self.sizes_RR.T if self.backward else self.sizes_RR
            parts = [
                self.values(x, sent[:own].sum() + rows[: sent[own]])
                for x, sent in zip(group, sizes, strict=True)
            ]
            result[: sizes[:, own].sum()] = np.concatenate(parts)
        else:
            combine = np.maximum if self.kind == "pmax" else np.add
            for rank, member in enumerate(group):
                at = np.flatnonzero(self._adds(rank, rows))
                result[at] = combine(result[at], self.values(member, rows[at]))
        return result

    def fault(self, *results: Array) -> str | None:
        """What is wrong on the first of this process's devices that lacks the answer."""
        for shards in zip(*(result.addressable_shards for result in results), strict=True):
            answer = self.answer(shards[0].index[0].start // len(shards[0].data)).astype(np.float32)
            if count := max(np.count_nonzero(np.asarray(x.data, np.float32) != answer) for x in shards):
                return (
                    f"{self.collective}, {'backward' if self.backward else 'forward'}: {count:,} of "
                    f"{answer.size:,} values on device {shards[0].device.id}"
                )
        return None

    def run(self, x: Array, platform: str) -> Array:
        """On the device. The backward direction is JAX's own transpose of the forward one."""
        forward = functools.partial(self._forward, platform=platform)
        if not self.backward:
            return forward(x)
        rows = {"all_gather": self.piece, "reduce_scatter": self.ranks * self.piece}
        return jax.vjp(forward, jnp.zeros((rows.get(self.collective.kind, self.rows), _WIDTH), x.dtype))[1](
            x
        )[0]

    def _forward(self, x: Array, platform: str) -> Array:
        axes, groups = self.collective.axes, self.collective.groups or None
        match self.collective.kind:
            case "all_gather":
                return jax.lax.all_gather(x, axes, axis_index_groups=groups, tiled=True)
            case "reduce_scatter":
                return jax.lax.psum_scatter(x, axes, axis_index_groups=groups, tiled=True)
            case "all_to_all":
                return all_to_all(x, axes, 0, 0, groups)
            case "ppermute":
                return jax.lax.ppermute(x, axes, self.collective.pairs)
            case "ragged_all_to_all":
                op = emulated_ragged_all_to_all if platform == "cpu" else jax.lax.ragged_all_to_all
                slices = packed_slices(jnp.asarray(self.sizes_RR), jax.lax.axis_index(axes))[0]
                return op(x, jnp.zeros_like(x), *slices, axis_name=axes)
        return (jax.lax.pmax if self.kind == "pmax" else jax.lax.psum)(x, axes)


def on_each_device(function: Callable, mesh: Mesh) -> Any:
    """Jitted, for arrays whose rows are dealt to all the devices."""
    spread = PartitionSpec(mesh.axis_names)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spread, out_specs=spread, check_vma=False))


class Trials:
    """One program for all the collectives, so that they overlap as the compiler's `options` allow."""

    def __init__(self, collectives: dict[Collective, int], mesh: Mesh, options: dict[str, Any]) -> None:
        self._trials = [
            _Trial(each, elements, mesh, backward)
            for each, elements in collectives.items()
            for backward in (False, True)
            if not backward or (_BACKWARD[each.kind] and each.dtype != "int32")
        ]
        self._mesh, self._sharding = mesh, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        platform = mesh.devices.flat[0].platform

        def run_all(inputs: Sequence[Array]) -> list[Array]:
            return [trial.run(x, platform) for trial, x in zip(self._trials, inputs, strict=True)]

        shapes = [
            jax.ShapeDtypeStruct((mesh.size * trial.rows, _WIDTH), trial.dtype, sharding=self._sharding)
            for trial in self._trials
        ]
        self.compiled = on_each_device(run_all, mesh).lower(shapes).compile(options)

    def _input(self, trial: _Trial) -> Array:
        def given(index: Any) -> np.ndarray:
            return trial.given(index[0].start // trial.rows)

        return jax.make_array_from_callback((self._mesh.size * trial.rows, _WIDTH), self._sharding, given)

    def wrong_answers(self) -> list[str]:
        """Those on this process's devices. It runs twice, as a first call also makes the connections."""
        with concurrent.futures.ThreadPoolExecutor(8) as threads:  # NumPy's part is the longest.
            inputs = list(threads.map(self._input, self._trials))
            repeats = [jax.block_until_ready(self.compiled(inputs)) for _ in range(2)]
            return list(filter(None, threads.map(_Trial.fault, self._trials, *repeats)))
