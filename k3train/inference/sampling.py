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


def sample(key: Array, logits_V: Array, temperature: Array | None, top_p: Array | None) -> Array:
    """With no `temperature`, the likeliest token."""
    finite = jnp.isfinite(logits_V).all()
    if temperature is not None:
        logits_V = (logits_V - logits_V.max()) / temperature
        logits_V = logits_V if top_p is None else nucleus(logits_V, top_p)
        logits_V += jax.random.gumbel(key, logits_V.shape)
    return jnp.where(finite, logits_V.argmax(), BROKEN)
