"""From logits to tokens. The functions take one row, and `Sampler` a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# In place of a token: for logits that are not finite, and after the last token of a speculative round.
BROKEN, REJECTED = -1, -2


def nucleus(logits_V: Array, top_p: Array) -> Array:
    """Keeps the fewest likeliest tokens whose probabilities reach `top_p`, and those tied with the last."""
    ranked_V = jnp.sort(logits_V, descending=True)
    p_V = jax.nn.softmax(ranked_V)
    lowest = jnp.where(jnp.cumsum(p_V) - p_V < jnp.maximum(top_p, 1e-30), ranked_V, jnp.inf).min()
    return jnp.where((logits_V >= lowest) | (top_p >= 1), logits_V, -jnp.inf)


def shaped(logits_V: Array, temperature: Array, top_p: Array | None) -> Array:
    """The logits of the distribution that is sampled. At temperature 0 it holds only the likeliest token."""
    allowed_V = (temperature > 0) | (jnp.arange(len(logits_V)) == logits_V.argmax())
    logits_V = jnp.where(allowed_V, (logits_V - logits_V.max()) / jnp.maximum(temperature, 1e-20), -jnp.inf)
    return logits_V if top_p is None else nucleus(logits_V, top_p)


def sample(key: Array, logits_V: Array, temperature: Array | None, top_p: Array | None) -> Array:
    """With no `temperature`, the likeliest token."""
    if temperature is not None:
        logits_V = shaped(logits_V, temperature, top_p) + jax.random.gumbel(key, logits_V.shape)
    return logits_V.argmax()


def verify(
    key: Array,
    logits_JV: Array,
    guesses_J: Array,
    guessed_JV: Array,
    temperature: Array | None,
    top_p: Array | None,
) -> tuple[Array, Array]:
    """How many guesses are accepted, and the token after those: as if sampled from `logits` one by one.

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


def with_log_probs(tokens_BT: Array, logits_BTV: Array) -> tuple[Array, Array]:
    """They are over the whole head, so a token is `BROKEN` if any of that is."""
    chosen_BT = jnp.take_along_axis(logits_BTV, jnp.maximum(tokens_BT, 0)[..., None], axis=2)[..., 0]
    good_BT = jnp.isfinite(logits_BTV).all(-1) | (tokens_BT == REJECTED)
    return jnp.where(good_BT, tokens_BT, BROKEN), chosen_BT - jax.nn.logsumexp(logits_BTV, -1)


class Sampler(NamedTuple):
    """Each row's `SamplingParams`. The last two may be None if no row needs them, which saves their work."""

    seed_B: Any
    index_B: Any
    temperature_B: Any
    top_p_B: Any

    def keys(self, position_B: Array) -> Array:
        """For the draws that start with the token at `position`."""
        keys_B, fold_in = jax.vmap(jax.random.key)(self.seed_B), jax.vmap(jax.random.fold_in)
        return fold_in(jnp.where(self.index_B < 0, keys_B, fold_in(keys_B, self.index_B)), position_B)

    def by_row(self, function: Callable, *arrays: Array) -> Any:
        """`function` of each row's arrays, temperature and `top_p`. Sorting is skipped if no row needs it."""

        def run(top_p_B: Array | None = None) -> Any:
            return jax.vmap(function)(*arrays, self.temperature_B, top_p_B)

        if self.top_p_B is None:
            return run()
        return jax.lax.cond((self.top_p_B < 1).any(), lambda: run(self.top_p_B), run)

    def draw(self, keys_B: Array, logits_BV: Array) -> Array:
        return self.by_row(sample, keys_B, logits_BV)
