"""What the hybrid cache saves: python scripts/bench_decode.py

With fresh `bench` weights and one row. It fails unless a KDA-only token's cost is flat within a quarter, and
decoding is at least 20 times faster than recomputing.
"""

import dataclasses
import itertools
import sys
import time

import jax
import numpy as np

import k3train
from k3train.config.files import load_config
from k3train.config.model import ModelConfig
from k3train.core.params import fill, initialize
from k3train.execution.model import Model
from k3train.inference.generation import stream
from k3train.model.setup import Setup
from k3train.ops.trials import best_seconds
from k3train.runtime.devices import configure_runtime

CONFIG = load_config("bench")
CONTEXTS = (512, 4096, 16384)
PROMPT, NEW = 64, 512


def fresh(cfg: ModelConfig) -> Model:
    model = Model(cfg, Setup(CONFIG.compute, platform=jax.default_backend()))
    return fill(model, jax.jit(lambda: initialize(model, jax.random.key(0)))())


def ids(length: int) -> list[int]:
    return np.random.default_rng(0).integers(0, 256, length).tolist()


def token_seconds(model: Model, contexts: tuple[int, ...]) -> np.ndarray:
    """The contexts take turns, so that a change in the machine's speed falls on all."""
    streams, seconds = (
        [stream(model, [ids(n)], max_tokens=200) for n in contexts],
        np.zeros((10, len(contexts))),
    )
    for turn, which in np.ndindex(seconds.shape):
        ends = [time.perf_counter() for _ in itertools.islice(streams[which], 20)]
        seconds[turn, which] = np.median(np.diff(ends))
    return np.median(seconds, axis=0)


def recompute_seconds(model: Model) -> tuple[float, float]:
    """A forward pass for each token: at its own length, as if compiling were free; and padded to one length.

    A short, middle and long row are timed, and the rest interpolated.
    """
    lengths = [PROMPT, PROMPT + NEW // 2, PROMPT + NEW]
    rows = [np.array([ids(length)]) for length in lengths]
    seconds = [best_seconds(lambda row=row: int(model(row)[0, -1].argmax()), 5) for row in rows]
    return float(np.interp(np.arange(PROMPT, PROMPT + NEW), lengths, seconds).sum()), NEW * seconds[-1]


def main() -> int:
    configure_runtime()
    hybrid, kda_only = fresh(CONFIG.model), fresh(dataclasses.replace(CONFIG.model, full_attn_layers=()))
    costs = token_seconds(kda_only, CONTEXTS)
    for context, cost in zip(CONTEXTS, costs, strict=True):
        print(f"With KDA layers only, a token after {context:,} takes {1e3 * cost:.1f} ms.")
    cached = best_seconds(lambda: k3train.generate(hybrid, [ids(PROMPT)], max_tokens=NEW), 3)
    exact, padded = recompute_seconds(hybrid)
    print(f"{NEW} tokens take {cached:.2f} s with the cache.")
    print(f"Recomputing at each length takes {exact:.1f} s, or {exact / cached:.1f} times as long.")
    print(f"Recomputing one padded row takes {padded:.1f} s, or {padded / cached:.1f} times as long.")
    return int(costs.max() > 1.25 * costs[0] or exact < 20 * cached)


if __name__ == "__main__":
    sys.exit(main())
