"""Runs a Triton kernel from JAX: compiled on a GPU, or in Triton's interpreter on a CPU.

A launch is a primitive, so that the platform it is lowered for decides, and a traced program lists it.
"""

import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import mlir

from k3train.core.hardware import HARDWARE
from k3train.errors import InputError

# To compile for a GPU that is absent, trace under `with compute_capability(90):`.
compute_capability = jax.make_user_context(None)

_TYPICAL = {8: "a100", 9: "h100"}

# The interpreter patches `triton.language` and keeps the program's id in a global.
_ONE_AT_A_TIME = threading.Lock()


class Launch(NamedTuple):
    """All that is static about one call of a kernel."""

    kernel: Any
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    grid: tuple[int, ...]
    num_warps: int
    num_stages: int
    aliases: tuple[tuple[int, int], ...]
    constants: tuple[tuple[str, Any], ...]
    capability: int | None
    flops: tuple[str, float]


def target_capability() -> int | None:
    """The compute capability that kernels are being traced for, such as 90; none without a GPU."""
    digits = getattr(jax.local_devices()[0], "compute_capability", "").replace(".", "")
    return compute_capability.value or (int(digits) if digits.isdigit() else None)


def launch(
    kernel: Any,
    *inputs: Array,
    out_shape: Any,
    grid: int | tuple[int, ...],
    num_warps: int = 4,
    num_stages: int = 2,
    aliases: Mapping[int, int] | None = None,
    flops: tuple[str, float] = ("tf32", 0),
    **constants: Any,
) -> Any:
    """Calls `kernel(*inputs, *outputs, **constants)`, and returns the outputs in the tree of `out_shape`.

    Every array arrives as a pointer to its row-major data. Outputs start as garbage, unless `aliases` maps
    an input's position to theirs: then the two are one buffer. There is no rule for `grad` or `vmap`.
    `flops` is the kind and the amount of its arithmetic, which the compiled program cannot show otherwise.
    """
    if not all(hasattr(x, "shape") for x in inputs):
        raise TypeError(f"{kernel.__name__}: inputs must be arrays; pass a number by name, as a constant")
    outputs, tree = jax.tree.flatten(out_shape)
    call = Launch(
        kernel=kernel,
        inputs=tuple(jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype) for x in inputs),
        outputs=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs),
        grid=(grid,) if isinstance(grid, int) else tuple(grid),
        num_warps=num_warps,
        num_stages=num_stages,
        aliases=tuple((aliases or {}).items()),
        constants=tuple(constants.items()),
        capability=target_capability(),
        flops=flops,
    )
    if max(call.grid[1:], default=0) > 65535:
        raise ValueError(f"{kernel.__name__}: only a grid's first side may exceed 65,535; got {call.grid}")
    return jax.tree.unflatten(tree, _launch_p.bind(*inputs, call=call))


def launches(jaxpr: Any) -> Iterator[Launch]:
    """Every launch in a traced program."""
    for equation in jaxpr.eqns:
        if equation.primitive is _launch_p:
            yield equation.params["call"]
        for inner in core.jaxprs_in_params(equation.params):
            yield from launches(inner)


def _on_gpu(*inputs: Array, call: Launch) -> Any:
    if not isinstance(call.kernel, triton.JITFunction):
        raise InputError("TRITON_INTERPRET=1 is for CPUs: unset it to compile the Triton kernels for a GPU")
    if call.capability is None:
        raise InputError("there is no GPU to compile for: trace under `with compute_capability(90):`")
    try:
        import jax_triton
    except ImportError as error:
        raise InputError(
            "on a GPU, the Triton kernels need two extras: pip install 'k3train[cuda,triton]'"
        ) from error
    (kind, flops), rates = call.flops, HARDWARE[_TYPICAL.get(call.capability // 10, "b200")].rates
    noted = {"flops": f"{kind}:{flops:.0f}"}
    # XLA cannot see into a kernel, and must know how long the experts take to hide their dispatch.
    if kind == "grouped":
        noted["latency_metadata"] = str(round(1e9 * flops / rates[kind]))
    with set_xla_metadata(**noted):
        return jax_triton.triton_call(
            *inputs,
            kernel=call.kernel,
            name=call.kernel.__name__,
            out_shape=call.outputs,
            grid=call.grid,
            num_warps=call.num_warps,
            num_stages=call.num_stages,
            compute_capability=call.capability,
            input_output_aliases=dict(call.aliases),
            **dict(call.constants),
        )


class _Tensor:
    """As much of a torch tensor as the interpreter asks for."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.dtype = array, array.dtype

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def _itself(self, *args: Any, **kwargs: Any) -> "_Tensor":
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself


def _garbage(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """What a kernel leaves unwritten must show, for on a GPU it is not zero."""
    integer = jnp.issubdtype(like.dtype, jnp.integer)
    return np.full(like.shape, np.iinfo(like.dtype).max if integer else np.nan, like.dtype)


def _interpret(call: Launch, *arrays: Array) -> tuple[np.ndarray, ...]:
    inputs, outputs = [np.array(x, order="C") for x in arrays], [_garbage(x) for x in call.outputs]
    for source, target in call.aliases:
        outputs[target] = inputs[source]
    with _ONE_AT_A_TIME:
        call.kernel[call.grid](*map(_Tensor, inputs + outputs), **dict(call.constants))
    return tuple(outputs)


def _on_cpu(*inputs: Array, call: Launch) -> Any:
    if isinstance(call.kernel, triton.JITFunction):
        raise InputError(
            "the Triton kernels need an NVIDIA GPU. To check them on a CPU, start with TRITON_INTERPRET=1"
        )
    if any(x.dtype == jnp.bfloat16 for x in call.inputs + call.outputs):
        raise InputError("Triton's interpreter gives wrong results in bfloat16: use float32, or a GPU")
    return jax.pure_callback(functools.partial(_interpret, call), call.outputs, *inputs)


def _elsewhere(*inputs: Array, call: Launch) -> Any:
    raise InputError("the Triton kernels run only on NVIDIA GPUs: choose another backend")


_launch_p = core.Primitive("triton_launch")
_launch_p.multiple_results = True
_launch_p.def_impl(jax.jit(lambda *inputs, call: _launch_p.bind(*inputs, call=call), static_argnames="call"))
_launch_p.def_abstract_eval(lambda *_, call: [jax.core.ShapedArray(x.shape, x.dtype) for x in call.outputs])
mlir.register_lowering(_launch_p, mlir.lower_fun(_elsewhere))
mlir.register_lowering(_launch_p, mlir.lower_fun(_on_cpu), platform="cpu")
mlir.register_lowering(_launch_p, mlir.lower_fun(_on_gpu), platform="cuda")
