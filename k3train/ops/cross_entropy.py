"""Log-probabilities of targets, without ever holding the logits of a long batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.ops.blocks import join_blocks, split_blocks
from k3train.ops.buffers import zeros_with
from k3train.ops.matmul import einsum, wide_matmul


def tokens_at_once(vocabulary: int, platform: str) -> int:
    """Every chunk reads the whole head and adds to its gradient, so chunks must not be too short."""
    logits = 2**24 if platform == "cpu" else 2**28
    return 2 ** max(10, (logits // vocabulary).bit_length() - 1)  # A power of two divides most batches.


def reduce_logits(function: Callable, hidden_SD: Array, head_DV: Array, targets_S: Array, chunk: int) -> Any:
    """`function(logits_SV, targets_S)`, a chunk of tokens at a time. It returns a tree of `[S]` arrays."""
    tokens = len(hidden_SD)

    def score(piece: tuple[Array, Array]) -> Any:
        return function(wide_matmul(piece[0], head_DV, hidden_SD.dtype), piece[1])

    if tokens <= chunk:
        return score((hidden_SD, targets_S))
    pieces = split_blocks(hidden_SD, chunk), split_blocks(targets_S, chunk)
    found = jax.lax.map(jax.checkpoint(score, prevent_cse=False), pieces)
    return jax.tree.map(lambda x: join_blocks(x, tokens), found)


def logsumexp_in_one_pass(logits_SV: Array) -> Array:
    """Each partial sum carries its own largest logit."""

    def join(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        peak = jnp.maximum(a[0], b[0])
        return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)

    start = jnp.finfo(jnp.float32).min, jnp.float32(0)
    peak_S, mass_S = jax.lax.reduce((logits_SV, jnp.ones_like(logits_SV)), start, join, [1])
    return peak_S + jnp.log(mass_S)


def _at_targets(logits_SV: Array, targets_S: Array) -> Array:
    return jnp.take_along_axis(logits_SV, targets_S[:, None], axis=-1)[:, 0]


def _forward(hidden_CSD: Array, head_DV: Array, targets_CS: Array) -> tuple[Array, Any]:
    narrow_DV = head_DV.astype(dtype := hidden_CSD.dtype)

    def score(piece: tuple[Array, Array]) -> tuple[Array, Array]:
        logits_SV = einsum("sd,dv->sv", piece[0], narrow_DV, dtype)
        plain = functools.partial(jax.nn.logsumexp, axis=1)
        total_S = jax.lax.platform_dependent(logits_SV, cuda=logsumexp_in_one_pass, default=plain)
        return _at_targets(logits_SV, piece[1]) - total_S, total_S

    found_CS, totals_CS = jax.lax.map(score, (hidden_CSD, targets_CS))
    return found_CS, (hidden_CSD, head_DV, targets_CS, totals_CS)


def _backward(saved: tuple[Array, ...], dy_CS: Array) -> tuple[Array, Array, None]:
    """The logits are made again, and one pass over them gives their gradient."""
    hidden_CSD, head_DV, targets_CS, totals_CS = saved
    narrow_DV, vocabulary = head_DV.astype(dtype := hidden_CSD.dtype), head_DV.shape[1]

    def step(d_head_DV: Array, piece: tuple[Array, ...]) -> tuple[Array, Array]:
        hidden_SD, targets_S, total_S, dy_S = piece
        p_SV = jnp.exp(einsum("sd,dv->sv", hidden_SD, narrow_DV, dtype) - total_S[:, None])
        d_SV = ((jax.nn.one_hot(targets_S % vocabulary, vocabulary) - p_SV) * dy_S[:, None]).astype(dtype)
        d_hidden_SD = wide_matmul(d_SV, narrow_DV, dtype, "nt").astype(dtype)
        return d_head_DV + wide_matmul(hidden_SD, d_SV, dtype, "tn"), d_hidden_SD

    dy_CS, zeros = zeros_with(dy_CS, head_DV.shape, jnp.float32)
    d_head_DV, d_hidden_CSD = jax.lax.scan(step, zeros, (hidden_CSD, targets_CS, totals_CS, dy_CS))
    return d_hidden_CSD, d_head_DV.astype(head_DV.dtype), None


@jax.custom_vjp
def _by_chunk(hidden_CSD: Array, head_DV: Array, targets_CS: Array) -> Array:
    return _forward(hidden_CSD, head_DV, targets_CS)[0]


_by_chunk.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames="chunk")
def target_log_probs(hidden_SD: Array, head_DV: Array, targets_S: Array, chunk: int) -> Array:
    """`log softmax(hidden @ head)[target]` for each token, in float32."""
    tokens = len(hidden_SD)
    if tokens <= chunk:
        logits_SV = wide_matmul(hidden_SD, head_DV, hidden_SD.dtype)
        return _at_targets(logits_SV, targets_S) - jax.nn.logsumexp(logits_SV, axis=1)
    return join_blocks(
        _by_chunk(split_blocks(hidden_SD, chunk), head_DV, split_blocks(targets_S, chunk)), tokens
    )
