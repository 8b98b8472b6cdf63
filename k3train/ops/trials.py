"""Runs one op alone on made-up inputs, forward and backward, to time its backends and compare them."""

import abc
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

from k3train.ops.backends import Backends, backend

# Makes standard normal float32 values of a shape.
Draw = Callable[..., Array]
# An error confined to this many neighbouring values counts at this share of its size there.
_PIECE, _PIECE_SHARE = 256, 1 / 20


def documents(rows: int, length: int) -> Array:
    """A row is nearly one document, so that times are comparable; short ones end it, off any block's edge."""
    ends = np.array([length - 40, length - 3, length - 2])
    return jnp.broadcast_to(1 + (np.arange(length)[:, None] >= ends).sum(1, dtype=np.int32), (rows, length))


@dataclasses.dataclass(frozen=True)
class Trial(abc.ABC):
    """An op's sizes. Each op's `trial.py` has its own, and lists small `EXAMPLES` for the tests."""

    op: ClassVar[str]
    """A key of `compute`; or such a key, `_` and a name, for an op that goes by that key's backend."""
    backends: ClassVar[Backends]
    tilings: ClassVar[int] = 1
    """How many ways its Triton backend has to cut the work. It takes one as `tiling`, from 0."""

    @property
    @abc.abstractmethod
    def flops(self) -> float:
        """Of the plain definition and its gradient, whatever a backend adds."""

    @abc.abstractmethod
    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        """What has a gradient, and what has none."""

    def apply(self, function: Callable, inputs: Any, fixed: Any, /) -> Any:
        """Calls a backend on the two."""
        return function(*inputs, *fixed)

    @abc.abstractmethod
    def smaller(self) -> "Trial":
        """The same kernels on less data, for when the XLA path has no room."""


class Outcome(NamedTuple):
    seconds: float
    results: list[np.ndarray]
    """The outputs and every gradient, on the host."""
    bytes: int
    """Of the inputs and the results: the least that any backend must move."""
    repeatable: bool = True
    """Whether every rerun gave the same bits."""


def _drawer(seed: int) -> Draw:
    keys = iter(jax.random.split(jax.random.key(seed), 10))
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
    forward, draw = functools.partial(trial.apply, backend(trial.backends, impl)), _drawer(1)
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
    errors = [_error(a, b) for a, b in zip(got, want, strict=True) if b.size]
    return max(errors) if np.isfinite(errors).all() else math.inf
