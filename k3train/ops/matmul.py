"""The one rule for matmul precision."""

import dataclasses
import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def einsum(
    equation: str, a: Array, b: Array, dtype: DTypeLike = jnp.float32, result: DTypeLike = jnp.float32
) -> Array:
    """Rounds both operands to `dtype`, and accumulates in float32.

    Float32 means float32: accelerators would otherwise round the operands to TF32 or bfloat16.
    """
    precision = jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=result)


def _transposed(a: Array) -> Array:
    # XLA would fold the transpose into the matmul, which on CPU then takes a path five times slower.
    return jax.lax.platform_dependent(a.mT, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def _flat_product(x: Array, w_IO: Array) -> Array:
    y_SO = einsum("si,io->so", x.reshape(-1, len(w_IO)), w_IO, x.dtype, result=x.dtype)
    return y_SO.reshape(*x.shape[:-1], w_IO.shape[1])


def _product_gradients(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, w_IO = saved
    x_IS, dy_SO = _transposed(x.reshape(-1, len(w_IO))), dy.reshape(-1, w_IO.shape[1])
    return _flat_product(dy, w_IO.T), _flat_product(x_IS, dy_SO)


# JAX's own gradient would save a reshaped `x` for each matrix that reads it.
_product = jax.custom_vjp(_flat_product)
_product.defvjp(lambda *inputs: (_flat_product(*inputs), inputs), _product_gradients)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """`w + a b`, with `a [..., in, rank]` and `b [..., rank, out...]`. `project` never adds them up."""

    w: Array
    a: Array
    b: Array

    def __getitem__(self, _: EllipsisType) -> "LowRank":
        return self

    def merged(self) -> Array:
        b = jax.lax.collapse(self.b, self.a.ndim - 1)
        return self.w + einsum("...ir,...ro->...io", self.a, b).reshape(self.w.shape)


def project(x: Array, weight: Array | LowRank) -> Array:
    """`x [..., in]` times `weight [in, ...]`, in the type of `x`."""
    if isinstance(weight, LowRank):
        return project(x, weight.w) + project(project(x, weight.a), weight.b)
    return _product(x, weight.reshape(len(weight), -1).astype(x.dtype)).reshape(
        *x.shape[:-1], *weight.shape[1:]
    )


def project_together(x: Array, weights: Sequence[Any]) -> Array:
    """`project` by each of `weights`, joined along their second axis."""
    # With few rows, copying the weights would cost more than it saves.
    if isinstance(weights[0], LowRank) or x.size < len(weights[0]) ** 2:
        return jnp.concatenate([project(x, weight) for weight in weights], axis=x.ndim - 1)
    return project(x, jnp.concatenate([weight.astype(x.dtype) for weight in weights], axis=1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def wide_matmul(a: Array, b: Array, dtype: DTypeLike = jnp.float32, form: str = "nn") -> Array:
    """`matmul`, whose gradients are not rounded to `dtype`. JAX's own would multiply float32 by bfloat16."""
    a = _transposed(a) if form == "tn" else a
    return einsum("...ik,...jk->...ij" if form == "nt" else "...ik,...kj->...ij", a, b, dtype)


def _backward(dtype: DTypeLike, form: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, ...]:
    a, b = saved
    if form == "nn":
        da, db = wide_matmul(dy, b, dtype, "nt"), wide_matmul(a, dy, dtype, "tn")
    elif form == "nt":
        da, db = wide_matmul(dy, b, dtype, "nn"), wide_matmul(dy, a, dtype, "tn")
    else:
        da, db = wide_matmul(b, dy, dtype, "nt"), wide_matmul(a, dy, dtype, "nn")
    return da.astype(a.dtype), db.astype(b.dtype)


wide_matmul.defvjp(lambda a, b, *how: (wide_matmul(a, b, *how), (a, b)), _backward)


def matmul(a: Array, b: Array, dtype: DTypeLike = jnp.float32, form: str = "nn") -> Array:
    """`einsum` for stacks of small matrices: `a b`, or with `form` "nt" `a b^T`, and with "tn" `a^T b`."""
    return wide_matmul(a.astype(dtype), b.astype(dtype), dtype, form)


@jax.custom_vjp
def _in_three_parts(x_SI: Array, w_IO: Array) -> Array:
    """Three bfloat16 numbers hold a float32 one, and their products with `x` are exact."""
    parts = []
    for _ in range(3):
        parts.append(jax.lax.reduce_precision(w_IO, 8, 7))  # The compiler may skip a cast and its undoing.
        w_IO -= parts[-1]
    high, middle, low = jnp.split(einsum("si,io->so", x_SI, jnp.concatenate(parts, 1), x_SI.dtype), 3, 1)
    return high + (middle + low)


_in_three_parts.defvjp(
    lambda x, w: (_in_three_parts(x, w), (x, w)), lambda saved, dy: _backward(saved[0].dtype, "nn", saved, dy)
)


def precise_project(x_SI: Array, w_IO: Array) -> Array:
    """`x w` as float32 would give it, on tensor cores if `x` is bfloat16. Gradients are as `project`'s."""
    return _in_three_parts(x_SI, w_IO) if x_SI.dtype == jnp.bfloat16 else einsum("si,io->so", x_SI, w_IO)
