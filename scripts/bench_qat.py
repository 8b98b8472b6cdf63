"""What QAT adds to a `bench` step: python scripts/bench_qat.py

The steps take turns of four, of which the first two settle the heap. It fails above 15%.
"""

import sys
import time

import numpy as np

from k3train.config.files import load_config
from k3train.data.loader.corpus import Corpus
from k3train.runtime.devices import configure_runtime, split_cpu
from k3train.trainer.program import Program

ROUNDS, TURN = 2, 4


def main() -> int:
    config = load_config("bench", {"qat.start_step": "2"})
    configure_runtime()
    split_cpu(config)
    program, train = Program(config).with_kernels(), config.train
    steps = [program.at(step).start_compiling().result() for step in (1, 2)]
    corpus = Corpus(config.data, config.model.vocab_size)
    stream = corpus.stream(batch_size=train.batch_size, seq_len=train.seq_len, seed=train.seed)
    state, seconds = program.initial_state(), np.zeros((ROUNDS, 2, TURN))
    for number, place in enumerate(np.ndindex(seconds.shape)):
        batch, start = program.put(stream.batch(number)), time.perf_counter()
        state, report = steps[place[1]](state, batch, np.float32(1e-4))
        report["loss"].block_until_ready()
        seconds[place] = time.perf_counter() - start
    plain, quantised = np.median(seconds[..., 2:], axis=(0, 2))
    extra = quantised / plain - 1
    print(f"Seconds by round, without and with QAT:\n{seconds.round(2)}")
    print(f"A step takes {plain:.2f} s, and {quantised:.2f} s with QAT, which adds {extra:.1%}.")
    return int(extra > 0.15)


if __name__ == "__main__":
    sys.exit(main())
