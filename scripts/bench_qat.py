"""What QAT adds to a `bench` step: python scripts/bench_qat.py

The two steps take turns, so that a change in the machine's speed falls on both. It fails above 15%.
"""

import sys
import time

import numpy as np

from k3train.config.files import load_config
from k3train.data.corpus import Corpus
from k3train.trainer.program import Program
from k3train.trainer.runtime import configure_runtime, split_cpu

ROUNDS = 12


def main() -> int:
    config = load_config("bench", {"qat.start_step": "2"})
    configure_runtime()
    split_cpu(config)
    program, train = Program(config).with_kernels(), config.train
    steps = [program.at(step).start_compiling().result() for step in (1, 2)]
    corpus = Corpus(config.data, config.model.vocab_size)
    stream = corpus.stream(batch_size=train.batch_size, seq_len=train.seq_len, seed=train.seed)
    state, seconds = program.initial_state(), np.zeros((ROUNDS, 2))
    for number, which in np.ndindex(seconds.shape):
        batch, start = program.put(stream.batch(number)), time.perf_counter()
        state, report = steps[which](state, batch, np.float32(1e-4))
        report["loss"].block_until_ready()
        seconds[number, which] = time.perf_counter() - start
    plain, quantised = np.median(seconds[2:], axis=0)
    extra = np.median(seconds[2:, 1] / seconds[2:, 0]) - 1
    print(f"A step takes {plain:.2f} s, and {quantised:.2f} s with QAT; the median round adds {extra:.1%}.")
    return int(extra > 0.15)


if __name__ == "__main__":
    sys.exit(main())
