"""Greedy decoding through the hybrid cache, against one full pass over the same text.

The weights are fresh: a model trained for a few steps writes spaces whatever its cache holds.
"""

import dataclasses
import time
from collections.abc import Iterator

import jax
import numpy as np

from acceptance.job import Figures, Job
from k3train.config.execution import MeshConfig
from k3train.config.files import load_config
from k3train.config.schema import Config
from k3train.core.params import fill, initialize
from k3train.execution.kernels import OPS, for_loading
from k3train.execution.model import Model
from k3train.inference.generation import stream
from k3train.model.setup import Setup
from k3train.runtime.devices import configure_runtime

PROMPTS, NEW = (80, 41, 64, 5), 48
# Of the mean shortfall. A near tie may fall either way; a token picked at random falls short by about 3.
BOUND = {"float32": 1e-3, "bfloat16": 0.1}


def fresh_model(config: Config) -> Model:
    """With the backends that `k3train.load` would choose."""
    compute, layout = dataclasses.replace(config.compute, remat="none"), MeshConfig(data=1)
    setup = Setup(for_loading(config.model, compute, layout, None), layout, jax.default_backend())
    model = Model(config.model, setup)
    return fill(model, jax.jit(lambda: initialize(model, jax.random.key(0)))())


def shortfalls(model: Model, prompts: list[list[int]], new_BN: np.ndarray) -> np.ndarray:
    """How far each new token's logit is below the full pass's largest, in deviations of the logits."""
    ids_BT = np.zeros((len(prompts), max(PROMPTS) + NEW), np.int32)
    for row, prompt, new in zip(ids_BT, prompts, new_BN, strict=True):
        row[: len(prompt) + NEW] = [*prompt, *new]
    logits_BTV = np.asarray(model(jax.device_put(ids_BT)), np.float32)
    logits_BNV = np.stack([x[len(prompt) - 1 :][:NEW] for x, prompt in zip(logits_BTV, prompts, strict=True)])
    chosen_BN = np.take_along_axis(logits_BNV, new_BN[..., None], -1)[..., 0]
    return (logits_BNV.max(-1) - chosen_BN) / logits_BNV.std(-1)


def check(model: Model, figures: Figures) -> Iterator[str]:
    draws = np.random.default_rng(0)
    prompts = [draws.integers(model.cfg.vocab_size, size=length).tolist() for length in PROMPTS]
    steps = [(tokens, time.perf_counter()) for tokens in stream(model, prompts, max_tokens=NEW)]
    found = shortfalls(model, prompts, np.array([tokens for tokens, _ in steps]).T)
    figures.update(
        dtype=model.setup.dtype.name,
        backends={op: getattr(model.setup.compute, op) for op in OPS},
        rows=len(prompts),
        tokens_per_second=len(prompts) / float(np.median(np.diff([end for _, end in steps]))),
        same_token=float((found == 0).mean()),
        shortfall=float(found.mean()),
    )
    if not figures["shortfall"] <= (bound := BOUND[figures["dtype"]]):
        yield f"The cache's tokens fall short by {figures['shortfall']:.2g} deviations; the bound is {bound}."


def run(job: Job, figures: Figures) -> Iterator[str]:
    configure_runtime()
    figures["preset"] = preset = "one_gpu" if job.full else "tiny"
    yield from check(fresh_model(load_config(preset, job.overrides)), figures)
