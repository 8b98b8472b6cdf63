"""What one device does in speculative decoding, for its own rows. The model is `for_decoding`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.execution.model import Model, ModelCache
from k3train.execution.mtp import fused, run_mtp
from k3train.inference.sampling import judge, sample
from k3train.model.setup import Tokens
from k3train.model.sublayer import Cache


class State(NamedTuple):
    """The model has read all tokens but the `last`; the draft, each feature with the token after it."""

    cache: ModelCache
    latents_BSL: Array
    """The draft's MLA cache, which has the same lengths."""
    a_BD: Array
    """The draft's newest output, from which it guesses the token after `last`."""
    last_B: Array
    rows_B: Array


class Sampling(NamedTuple):
    seed: Array
    temperature: Array | None
    top_p: Array | None

    def keys(self, rows_B: Array, position_B: Array) -> Array:
        """For the draws that start with the token at `position`."""
        keys_B = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(self.seed), rows_B)
        return jax.vmap(jax.random.fold_in)(keys_B, position_B)

    def draw(self, keys_B: Array, logits_BV: Array) -> Array:
        return jax.vmap(lambda key, x_V: sample(key, x_V, self.temperature, self.top_p))(keys_B, logits_BV)


def begin(model: Model, cache: ModelCache, rows_B: Array, *, capacity: int) -> State:
    rows, dtype = len(rows_B), model.setup.dtype
    latents_BSL = model.mtp.mla.empty_cache(rows, capacity, dtype).entries
    a_BD = jnp.zeros((rows, model.cfg.hidden_size), dtype)
    return State(cache, latents_BSL, a_BD, jnp.zeros_like(rows_B), rows_B)


def _newest(x_BT: Array, count_B: Array) -> Array:
    return x_BT[jnp.arange(len(x_BT)), jnp.maximum(count_B - 1, 0)]


def _draft(
    model: Model, a_BTD: Array, next_BT: Array, count_B: Array, past: ModelCache
) -> tuple[Array, ModelCache]:
    """The draft's output after each row's first `count` inputs, and its cache."""
    real_BT = jnp.arange(next_BT.shape[1]) < count_B[:, None]
    tokens = Tokens(real_BT.astype(jnp.int32), model.setup, past.length_B)
    a_BTD, _, cache = run_mtp(
        model.mtp, a_BTD, model.embed(next_BT * real_BT), tokens, Cache(entries=past.layers)
    )
    return _newest(a_BTD, count_B), ModelCache(past.length_B + count_B, cache.entries)


def _caught_up(model: Model, state: State, cache: ModelCache, features_BTD: Array, next_BT: Array) -> State:
    """The draft reads the features of the tokens that `cache` has gained, over what it had guessed there."""
    count_B, past = cache.length_B - state.cache.length_B, ModelCache(state.cache.length_B, state.latents_BSL)
    a_BD, past = _draft(model, fused(model.mtp, features_BTD, model.setup), next_BT, count_B, past)
    a_BD = jnp.where(count_B[:, None] > 0, a_BD, state.a_BD)
    last_B = jnp.where(count_B > 0, _newest(next_BT, count_B), state.last_B)
    return State(cache, past.layers, a_BD, last_B, state.rows_B)


def read(
    model: Model, state: State, ids_BT: Array, left_B: Array, how: Sampling, *, vocab_size: int
) -> tuple[State, Array]:
    """Reads all but the last of `ids`, the start of what is `left` of each prompt. Also returns `last`."""
    place_T = jnp.arange(ids_BT.shape[1] - 1)
    real_BT = place_T < left_B[:, None]
    features_BTD, cache = model.decode(ids_BT[:, :-1], real_BT, state.cache, model.mtp.taps)
    logits_B1V = model.logits(_newest(features_BTD, real_BT.sum(1))[:, None, -model.cfg.hidden_size :])
    first_B = how.draw(how.keys(state.rows_B, cache.length_B), logits_B1V[:, 0, :vocab_size])
    next_BT = jnp.where(place_T == left_B[:, None] - 1, first_B[:, None], ids_BT[:, 1:])
    state = _caught_up(model, state, cache, features_BTD, next_BT)
    return state, state.last_B


def _guess(
    model: Model, state: State, keys_BJ: Array, how: Sampling, vocab_size: int
) -> tuple[Any, Any, Array]:
    """A guess for each key, the logits that they are drawn from, and the draft's cache."""

    def choose(a_BD: Array, keys_B: Array) -> tuple[Array, Array]:
        logits_BV = model.logits(a_BD[:, None], model.mtp.read)[:, 0, :vocab_size]
        return how.draw(keys_B, logits_BV), logits_BV

    def step(carry: tuple[Array, Array, ModelCache], keys_B: Array) -> tuple[Any, Any]:
        a_BD, guess_B, past = carry
        a_BD, past = _draft(model, a_BD[:, None], guess_B[:, None], jnp.ones_like(guess_B), past)
        found = choose(a_BD, keys_B)
        return (a_BD, found[0], past), found

    first = choose(state.a_BD, keys_BJ[:, 0])
    start = state.a_BD, first[0], ModelCache(state.cache.length_B, state.latents_BSL)
    (*_, past), later = jax.lax.scan(step, start, keys_BJ[:, 1:].T)
    both = zip(first, later, strict=True)
    guesses_BJ, logits_BJV = (jnp.concatenate([x[None], y]).swapaxes(0, 1) for x, y in both)
    return guesses_BJ, logits_BJV, past.layers


def one_round(
    model: Model, state: State, running_B: Array, how: Sampling, *, vocab_size: int, guesses: int
) -> tuple[State, tuple[Array, Array]]:
    """Drafts, verifies and rewinds. Each row's new tokens are the first `count` of `[B, guesses + 1]`."""
    length_B, place_T = state.cache.length_B, jnp.arange(guesses + 1)
    keys_BT = jax.vmap(lambda key: jax.random.split(key, guesses + 1))(how.keys(state.rows_B, length_B + 1))
    guesses_BJ, guessed_BJV, latents_BSL = _guess(model, state, keys_BT[:, 1:], how, vocab_size)

    target = model.with_setup(speculative=True)
    ids_BT = jnp.concatenate([state.last_B[:, None], guesses_BJ], axis=1)
    real_BT = jnp.broadcast_to(running_B[:, None], ids_BT.shape)
    features_BTD, tried = target.decode(ids_BT, real_BT, state.cache, model.mtp.taps)
    logits_BTV = model.logits(features_BTD[..., -model.cfg.hidden_size :])[..., :vocab_size]
    rule = functools.partial(judge, temperature=how.temperature, top_p=how.top_p)
    accepted_B, token_B = jax.vmap(rule)(keys_BT[:, 0], logits_BTV, guesses_BJ, guessed_BJV)

    count_B = (accepted_B + 1) * running_B
    cache = target.rewind(length_B, tried, place_T < count_B[:, None])
    new_BT = jnp.where(place_T < accepted_B[:, None], jnp.roll(ids_BT, -1, axis=1), token_B[:, None])
    state = state._replace(latents_BSL=latents_BSL)
    return _caught_up(model, state, cache, features_BTD, new_BT), (new_BT, count_B)
