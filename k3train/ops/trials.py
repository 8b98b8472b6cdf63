"""Runs one op alone on made-up inputs, forward and backward, to time a backend and compare it with another.

A trial is the op's sizes. Its FLOPs are those of the plain definition, whatever a backend adds.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from k3train.ops.backends import backend
from k3train.ops.grouped_matmul.xla import sort_into_tiles
from k3train.ops.matmul import einsum, project

# Makes standard normal float32 values of a shape.
Draw = Callable[..., Array]
# An error confined to this many neighbouring values counts at this share of its size there.
_PIECE, _PIECE_SHARE = 256, 1 / 20


def _documents(rows: int, length: int) -> Array:
    """A row is nearly one document, so that times are comparable; short ones end it, off any block's edge."""
    ends = np.array([length - 40, length - 3, length - 2])
    return jnp.broadcast_to(1 + (np.arange(length)[:, None] >= ends).sum(1, dtype=np.int32), (rows, length))


@dataclasses.dataclass(frozen=True)
class Kda:
    op: ClassVar[str] = "kda"
    rows: int
    length: int
    heads: int
    key_size: int
    value_size: int
    summary: bool = False
    """Whether the incoming state depends on `(M, Z)`, as on a context shard."""

    @property
    def flops(self) -> float:
        return 18.0 * self.rows * self.length * self.heads * self.key_size * self.value_size

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        """What has a gradient, and what has none."""
        shape = self.rows, self.length, self.heads
        q, k, g = (draw(*shape, self.key_size) for _ in range(3))
        q, k = ((x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype) for x in (q, k))
        # Channels run from almost no decay to the floor.
        g = -5 * jax.nn.sigmoid(g + jnp.linspace(-9, 6, self.key_size))
        v, beta = draw(*shape, self.value_size).astype(dtype), jax.nn.sigmoid(draw(*shape))
        state = draw(self.rows, self.heads, self.key_size, self.value_size)
        ids = _documents(self.rows, self.length)
        starts_BT = jnp.diff(ids, prepend=ids[:, :1]) != 0
        if not self.summary:
            return (q, k, v, g, beta, state), starts_BT
        # A restart, or a long row of ordinary writes, would leave `M` zero and so untested.
        weak = min(1, 128 / self.length)
        return (q, k, v, g * weak, beta * weak, state), jnp.zeros_like(starts_BT)

    def apply(self, function: Callable, inputs: Any, starts_BT: Array) -> Any:
        *tokens, state = inputs

        def twice(m: Array, z: Array) -> Array:
            return einsum("bhij,bhjv->bhiv", m, state) + z

        return function(*tokens, starts_BT, twice if self.summary else state)


@dataclasses.dataclass(frozen=True)
class KdaStep(Kda):
    """One token a row, forward only."""

    op: ClassVar[str] = "kda_step"

    @property
    def flops(self) -> float:
        return super().flops / 3

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        return (), super().inputs(draw, dtype)

    def apply(self, function: Callable, inputs: Any, fixed: Any) -> Any:
        return super().apply(function, *fixed)


@dataclasses.dataclass(frozen=True)
class Attention:
    """The last `length` queries of rows with `keys` keys, which are expanded from a latent as MLA's are."""

    op: ClassVar[str] = "attention"
    rows: int
    length: int
    keys: int
    heads: int
    key_size: int
    value_size: int
    latent: int

    @property
    def flops(self) -> float:
        pairs = self.length * (self.keys - self.length / 2) + self.keys * self.latent
        return 6.0 * self.rows * self.heads * (self.key_size + self.value_size) * pairs

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        q = draw(self.rows, self.length, self.heads, self.key_size).astype(dtype)
        sizes = self.key_size, self.value_size
        weights = tuple(draw(self.latent, self.heads, size) * self.latent**-0.5 for size in sizes)
        return (q, draw(self.rows, self.keys, self.latent).astype(dtype), weights), _documents(
            self.rows, self.keys
        )

    def apply(self, function: Callable, inputs: Any, ids_BS: Array) -> Any:
        def expand(weights: Any, latent: Array) -> tuple[Array, Array]:
            return project(latent, weights[0]), project(latent, weights[1])

        (q, latent, weights), offset = inputs, self.keys - self.length
        return function(q, latent, expand, weights, ids_BS[:, offset:], ids_BS, jnp.asarray(offset))


