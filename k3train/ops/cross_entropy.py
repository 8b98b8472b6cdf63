"""Log-probabilities of targets, without ever holding the logits of a long batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.blocks import join_blocks, split_blocks
from k3train.ops.matmul import wide_matmul

_LOGITS_AT_ONCE = 2**24


def reduce_logits(
    function: Callable, hidden_SD: Array, head_DV: Array, targets_S: Array, chunk: int | None = None
) -> Any:
    """`function(logits_SV, targets_S)`, a chunk of tokens at a time. It returns a tree of `[S]` arrays."""
    tokens, vocabulary = len(hidden_SD), head_DV.shape[1]
    # Every chunk reads the whole head and adds to its gradient, so chunks must not be too short.
    chunk = chunk or max(1024, _LOGITS_AT_ONCE // vocabulary)

    def score(piece: tuple[Array, Array]) -> Any:
        return function(wide_matmul(piece[0], head_DV, hidden_SD.dtype), piece[1])

    if tokens <= chunk:
        return score((hidden_SD, targets_S))
    pieces = split_blocks(hidden_SD, chunk), split_blocks(targets_S, chunk)
    found = jax.lax.map(jax.checkpoint(score, prevent_cse=False), pieces)
    return jax.tree.map(lambda x: join_blocks(x, tokens), found)


def target_log_probs(hidden_SD: Array, head_DV: Array, targets_S: Array, chunk: int | None = None) -> Array:
    """`log softmax(hidden @ head)[target]` for each token, in float32."""

    def log_probs(logits_SV: Array, targets_S: Array) -> Array:
        chosen_S = jnp.take_along_axis(logits_SV, targets_S[:, None], axis=-1)[:, 0]
        return chosen_S - jax.nn.logsumexp(logits_SV, axis=-1)

    return reduce_logits(log_probs, hidden_SD, head_DV, targets_S, chunk)
