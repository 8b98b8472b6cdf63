"""Each op's backends by name. They share the signature of its `xla` one, and are imported on first use."""

import functools
import importlib
from collections.abc import Callable

_BACKENDS = {
    "kda": {
        "reference": "kda_recurrent:recurrent_kda",
        "xla": "kda_chunked:chunked_kda",
        "triton": "triton.kda:triton_kda",
        "pallas": "pallas.kda:pallas_kda",
    },
    "kda_step": {"xla": "kda_recurrent:recurrent_kda", "triton": "triton.kda:triton_kda_step"},
    "attention": {
        "xla": "attention:blockwise_attention",
        "triton": "triton.attention:triton_attention",
        "pallas": "pallas.attention:splash_attention",
    },
    "experts": {
        "xla": "grouped_matmul:grouped_matmul",
        "triton": "triton.grouped_matmul:triton_grouped_matmul",
        "pallas": "pallas.grouped_matmul:ragged_matmul",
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
