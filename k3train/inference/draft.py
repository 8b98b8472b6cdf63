"""The MTP layer as a draft model, on one device's rows. The model is `taken_apart`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.model import ModelConfig
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.execution.mtp import empty_mtp_cache, run_mtp
from k3train.inference.request import is_whole
from k3train.inference.sampling import Sampler
from k3train.model.setup import Tokens
from k3train.model.sublayer import Cache

MOST_GUESSES = 64


def check_draft(cfg: ModelConfig, draft_tokens: int) -> None:
    if not is_whole(draft_tokens, 1, MOST_GUESSES + 1):
        raise InputError(f"draft_tokens must be an integer from 1 to {MOST_GUESSES}, got {draft_tokens!r}")
    if not cfg.mtp_layers:
        raise InputError(
            "This model has no MTP layer to draft with; an export never has one. Use the workdir of a run "
            "with model.mtp_layers 1, or train a draft model: k3train train --config draft --init-from SRC"
        )


def empty_draft_cache(model: Model, rows: int, capacity: int) -> Cache:
    """Its state is the draft's newest output, from which it makes the first guess.

    The draft has read each of the target's features with the token after it, so their lengths agree.
    """
    a_BD = jnp.zeros((rows, model.cfg.hidden_size), model.setup.dtype)
    return Cache(a_BD, empty_mtp_cache(model.mtp, rows, capacity, a_BD.dtype).entries)


def newest(x_BT: Array, count_B: Array) -> Array:
    return x_BT[jnp.arange(len(x_BT)), jnp.maximum(count_B - 1, 0)]


def read(model: Model, cache: Cache, length_B: Array, a_BTD: Array, next_BT: Array, count_B: Array) -> Cache:
    """Reads `count` inputs after each row's first `length`, over any guesses that were there."""
    real_BT = jnp.arange(next_BT.shape[1]) < count_B[:, None]
    tokens = Tokens(real_BT.astype(jnp.int32), model.setup, length_B)
    a_BTD, _, layer = run_mtp(
        model.mtp, a_BTD, model.embed(next_BT * real_BT), tokens, Cache(entries=cache.entries)
    )
    return Cache(jnp.where(count_B[:, None] > 0, newest(a_BTD, count_B), cache.state), layer.entries)


def propose(
    model: Model, cache: Cache, length_B: Array, keys_BJ: Array, sampler: Sampler, vocab_size: int
) -> tuple[Array, Array, Cache]:
    """A guess for each key, the logits that they are drawn from, and the cache, which has not moved on."""

    def guess(cache: Cache, keys_B: Array) -> tuple[Array, Array]:
        logits_BV = model.logits(cache.state[:, None], model.mtp.read)[:, 0, :vocab_size]
        return sampler.draw(keys_B, logits_BV), logits_BV

    def step(carry: tuple[Cache, Array, Array], keys_B: Array) -> tuple[Any, Any]:
        cache, length_B, guess_B = carry
        cache = read(model, cache, length_B, cache.state[:, None], guess_B[:, None], jnp.ones_like(guess_B))
        found = guess(cache, keys_B)
        return (cache, length_B + 1, found[0]), found

    first = guess(cache, keys_BJ[:, 0])
    (after, *_), later = jax.lax.scan(step, (cache, length_B, first[0]), keys_BJ[:, 1:].T)
    both = zip(first, later, strict=True)
    guesses_BJ, logits_BJV = (jnp.concatenate([x[None], y]).swapaxes(0, 1) for x, y in both)
    return guesses_BJ, logits_BJV, cache._replace(entries=after.entries)
