"""Finds an op's backend by name, and says whether it can run here."""

import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping

from k3train.errors import InputError

# An op's backends by name, as `module:function`. They take the op's arguments, and are imported on first use.
Backends = Mapping[str, str]
# The backend that each platform has beside XLA's.
FAST = {"gpu": "triton", "tpu": "pallas"}
_NO_TRITON = "needs Linux and the `triton` extra: pip install 'k3train[triton]'"


def kind_of(impl: str) -> str:
    """The key of an op's `Backends`: `triton` for `triton:2`, and `pallas` for `pallas_interpret`."""
    return impl.partition(":")[0].removesuffix("_interpret")


def with_tilings(impl: str, count: int) -> list[str]:
    """The names of a backend with each of an op's tilings. Only Triton's kernels have several."""
    return [impl, *(f"{impl}:{number}" for number in range(2, count + 1) if impl == "triton")]


def backend(backends: Backends, impl: str) -> Callable:
    """An `auto` that nothing has resolved is `xla`, and so is a kernel that this op does not have."""
    if kind_of(impl) == "triton" and not importlib.util.find_spec("triton"):
        raise InputError(f"triton {_NO_TRITON}")
    found = pkgutil.resolve_name(backends.get(kind_of(impl), backends["xla"]))
    options = {"interpret": impl == "pallas_interpret", "tiling": int(impl.partition(":")[2] or 1) - 1}
    # Not every kernel has tilings, and a TPU kernel that is XLA's own runs anywhere as it is.
    given = {name: x for name, x in options.items() if x and name in inspect.signature(found).parameters}
    return functools.partial(found, **given) if given else found


def why_not(impl: str, platform: str, dtype: str) -> str | None:
    """What keeps a backend from running here, if anything does."""
    if impl == "pallas" and platform != "tpu":
        return "needs a TPU; pallas_interpret runs anywhere"
    if kind_of(impl) != "triton":
        return None
    try:
        interpreted = importlib.import_module("triton").knobs.runtime.interpret
        if platform == "gpu":
            importlib.import_module("jax_triton")
    except Exception as error:  # A mismatch of versions can raise anything.
        return f"{_NO_TRITON} ({error})"
    if platform == "gpu":
        return "cannot use a GPU while TRITON_INTERPRET is set" if interpreted else None
    if platform != "cpu" or not interpreted:
        return "needs an NVIDIA GPU, or a CPU and TRITON_INTERPRET=1"
    return None if dtype == "float32" else "is interpreted in float32 only"