@dataclasses.dataclass(frozen=True)
class Experts:
    op: ClassVar[str] = "experts"
    rows: int
    experts: int
    tile: int
    width: int
    inner: int

    @property
    def flops(self) -> float:
        return 6.0 * self.rows * self.width * self.inner

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        # Uneven loads, and none for the last expert.
        chosen = (jax.scipy.stats.norm.cdf(draw(self.rows, 1)) ** 1.5 * (self.experts - 1)).astype(jnp.int32)
        tiles = sort_into_tiles(chosen, self.experts, self.tile)
        x = draw(*tiles.row_of_slot_NT.shape, self.width) * (tiles.row_of_slot_NT < self.rows)[..., None]
        return (x.astype(dtype), draw(self.experts, self.width, self.inner) * self.width**-0.5), tiles

    def apply(self, function: Callable, inputs: Any, tiles: Any) -> Any:
        return function(*inputs, tiles)


Trial = Kda | Attention | Experts


def smaller(trial: Trial) -> Trial:
    """The same kernels on less data, for when the XLA path has no room."""
    if isinstance(trial, Experts):
        return dataclasses.replace(trial, rows=max(trial.rows // 8, 1), experts=max(trial.experts // 8, 2))
    return dataclasses.replace(trial, rows=1, heads=-(-trial.heads // 8))


class Outcome(NamedTuple):
    seconds: float
    results: list[np.ndarray]
    """The outputs and every gradient, on the host."""
    bytes: int
    """Of the inputs and the results: the least that any backend must move."""
    repeatable: bool = True
    """Whether every rerun gave the same bits."""


def _drawer(seed: int) -> Draw:
    keys = iter(jax.random.split(jax.random.key(seed), 8))
    return lambda *shape: jax.random.normal(next(keys), shape, jnp.float32)


def make_inputs(trial: Trial, dtype: DTypeLike) -> tuple[Any, Any]:
    return jax.jit(lambda: trial.inputs(_drawer(0), dtype))()


def best_seconds(call: Callable[[], Any], repeats: int) -> float:
    """Of several calls after the first, which may compile. One is enough for what takes seconds."""
    call()
    seconds: list[float] = []
    while len(seconds) < repeats and sum(seconds) < 3:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


@jax.jit
def _same_bits(a: list[Array], b: list[Array]) -> Array:
    def bits(x: Array) -> Array:
        return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")

    return jnp.stack([(bits(x) == bits(y)).all() for x, y in zip(a, b, strict=True)]).all()


def run_trial(trial: Trial, impl: str, dtype: DTypeLike, repeats: int = 5, reruns: int = 0) -> Outcome:
    """On the default device, with the same inputs for every backend.

    Args:
        repeats: The most calls to time.
        reruns: Further calls, whose results are compared bit for bit. A race shows there at any size.
    """
    inputs, fixed = make_inputs(trial, dtype)
    forward, draw = functools.partial(trial.apply, backend(trial.op, impl)), _drawer(1)
    outputs = jax.eval_shape(forward, inputs, fixed)
    cotangents = jax.tree.map(lambda x: draw(*x.shape).astype(x.dtype), outputs) if inputs else None

    @jax.jit
    def both(inputs: Any, fixed: Any, cotangents: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda inputs: forward(inputs, fixed), inputs)
        return outputs, inputs and pull_back(cotangents)

    def call() -> list[Array]:
        return jax.block_until_ready(jax.tree.leaves(both(inputs, fixed, cotangents)))

    seconds, results = best_seconds(call, repeats), call()
    repeatable = all(_same_bits(results, call()) for _ in range(reruns))
    moved = sum(x.nbytes for x in jax.tree.leaves((inputs, fixed, cotangents, results)))
    return Outcome(seconds, [np.asarray(x) for x in results], moved, repeatable)


def _error(got: np.ndarray, want: np.ndarray) -> float:
    got, want = (x.astype(np.float32).ravel() for x in (got, want))
    starts = np.arange(0, want.size, _PIECE)
    off, size = (np.add.reduceat(np.square(x), starts).astype(np.float64) for x in (got - want, want))
    usual = max(size.mean(), 1e-60)
    # In the norm of a large array, one wrong tile would be lost among the rounding errors.
    return max(math.sqrt(off.mean() / usual), _PIECE_SHARE * math.sqrt((off / np.maximum(size, usual)).max()))


def worst_error(got: list[np.ndarray], want: list[np.ndarray]) -> float:
    """The largest relative error, in norm, of any one array, or a twentieth of that of any piece of one.

    What is not finite is infinitely wrong.
    """
    errors = [_error(a, b) for a, b in zip(got, want, strict=True)]
    return max(errors) if np.isfinite(errors).all() else math.inf
