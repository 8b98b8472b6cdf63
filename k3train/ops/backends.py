"""Each op's backends by name. They share the signature of its `xla` one, and are imported on first use."""

import functools
import importlib
from collections.abc import Callable

_BACKENDS = {
    "kda": {
        "reference": "kda.reference:recurrent_kda",
        "xla": "kda.xla:chunked_kda",
        "triton": "kda.triton:triton_kda",
        "pallas": "kda.pallas:pallas_kda",
    },
    "kda_step": {"xla": "kda.reference:recurrent_kda", "triton": "kda.triton:triton_kda_step"},
    "attention": {
        "xla": "attention.xla:blockwise_attention",
        "triton": "attention.triton:triton_attention",
        "pallas": "attention.pallas:splash_attention",
    },
    "experts": {
        "xla": "grouped_matmul.xla:grouped_matmul",
        "triton": "grouped_matmul.triton:triton_grouped_matmul",
        "pallas": "grouped_matmul.pallas:ragged_matmul",
    },
}
# The backend that each platform has beside XLA's.
FAST = {"gpu": "triton", "tpu": "pallas"}


def backends_of(op: str) -> list[str]:
    return list(_BACKENDS[op])


def backend(op: str, impl: str) -> Callable:
    """An `auto` that nothing has resolved is `xla`."""
    name = {"auto": "xla", "pallas_interpret": "pallas"}.get(impl, impl)
    module, function = _BACKENDS[op][name].split(":")
    found = getattr(importlib.import_module(f"k3train.ops.{module}"), function)
    # The experts' ragged matmul is XLA's own, and so runs anywhere as it is.
    interpreted = impl == "pallas_interpret" and op != "experts"
    return functools.partial(found, interpret=True) if interpreted else found


def why_not(impl: str, platform: str, dtype: str) -> str | None:
    """What keeps a backend from running here, if anything does."""
    if impl == "pallas" and platform != "tpu":
        return "needs a TPU; pallas_interpret runs anywhere"
    if impl != "triton":
        return None
    try:
        interpreted = importlib.import_module("triton").knobs.runtime.interpret
        if platform == "gpu":
            importlib.import_module("jax_triton")
    except Exception as error:  # A mismatch of versions can raise anything.
        return f"needs Linux and the `triton` extra: pip install 'k3train[triton]' ({error})"
    if platform == "gpu":
        return "cannot use a GPU while TRITON_INTERPRET is set" if interpreted else None
    if platform != "cpu" or not interpreted:
        return "needs an NVIDIA GPU, or a CPU and TRITON_INTERPRET=1"
    return None if dtype == "float32" else "is interpreted in float32 only"
