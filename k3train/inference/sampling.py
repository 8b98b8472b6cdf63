"""From one row's logits to its next token."""

import jax
import jax.numpy as jnp
from jax import Array

# What `sample` gives for logits that are not finite.
BROKEN = -1


def nucleus(logits_V: Array, top_p: Array) -> Array:
    """Keeps the fewest likeliest tokens whose probabilities reach `top_p`, and those tied with the last."""
    ranked_V = jnp.sort(logits_V, descending=True)
    p_V = jax.nn.softmax(ranked_V)
    lowest = jnp.where(jnp.cumsum(p_V) - p_V < top_p, ranked_V, jnp.inf).min()
    return jnp.where(logits_V >= lowest, logits_V, -jnp.inf)


def shaped(logits_V: Array, temperature: Array, top_p: Array | None) -> Array:
    """The logits of the distribution that is sampled."""
    logits_V = (logits_V - logits_V.max()) / temperature
    return logits_V if top_p is None else nucleus(logits_V, top_p)


def sample(key: Array, logits_V: Array, temperature: Array | None, top_p: Array | None) -> Array:
    """With no `temperature`, the likeliest token."""
    finite = jnp.isfinite(logits_V).all()
    if temperature is not None:
        logits_V = shaped(logits_V, temperature, top_p) + jax.random.gumbel(key, logits_V.shape)
    return jnp.where(finite, logits_V.argmax(), BROKEN)


def judge(
    key: Array,
    logits_JV: Array,
    guesses_J: Array,
    guessed_JV: Array,
    temperature: Array | None,
    top_p: Array | None,
) -> tuple[Array, Array]:
    """How many guesses stand, and the token after those: together, as if sampled from `logits` one by one.

    Each guess was a `sample` of its `guessed` logits. `logits` has one more row, for after the last guess.
    """
    finite = jnp.isfinite(logits_JV).all() & jnp.isfinite(guessed_JV).all()
    if temperature is None:
        best_J = logits_JV.argmax(-1)
        count = jnp.cumprod(guesses_J == best_J[:-1]).sum()
        return count * finite, jnp.where(finite, best_J[count], BROKEN)

    def chances(x_JV: Array) -> Array:
        return jax.nn.softmax(jax.vmap(lambda x_V: shaped(x_V, temperature, top_p))(x_JV))

    p_JV, q_JV = chances(logits_JV), jnp.pad(chances(guessed_JV), [(0, 1), (0, 0)])
    (for_guesses, for_token), at = jax.random.split(key), (jnp.arange(len(guesses_J)), guesses_J)
    count = jnp.cumprod(jax.random.uniform(for_guesses, guesses_J.shape) * q_JV[at] < p_JV[at]).sum()
    rest_V = jnp.maximum(p_JV[count] - q_JV[count], 0)
    # Rounding can reject a guess although the two distributions are equal.
    token = jax.random.categorical(for_token, jnp.log(jnp.where(rest_V.any(), rest_V, p_JV[count])))
    return count * finite, jnp.where(finite, token, BROKEN)
