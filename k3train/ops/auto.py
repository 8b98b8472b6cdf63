"""`auto`: an accelerator's fast backend is used only once it has proved right, and faster, on that device."""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import os
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from k3train.ops.backends import FAST, backends_of, why_not
from k3train.ops.trials import Trial, run_trial, worst_error
from k3train.storage import cache_folder

# The relative error, in norm, that any one output or gradient may have against the XLA path's.
TOLERANCE = {"float32": 2e-3, "bfloat16": 4e-2}

log = logging.getLogger(__name__)


class Figures(NamedTuple):
    error: float
    seconds: float
    xla_seconds: float


@functools.cache
def _versions() -> list[str]:
    """All that could change an answer, apart from the device and the trial."""
    sources = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.rglob("*.py")))
    found = [hashlib.sha256(sources).hexdigest(), os.environ.get("XLA_FLAGS", "")]
    for package in ("jax", "jaxlib", "libtpu", "triton", "jax-triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return found


def _measure(trial: Trial, impl: str, dtype: str, device: Any) -> Figures:
    with jax.default_device(device):
        fast, plain = run_trial(trial, impl, dtype), run_trial(trial, "xla", dtype)
    return Figures(worst_error(fast.results, plain.results), fast.seconds, plain.seconds)


def _figures(trial: Trial, impl: str, dtype: str, device: Any) -> Figures:
    """From this host's cache, or measured now."""
    facts = repr((trial, impl, dtype, device.device_kind, device.client.platform_version, _versions()))
    file = pathlib.Path(cache_folder("kernels"), f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}.json")
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return Figures(*map(float, json.loads(file.read_text())["figures"]))
    log.info(f"Trying {impl} against XLA on {trial}.")
    # A thread of its own is outside whatever trace or mesh the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        figures = thread.submit(_measure, trial, impl, dtype, device).result()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"of": facts, "figures": figures}))
    return figures


def _worst_of_hosts(figures: Figures) -> Figures:
    if jax.process_count() == 1:
        return figures
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        gathered = thread.submit(multihost_utils.process_allgather, np.array(figures, np.float32)).result()
    return Figures(*gathered.max(0).tolist())


@functools.cache
def choose(trial: Trial, dtype: str, device: Any) -> str:
    """The backend for these sizes, and the same on every host. All hosts must make the same calls."""
    impl = FAST.get(device.platform, "")
    if impl.removesuffix("_interpret") not in backends_of(trial.op):
        return "xla"
    own, problem = Figures(math.inf, math.inf, math.inf), why_not(impl, device.platform, dtype)
    try:
        own = own if problem else _figures(trial, impl, dtype, device)
    except Exception as error:  # From a compiler, a driver or the memory. Not cached, as it may pass.
        problem = f"could not be tried: {type(error).__name__}: {str(error).strip()[:300]}"
    worst, limit = _worst_of_hosts(own), TOLERANCE[dtype]
    if math.isinf(worst.seconds):
        log.warning(f"{trial.op}: using xla, because {impl} {problem or 'cannot run on another host'}.")
        return "xla"
    if worst.error > limit:
        log.warning(
            f"{trial.op}: using xla, because {impl} is WRONG: off by {worst.error:.1e}, limit {limit}."
        )
        return "xla"
    chosen = impl if worst.seconds < worst.xla_seconds else "xla"
    times = f"{impl} takes {1e3 * worst.seconds:.2f} ms and xla {1e3 * worst.xla_seconds:.2f} ms"
    log.info(f"{trial.op}: using {chosen}; {times}, and they agree within {worst.error:.1e}.")
    return chosen
