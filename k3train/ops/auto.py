"""`auto`: an accelerator's fast backend is used only once it has proved right, and faster, on that device."""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import math
import os
import pathlib
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from k3train.console import log
from k3train.errors import K3Error
from k3train.ops.backends import FAST, kind_of, why_not, with_tilings
from k3train.ops.trials import Trial, run_trial, worst_error
from k3train.storage import cache_folder

# The relative error, in norm, that any one output or gradient may have against the XLA path's. Interpreted
# at K3's head sizes, the kernels reach 7e-7 and 4.7e-3. Float32 has room for a tensor core's long sums, and
# none for a single pass of TF32, which is off by 3e-4.
TOLERANCE = {"float32": 1e-4, "bfloat16": 1e-2}
# No kernel of ours has atomics, so each of these further runs must give the first one's bits.
RERUNS = 20


class Figures(NamedTuple):
    error: float
    seconds: float
    xla_seconds: float
    racy: bool = False


def triton_fault(op: str, device: Any) -> str | None:
    """A known fault of the installed Triton on this GPU. A trial could pass in spite of one.

    flash-linear-attention records both: in `ops/common/chunk_o.py` and in `ops/common/chunk_delta_h.py`.
    """
    version = importlib.import_module("triton").__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    major = getattr(device, "compute_capability", "").partition(".")[0]
    if major == "9" and release < (3, 7, 1):
        return f"{version} miscompiles some kernels for Hopper GPUs: install triton 3.7.1"
    # Only KDA's state passes feed one `tl.dot`'s result to the next as an operand.
    if major in ("10", "11", "12") and release < (3, 8) and op == "kda":
        return f"{version} has a race in a recurrent tl.dot on Blackwell GPUs"
    return None


@functools.cache
def _versions() -> list[str]:
    """All that could change an answer, apart from the device and the trial."""
    sources = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.rglob("*.py")))
    flags = (os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    found = [hashlib.sha256(sources).hexdigest(), *flags]
    for package in ("jax", "jaxlib", "libtpu", "triton", "jax-triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return found


def _measure(trial: Trial, impl: str, dtype: str, device: Any) -> Figures:
    with jax.default_device(device):
        fast = run_trial(trial, impl, dtype, reruns=RERUNS)
        try:
            plain = run_trial(trial, "xla", dtype)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            got, want = (run_trial(trial.smaller(), each, dtype).results for each in (impl, "xla"))
            return Figures(worst_error(got, want), fast.seconds, math.inf, not fast.repeatable)
    return Figures(worst_error(fast.results, plain.results), fast.seconds, plain.seconds, not fast.repeatable)


def _figures(trial: Trial, impl: str, dtype: str, device: Any) -> Figures:
    """From this host's cache, or measured now."""
    facts = repr((trial, impl, dtype, device.device_kind, device.client.platform_version, _versions()))
    file = pathlib.Path(cache_folder("kernels"), f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}.json")
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        error, seconds, xla_seconds, racy = json.loads(file.read_text())["figures"]
        return Figures(float(error), float(seconds), float(xla_seconds), bool(racy))
    log.info(f"Trying {impl} against XLA on {trial}.")
    # A thread of its own is outside whatever trace or mesh the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        figures = thread.submit(_measure, trial, impl, dtype, device).result()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"of": facts, "figures": figures}))
    return figures


def _own_figures(trial: Trial, impl: str, dtype: str, device: Any) -> tuple[Figures, str | None]:
    """Or why there are none."""
    none = Figures(math.inf, math.inf, math.inf)
    if os.environ.get("K3TRAIN_KERNELS") == "off":
        return none, "is switched off by K3TRAIN_KERNELS"
    if problem := why_not(impl, device.platform, dtype):
        return none, problem
    if kind_of(impl) == "triton" and (problem := triton_fault(trial.op, device)):
        return none, problem
    try:
        return _figures(trial, impl, dtype, device), None
    except Exception as error:  # From a compiler, a driver or the memory. Not cached, as it may pass.
        problem = f"could not be tried: {type(error).__name__}: {str(error).strip()[:300]}"
        if "CUDA_ERROR_ILLEGAL" in str(error):  # After that, the process cannot use the GPU again.
            raise K3Error(f"{trial.op}: {impl} {problem}. Set K3TRAIN_KERNELS=off, and report it.") from error
        return none, problem


def _of_all_hosts(figures: Figures) -> np.ndarray:
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(multihost_utils.process_allgather, np.array(figures, np.float32)).result()


def _worst_figures(trial: Trial, impl: str, dtype: str, device: Any, together: bool) -> tuple[Figures, Any]:
    worst, problem = _own_figures(trial, impl, dtype, device)
    if not together:
        return worst, problem
    if problem and jax.process_index():  # Such a process shows only its errors.
        log.error(f"{trial.op}: on process {jax.process_index()}, {impl} {problem}.")
    hosts = _of_all_hosts(worst)
    return Figures(*hosts.max(0).tolist()), problem or f"fails on process {hosts[:, 1].argmax()}"


@functools.cache
def choose(trial: Trial, dtype: str, device: Any, together: bool = False, only: str | None = None) -> str:
    """The backend for these sizes, with its fastest tiling. One wrong tiling rules out all.

    Args:
        together: The worst figures of any host decide for all, so all hosts must make the same calls.
        only: A backend and tiling that were chosen for a related op, and here need only be right.
    """
    kernel = FAST.get(device.platform, "")
    if kind_of(kernel) not in trial.backends:
        return "xla"
    impls = [only] if only else with_tilings(kernel, trial.tilings)
    tried = {impl: _worst_figures(trial, impl, dtype, device, together) for impl in impls}
    if not (ran := {impl: found for impl, (found, _) in tried.items() if math.isfinite(found.seconds)}):
        log.warning(f"{trial.op}: using xla, because {impls[0]} {tried[impls[0]][1]}.")
        return "xla"
    for impl, found in ran.items():
        if found.racy:
            log.warning(f"{trial.op}: using xla, as {impl} is WRONG: the same inputs gave different results.")
            return "xla"
        if found.error > (limit := TOLERANCE[dtype]):
            log.warning(
                f"{trial.op}: using xla, as {impl} is WRONG: off by {found.error:.1e}, limit {limit}."
            )
            return "xla"
    best = ran[impl := min(ran, key=lambda impl: ran[impl].seconds)]
    chosen = impl if best.seconds < best.xla_seconds or only else "xla"
    plain = "does not fit" if math.isinf(best.xla_seconds) else f"{1e3 * best.xla_seconds:.2f} ms"
    times = f"{impl} takes {1e3 * best.seconds:.2f} ms and xla {plain}"
    log.info(f"{trial.op}: using {chosen}; {times}, and they agree within {best.error:.1e}.")
    return chosen
