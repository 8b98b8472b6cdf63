"""What the layers keep for the backward pass, in which type, and where."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from k3train.config.execution import ComputeConfig
from k3train.ops.buffers import ALWAYS_SAVED, COSTLY

_FP8_MAX = 448.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    arrays: tuple[Array, ...]
    fetch: Callable[..., Array] = dataclasses.field(metadata={"static": True})


def restored(saved: Any) -> Any:
    """Saved arrays as the backward pass needs them: in their own type, and on the device."""

    def fetch(leaf: Any) -> Any:
        return leaf.fetch(*leaf.arrays) if isinstance(leaf, _Stored) else leaf

    return jax.tree.map(fetch, saved, is_leaf=lambda node: isinstance(node, _Stored))


def _storing(function: Callable, store: Callable[[list[Array], tuple], list]) -> Callable:
    """`function`, whose saved arrays wait for the backward pass as `store(them, the arguments)` has them."""

    def forward(*arguments: Any) -> tuple[Any, Any]:
        output, pull_back = jax.vjp(function, *arguments)
        saved, structure = jax.tree.flatten(pull_back)
        return output, jax.tree.unflatten(structure, store(saved, arguments))

    custom = jax.custom_vjp(function)
    custom.defvjp(forward, lambda pull_back, cotangent: restored(pull_back)(cotangent))
    return custom


def input_in_fp8(saved: list[Array], arguments: tuple) -> list:
    x, dtype = arguments[0], arguments[0].dtype
    if not any(leaf is x for leaf in saved):
        raise RuntimeError("this version of JAX does not save a checkpoint's input as it is")
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-30) / _FP8_MAX
    codes = jnp.clip(x / scale, -_FP8_MAX, _FP8_MAX).astype(jnp.float8_e4m3fn)
    stored = _Stored((codes, scale), lambda codes, scale: (codes.astype(jnp.float32) * scale).astype(dtype))
    return [stored if leaf is x else leaf for leaf in saved]


def checkpointed(function: Callable, compute: ComputeConfig, prevent_cse: bool = True) -> Callable:
    """`function` under the remat policy."""
    if compute.remat == "none":
        return function
    policies = jax.checkpoint_policies
    policy = policies.save_only_these_names(ALWAYS_SAVED, *[COSTLY] * (compute.remat != "full"))
    if compute.remat == "matmuls":
        policy = policies.save_from_both_policies(policy, policies.dots_with_no_batch_dims_saveable)
    return jax.checkpoint(function, prevent_cse=prevent_cse, policy=policy)


def rematerialized(function: Callable, compute: ComputeConfig) -> Callable:
    """`checkpointed`, for a `function(x, *rest)` whose `x` may be saved in fewer bits."""
    function = checkpointed(function, compute)
    return _storing(function, input_in_fp8) if compute.saved_activations == "fp8" else function


def on_host(x: Array) -> Array:
    return jax.device_put(x, jax.memory.Space.Host)


def on_device(x: Array) -> Array:
    return jax.device_put(x, jax.memory.Space.Device)


def offloading(compute: ComputeConfig, shape_BTD: tuple[int, ...]) -> Callable[[Callable], Callable]:
    """A decorator that moves a function's saved activations, known by their shape, to the host.

    It is for the body of an outermost scan. What nested scans stack, XLA brings back to the device.
    """

    def store(saved: list[Array], _: tuple) -> list:
        moved = {id(x): x for x in saved if x.shape[-3:] == shape_BTD}
        stored = {key: _Stored((on_host(x),), on_device) for key, x in moved.items()}
        return [stored.get(id(x), x) for x in saved]

    def decorate(function: Callable) -> Callable:
        def call(*arguments: Any) -> Any:
            # A custom gradient must be handed all that its function closes over.
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)

            def closed(constants: list, leaves: list) -> list:
                return core.jaxpr_as_fun(core.ClosedJaxpr(traced.jaxpr, constants))(*leaves)

            results = _storing(closed, store)(list(traced.consts), jax.tree.leaves(arguments))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return call if compute.offload_activations else function

    return decorate
