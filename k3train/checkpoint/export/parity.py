"""The logits of an export, loaded again, against those of its source. Each is whole in memory in its turn."""

import contextlib
import dataclasses
import math
import os
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from k3train.checkpoint.export.write import Exported
from k3train.checkpoint.load import load
from k3train.checkpoint.source import open_source
from k3train.console import log
from k3train.core.params import fill, values
from k3train.errors import InputError, K3Error
from k3train.execution.model import Model

_TOKENS = 128
_TEXT = '''def read_lines(path):
    """Return the lines of a text file, without their line ends."""
    with open(path) as file:
        return [line.rstrip() for line in file]

The ferry left the harbour at 7:45, and by noon the passengers could no longer see the coast. Some of them
read, some slept, and the rest stood at the rail to watch the weather come in from the west.
'''
# Loading, rounding and the forward pass each make a copy of some weights.
_COPIES = 4
_USUAL_KL, _MERGING_ERROR = 0.05, 1e-5


def _memory_limit() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            return min(physical, int(pathlib.Path(container).read_text()))
    return physical


def _log_softmax(logits_TV: np.ndarray) -> np.ndarray:
    return logits_TV - np.logaddexp.reduce(logits_TV, axis=-1, keepdims=True)


def _compare(got_TV: np.ndarray, want_TV: np.ndarray) -> dict[str, float]:
    got, want = _log_softmax(got_TV), _log_softmax(want_TV)
    return {
        "max_difference": float(np.abs(got_TV - want_TV).max()),
        "mean_kl": max(0.0, float((np.exp(want) * (want - got)).sum(-1).mean())),
        "same_top_token": float((got.argmax(-1) == want.argmax(-1)).mean()),
    }


def parity(exported: Exported) -> dict[str, Any]:
    """The report, or under `skipped` why there is none.

    `plain` is the export run with no rounding of its own, as programs that know nothing of QAT run it.
    """
    source = open_source(exported.source)
    cfg, tokenizer = source.model_config(), source.tokenizer()
    needed = _COPIES * 4 * sum(math.prod(x.shape) for x in values(Model(cfg)).values())
    if needed > (limit := _memory_limit()):
        return {
            "skipped": f"running the model needs about {needed / 2**30:,.1f} GiB of memory, and this machine "
            f"has {limit / 2**30:,.1f}"
        }
    ids_T = np.random.default_rng(0).integers(2**31, size=_TOKENS)
    if tokenizer:
        with contextlib.suppress(InputError):  # It may lack one of the text's characters.
            ids_T = tokenizer.encode(_TEXT)
    ids_T = ids_T[:_TOKENS] % cfg.vocab_size

    def logits(model: Model) -> np.ndarray:
        return np.asarray(model(jnp.asarray(ids_T[None]))[0], np.float64)

    exact, model = exported.format == "f32", load(exported.source, packed=False)
    # The sums that merge an adapter may be taken in another order, so its weights are compared instead.
    merged = values(model) if exact and source.steps and source.metadata().base else {}
    want = logits(model)
    del model
    model = load(exported.out, packed=False)
    for path, x in values(model).items() if merged else ():
        if jnp.abs(x - merged[path]).max() > _MERGING_ERROR * jnp.abs(x).max():
            raise K3Error(f"{exported.out} does not have the {path} of {exported.source}. Do not use it.")
    got = {"export": logits(model)}
    if model.setup.qat:
        got["plain"] = logits(fill(Model(cfg, dataclasses.replace(model.setup, qat=None)), values(model)))
    if not np.isfinite(want).all():
        return {"skipped": "the source's logits are not finite, although its weights are"}
    exact &= not merged
    if not all(np.isfinite(x).all() for x in got.values()) or (exact and (got["export"] != want).any()):
        raise K3Error(f"{exported.out} does not give the logits of {exported.source}. Do not use it.")
    report = {name: _compare(x, want) for name, x in got.items()}
    if (divergence := report["export"]["mean_kl"]) > _USUAL_KL:
        log.warning(f"Rounding has changed this model much: the mean KL is {divergence:.2g} nats a token.")
    return {"tokens": len(ids_T), "max_logit": float(np.abs(want).max()), **report}
