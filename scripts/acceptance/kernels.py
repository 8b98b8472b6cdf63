"""The accelerator's kernels in bfloat16 at K3's head sizes, forward and backward, against float32.

A CPU has no kernels, so there the XLA path takes their place.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import cast

import jax

from acceptance.job import Failed, Figures, Job
from k3train.config.execution import MeshConfig
from k3train.config.files import load_config
from k3train.execution.kernels import trials_of
from k3train.ops import auto
from k3train.ops.backends import FAST, why_not, with_tilings
from k3train.ops.kda.trial import Kda
from k3train.ops.trials import Outcome, Trial, run_trial, worst_error
from k3train.runtime.devices import configure_runtime

DTYPE = "bfloat16"

log = logging.getLogger("k3train.acceptance")


def cases(full: bool) -> dict[str, Trial]:
    """K3's sizes, with rows that are short and experts that are few, so that the references fit."""
    cfg, length = load_config("k3").model, 512 if full else 128
    cfg = dataclasses.replace(cfg, num_experts=4, num_experts_per_token=2)
    if not full:
        cfg = dataclasses.replace(cfg, kda_num_heads=2, num_attention_heads=2)
        cfg = dataclasses.replace(cfg, routed_expert_hidden_size=448, moe_intermediate_size=384)
    short, long = (trials_of(cfg, MeshConfig(), 1, size) for size in (length, 4 * length))
    kda = cast(Kda, short["kda"])
    return {
        "kda": kda,
        # Few heads: the kernel cuts such a row into pieces.
        "kda, long row": dataclasses.replace(kda, length=4 * length, heads=4 if full else 1),
        "kda, context shard": dataclasses.replace(kda, summary=True),
        "kda, decode step": short["kda_step"],
        "attention": long["attention"],
        "experts": long["experts"],
        **{op: long[op] for op in ("kda_conv", "kda_norm", "experts_network", "attn_res")},
        "experts_sums": trials_of(cfg, MeshConfig(expert=4, dispatch="gather"), 1, length)["experts_sums"],
    }


def reference(trial: Trial) -> str:
    """The per-token recurrence for a whole row of KDA."""
    return "reference" if type(trial) is Kda and not trial.summary else "xla"


@functools.lru_cache(1)
def _wanted(trial: Trial) -> Outcome:
    """A case's tilings are tried in a row, and share one run of the reference."""
    return run_trial(trial, reference(trial), "float32", 1)


def check(name: str, trial: Trial, impl: str, row: Figures) -> Iterator[str]:
    want, got = _wanted(trial), run_trial(trial, impl, DTYPE, 5, auto.RERUNS)
    row.update(error=worst_error(got.results, want.results), repeatable=got.repeatable, seconds=got.seconds)
    if not got.repeatable:
        yield f"{name}: {impl} gave different results for the same inputs."
    if row["error"] > (bound := auto.TOLERANCE[DTYPE]):
        yield f"{name}: {impl} is off by {row['error']:.1e}; the bound is {bound}."


def run(job: Job, figures: Figures) -> Iterator[str]:
    configure_runtime()
    impl, rows = FAST.get(job.platform, "xla"), dict[str, Figures]()
    figures.update(backend=impl, dtype=DTYPE, cases=rows)
    if problem := why_not(impl, job.platform, DTYPE):
        raise Failed(f"{impl} {problem}")
    # `auto` would pass over such a kernel. It is tried here all the same.
    if impl == "triton" and (fault := auto.triton_fault("kda", jax.devices()[0])):
        figures["known_fault"] = f"triton {fault}"
    tried = [
        (name if each == impl else f"{name}, {each}", trial, each)
        for name, trial in cases(job.full).items()
        for each in with_tilings(impl, trial.tilings)
        if impl in trial.backends
    ]
    for name, trial, each in tried:
        log.info(f"Trying {name}.")
        rows[name] = {"sizes": dataclasses.asdict(trial), "reference": reference(trial)}
        try:
            yield from check(name, trial, each, rows[name])
        except Exception as error:  # From a compiler or a driver. The other cases are still wanted.
            yield f"{name}: {type(error).__name__}: {str(error).strip()[:500]}"
    figures["worst_error"] = max((row["error"] for row in rows.values() if "error" in row), default=None)
