"""What the hybrid cache saves: python scripts/bench_decode.py

With fresh `bench` weights and one row. It fails unless a KDA-only token's cost is flat within a quarter, and
decoding is at least 20 times faster than recomputing.
"""

import dataclasses
import sys
import time

import jax
import numpy as np

import k3train
from k3train.config.files import load_config
from k3train.config.model import ModelConfig
from k3train.inference.generation import stream
from k3train.model.k3 import K3
from k3train.model.setup import Setup
from k3train.ops.trials import best_seconds
from k3train.params import fill, initialize
from k3train.trainer.runtime import configure_runtime

CONFIG = load_config("bench")
CONTEXTS = (512, 4096, 16384)
PROMPT, NEW = 64, 512


def fresh(cfg: ModelConfig) -> K3:
    model = K3(cfg, Setup(CONFIG.compute, platform=jax.default_backend()))
    return fill(model, jax.jit(lambda: initialize(model, jax.random.key(0)))())


def ids(length: int) -> list[int]:
    return np.random.default_rng(0).integers(0, 256, length).tolist()


def token_seconds(model: K3, context: int) -> float:
    ends = [time.perf_counter() for _ in stream(model, [ids(context)], max_tokens=200)]
    return float(np.median(np.diff(ends)))


def recompute_seconds(model: K3) -> float:
    """A forward pass for each token. A short, middle and long row are timed, and the rest interpolated."""
    lengths = [PROMPT, PROMPT + NEW // 2, PROMPT + NEW]
    rows = [np.array([ids(length)]) for length in lengths]
    seconds = [best_seconds(lambda row=row: int(model(row)[0, -1].argmax()), 5) for row in rows]
    return float(np.interp(np.arange(PROMPT, PROMPT + NEW), lengths, seconds).sum())


def main() -> int:
    configure_runtime()
    hybrid, kda_only = fresh(CONFIG.model), fresh(dataclasses.replace(CONFIG.model, full_attn_layers=()))
    print("| Context | A token, KDA layers only | A token, with MLA |\n|--:|--:|--:|")
    costs = []
    for context in CONTEXTS:
        costs.append(token_seconds(kda_only, context))
        with_mla = f"{1e3 * token_seconds(hybrid, context):.1f} ms" if context < CONTEXTS[-1] else "not run"
        print(f"| {context:,} | {1e3 * costs[-1]:.1f} ms | {with_mla} |", flush=True)
    cached = best_seconds(lambda: k3train.generate(hybrid, [ids(PROMPT)], max_tokens=NEW), 3)
    plain = recompute_seconds(hybrid)
    print(
        f"\n{NEW} tokens: {cached:.2f} s cached, {plain:.1f} s recomputed, {plain / cached:.1f} times faster."
    )
    return max(costs) > 1.25 * costs[0] or plain < 20 * cached


if __name__ == "__main__":
    sys.exit(main())
