"""A batch of packed rows, and how runs of tokens become one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Arrays of shape [rows, seq_len]: NumPy's on the host, JAX's in the step."""

    inputs: Any  # int32
    targets: Any  # int32: the next token
    segment_ids: Any  # int32: from 1 in each row; 0 is padding, which comes last
    weights: Any  # float32: 0 for padding and for a target that is in the next document, or not scored


class Run(NamedTuple):
    """Consecutive tokens of a source, which may cover several documents."""

    tokens: np.ndarray
    last: np.ndarray  # bool: the token ends its document
    following: int | None  # the target of the final token, if its document goes on
    scored: np.ndarray | None = None  # bool: predicting the token counts in the loss. None: every one's does


def pack(rows: Sequence[Sequence[Run]], seq_len: int) -> Batch:
    """Lays each row's runs end to end. A segment ends with each document and with each run."""
    shape = (len(rows), seq_len)
    inputs, targets, segment_ids = (np.zeros(shape, np.int32) for _ in range(3))
    weights = np.zeros(shape, np.float32)
    for i, runs in enumerate(rows):
        if not runs:
            continue
        tokens = np.concatenate([run.tokens for run in runs])
        last = np.concatenate([run.last for run in runs])
        size = len(tokens)
        inputs[i, :size] = tokens
        targets[i, : size - 1] = tokens[1:]
        weights[i, :size] = ~last
        end = -1
        for run in runs:
            end += len(run.tokens)
            last[end] = True
            if run.scored is not None:
                weights[i, end + 1 - len(run.tokens) : end] *= run.scored[1:]
            if run.following is None:
                weights[i, end] = 0
            else:
                targets[i, end] = run.following
        segment_ids[i, :size] = 1 + np.cumsum(last) - last
    return Batch(inputs, targets, segment_ids, weights)
