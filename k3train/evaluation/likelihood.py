"""The log-likelihood of continuations, in batches of a few shapes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from k3train.data.batch import Batch
from k3train.errors import K3Error
from k3train.evaluation.progress import tracked
from k3train.evaluation.scorer import Scorer, default_batch_size

Pair = tuple[np.ndarray, np.ndarray]

_SHORTEST_ROW = 64


class _Window(NamedTuple):
    """One row: the last `scored` of its tokens belong to the continuation of pair number `pair`."""

    pair: int
    tokens: np.ndarray
    scored: int


def _windows(pairs: Sequence[Pair], seq_len: int) -> Iterator[_Window]:
    """Each token of a continuation is scored in one window, which reaches back as far as a row allows."""
    for number, (context, continuation) in enumerate(pairs):
        tokens = np.concatenate([context, continuation])
        for start in range(len(context), len(tokens), seq_len):
            stop = min(start + seq_len, len(tokens))
            yield _Window(number, tokens[max(0, stop - seq_len - 1) : stop], stop - start)


def _row_length(window: _Window, seq_len: int) -> int:
    return min(seq_len, max(_SHORTEST_ROW, 1 << (len(window.tokens) - 2).bit_length()))


def _pack(groups: Sequence[Sequence[_Window]], shape: tuple[int, int], index: int, rows: slice) -> Batch:
    batch = Batch._make(np.zeros(shape, kind) for kind in ("i4", "i4", "i4", "f4"))
    for row, (_, tokens, scored) in enumerate(groups[index]):
        size = len(tokens) - 1
        batch.inputs[row, :size], batch.targets[row, :size] = tokens[:-1], tokens[1:]
        batch.segment_ids[row, :size], batch.weights[row, size - scored : size] = 1, 1
    return Batch._make(x[rows] for x in batch)


def log_likelihoods(
    scorer: Scorer, pairs: Sequence[Pair], seq_len: int, batch_size: int | None
) -> list[tuple[float, bool]]:
    """Each continuation's log-likelihood, and whether it is the greedy one. No context may be empty."""
    totals, misses = np.zeros(len(pairs)), np.zeros(len(pairs), int)
    length_of = functools.partial(_row_length, seq_len=seq_len)
    # Longest first, so that a lack of memory shows at once.
    ordered = sorted(_windows(pairs, seq_len), key=length_of, reverse=True)
    for length, alike in itertools.groupby(ordered, length_of):
        windows, size = list(alike), scorer.fit(batch_size or default_batch_size(length))
        groups = [windows[start : start + size] for start in range(0, len(windows), size)]
        results = scorer.run(functools.partial(_pack, groups, (size, length)), len(groups), size, length)
        for found, group in zip(tracked(results, len(groups), f"rows of {length}"), groups, strict=True):
            for row, window in enumerate(group):
                totals[window.pair] -= found["row_loss"][row]
                misses[window.pair] += found["row_misses"][row]
    if not np.isfinite(totals).all():  # The harness would pick among NaNs, and report a plausible accuracy.
        raise K3Error("the model's log-likelihoods are not finite")
    return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))
