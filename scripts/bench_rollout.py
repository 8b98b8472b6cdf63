"""One round of rollouts, with and without the prefix cache: python scripts/bench_rollout.py

A fresh 4-layer model of hidden size 64 answers 16 prompts of 60 to 200 tokens, 8 times each, with 20
to 100 tokens.
"""

import time

import jax
import numpy as np

from k3train.config.files import load_config
from k3train.config.posttrain import RlConfig
from k3train.core.params import fill, initialize
from k3train.execution.model import Model
from k3train.inference.engine import Engine
from k3train.inference.request import SamplingParams
from k3train.inference.sizes import rollout_sizes
from k3train.model.setup import Setup
from k3train.runtime.devices import configure_runtime

PROMPTS, GROUP = 16, 8
SIZES = {"hidden_size": 64, "kda_num_heads": 4, "num_attention_heads": 4, "intermediate_size": 128}


def one_round(model: Model, engine: Engine) -> str:
    rng, start, cpu = np.random.default_rng(0), time.perf_counter(), time.process_time()
    engine.counts.clear()
    engine.load(model)
    for prompt in range(PROMPTS):
        ids = rng.integers(0, 256, rng.integers(60, 201)).tolist()
        for seed in range(prompt * GROUP, (prompt + 1) * GROUP):
            engine.submit(ids, SamplingParams(int(rng.integers(20, 101)), temperature=1, seed=seed))
    drawn = sum(map(len, iter(engine.step, [])))
    times = f"{time.perf_counter() - start:.2f} s ({time.process_time() - cpu:.2f} CPU-s)"
    return f"{engine.counts['prefilled']} tokens prefilled and {drawn} drawn in {times}"


def main() -> None:
    config = load_config("smoke", {f"model.{key}": str(value) for key, value in SIZES.items()})
    configure_runtime()
    shapes = Model(config.model, Setup(config.compute, platform=jax.default_backend()))
    model = fill(shapes, jax.jit(lambda: initialize(shapes, jax.random.key(0)))())
    for blocks in (1024, 0):
        rl = RlConfig(cache_block=16, cache_blocks=blocks)
        engine = Engine(rollout_sizes(rl, PROMPTS * GROUP, 304, 256))
        for number in range(1, 4):
            print(f"pool of {blocks}, round {number}: {one_round(model, engine)}")


if __name__ == "__main__":
    main()
