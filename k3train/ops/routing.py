"""Choosing experts, and Quantile Balancing of the bias that steers the choice."""

import jax
import jax.numpy as jnp
from jax import Array


def choose_experts(scores_SE: Array, bias_E: Array, k: int) -> tuple[Array, Array]:
    """Each token's `k` experts, and its cutoff: the biased score of the best one left out."""
    best, experts = jax.lax.top_k(jax.lax.stop_gradient(scores_SE + bias_E), min(k + 1, len(bias_E)))
    # If the slices below are merged into the top-k, XLA no longer recognises it and sorts whole rows.
    # One barrier around both crashes its compiler on several devices.
    best, experts = jax.lax.optimization_barrier(best), jax.lax.optimization_barrier(experts)
    return experts[:, :k], best[:, -1]


def routing_weights(scores_SK: Array, scale: float) -> Array:
    """The chosen experts' unbiased scores, renormalised. A lone expert keeps its score, as in the release."""
    if scores_SK.shape[1] > 1:
        # A quotient's gradient squares the divisor, which for tiny scores would overflow. So it is made 1.
        total_S1 = scores_SK.sum(-1, keepdims=True)
        fixed_S1 = jax.lax.stop_gradient(total_S1)
        size_S1 = fixed_S1 + 1e-20
        scores_SK = scores_SK / size_S1 / (1 + (total_S1 - fixed_S1) / size_S1)
    return scores_SK * scale


def count_by_expert(experts: Array, num_experts: int, counted: Array | int = 1) -> Array:
    """How often each expert appears. Ids from `num_experts` up are ignored."""
    return jnp.zeros(num_experts, jnp.int32).at[experts].add(jnp.asarray(counted, jnp.int32), mode="drop")


def stepped_bias(load_E: Array, bias_E: Array, step: float) -> Array:
    """The rule that Quantile Balancing replaced: up for an expert below the mean load, down for one above."""
    return bias_E + step * jnp.sign(load_E.mean(dtype=jnp.float32) - load_E)


def _bin_edges(bias_E: Array, bins: int) -> tuple[Array, Array]:
    return bias_E.min() - 1, (bias_E.max() - bias_E.min() + 2) / bins


def bias_histogram(scores_SE: Array, cutoff_S: Array, bias_E: Array, real_S: Array, bins: int) -> Array:
    """`[E, bins]`: for each expert, the bias that it would need to be chosen by each real token."""
    low, width = _bin_edges(bias_E, bins)
    needed_SE = cutoff_S[:, None] - jax.lax.stop_gradient(scores_SE)
    bin_SE = jnp.clip(jnp.floor((needed_SE - low) / width).astype(jnp.int32), 0, bins - 1)
    cells = bin_SE + bins * jnp.arange(len(bias_E))
    return count_by_expert(cells, len(bias_E) * bins, real_S[:, None]).reshape(-1, bins)


def balanced_bias(histogram_EN: Array, bias_E: Array, k: int) -> Array:
    """The next step's bias: each expert's k/E quantile, centred. `bias_E` is what made the histogram."""
    experts, bins = histogram_EN.shape
    low, width = _bin_edges(bias_E, bins)
    tokens = histogram_EN[0].sum()
    # The target load tokens * k / E, as a whole part and a fraction: the product can pass 2**31.
    carry, remainder = jnp.divmod(tokens % experts * k, experts)
    whole = tokens // experts * k + carry
    cumulative = jnp.cumsum(histogram_EN, axis=-1)
    short = cumulative < whole + (remainder > 0)
    before = jnp.where(short, cumulative, 0).max(-1)
    inside = jnp.where(short, tokens, cumulative).min(-1) - before
    share = jnp.clip((whole - before + remainder / experts) / jnp.maximum(inside, 1), 0, 1)
    quantile = low + (short.sum(-1) + share) * width
    return jnp.where(tokens > 0, quantile - quantile.mean(), bias_E)
