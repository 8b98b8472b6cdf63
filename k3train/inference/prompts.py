"""Checks what a caller asks to be generated, and pads its prompts."""

import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from k3train.core.mesh import device_count
from k3train.errors import InputError
from k3train.execution.model import Model

PREFILL_CHUNK = 512


def bucket(length: int) -> int:
    """Lengths are rounded up to a power of two, so that few shapes are ever compiled."""
    return max(16, 1 << (length - 1).bit_length())


def is_whole(number: Any, least: int, below: float = math.inf) -> bool:
    return (
        isinstance(number, numbers.Integral) and not isinstance(number, bool) and least <= int(number) < below
    )


def check_sampling(max_tokens: int, temperature: float, top_p: float, seed: int) -> None:
    for good, problem in (
        (is_whole(max_tokens, 0, 2**24), f"max_tokens must be from 0 to 2**24 - 1, got {max_tokens!r}"),
        (0 <= temperature < math.inf, f"temperature must be finite and at least 0, got {temperature!r}"),
        (0 < top_p <= 1, f"top_p must be above 0 and at most 1, got {top_p!r}"),
        (is_whole(seed, 0, 2**32), f"seed must be an integer from 0 to 2**32 - 1, got {seed!r}"),
    ):
        if not good:
            raise InputError(problem)


def _checked_prompt(number: int, prompt: Any, vocabulary: int) -> np.ndarray:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"prompts[{number}] must be a list of at least one token id, got {prompt!r:.60}")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(f"prompts[{number}] must hold ids from 0 to {vocabulary - 1}")
    return ids


def checked_stops(stop_ids: Collection[int], vocab_size: int | None) -> list[int]:
    if vocab_size is not None and not is_whole(vocab_size, 1):
        raise InputError(f"vocab_size must be a positive integer, got {vocab_size!r}")
    stops = np.asarray(list(stop_ids)).tolist() if isinstance(stop_ids, Iterable) else [None]
    if not all(is_whole(stop, 0) for stop in stops):
        raise InputError(f"stop_ids must be a list of token ids, got {stop_ids!r}")
    return stops


def pad_prompts(model: Model, prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray, int]:
    """Ids in whole chunks, with empty rows to fill the mesh; the rows' lengths; and the size of a chunk."""
    checked = [_checked_prompt(number, ids, model.cfg.vocab_size) for number, ids in enumerate(prompts)]
    spare = -len(checked) % device_count(model.setup.mesh)
    lengths = np.array([len(ids) for ids in checked] + [0] * spare, np.int32)
    longest = int(lengths.max(initial=0))
    chunk = min(PREFILL_CHUNK, bucket(longest))
    padded = np.zeros((len(lengths), longest + -longest % chunk), np.int32)
    for row, ids in enumerate(checked):
        padded[row, : len(ids)] = ids
    return padded, lengths, chunk
