"""The programs that feed rows of the cache and draw their next tokens. The model is `for_decoding`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.execution.model import Model, on_shards
from k3train.execution.mtp import fused
from k3train.inference.cache import ROWS, WHOLE, RowCache, place, put, take
from k3train.inference.draft import newest, propose, read
from k3train.inference.sampling import REJECTED, Sampler, verify, with_log_probs


class Inputs(NamedTuple):
    """Each row is fed the first `count` of its ids. The last three are for prefill."""

    ids_BT: Any
    count_B: Any
    sampler: Sampler
    fresh_B: Any = None
    """These rows start again from nothing."""
    next_B: Any = None
    """The prompt's token after these, or -1 at its end: the draft reads one ahead."""
    embedded_BTD: Any = None
    """The embedding where an id is -1."""


def _forward(model: Model, cache: RowCache, inputs: Inputs, vocab_size: int) -> tuple[Any, RowCache]:
    """One token for each row."""
    ids_BT, count_B, sampler, fresh_B, next_B, x_BTD = inputs
    if fresh_B is not None:
        cache = jax.tree.map(lambda x: jax.vmap(jnp.where)(fresh_B, jnp.zeros_like(x), x), cache)
    if x_BTD is not None:
        x_BTD = jnp.where(ids_BT[..., None] < 0, x_BTD, model.embed(jnp.maximum(ids_BT, 0)))
    place_T, taps = jnp.arange(ids_BT.shape[1]), model.mtp.taps if cache.draft else ()
    features_BTD, target = model.decode(ids_BT, place_T < count_B[:, None], cache.target, taps, x_BTD)
    logits_B1V = model.logits(newest(features_BTD, count_B)[:, None, -model.cfg.hidden_size :])
    token_B = sampler.draw(sampler.keys(target.length_B), logits_B1V[:, 0, :vocab_size])
    if draft := cache.draft:
        next_B = jnp.where(next_B < 0, token_B, next_B)
        next_BT = jnp.where(place_T == count_B[:, None] - 1, next_B[:, None], jnp.roll(ids_BT, -1, axis=1))
        a_BTD = fused(model.mtp, features_BTD, model.setup)
        draft = read(model, draft, cache.target.length_B, a_BTD, next_BT, count_B)
    return with_log_probs(token_B[:, None], logits_B1V), RowCache(target, draft)


def _speculate(
    model: Model, cache: RowCache, inputs: Inputs, vocab_size: int, guesses: int
) -> tuple[Any, RowCache]:
    """Drafts, verifies and rewinds: from 1 to `guesses + 1` tokens for each row, and then `REJECTED`.

    Guesses may fall past the cache's end, but only those after the last token that is wanted.
    """
    sampler, length_B, running_B = inputs.sampler, cache.target.length_B, inputs.count_B > 0
    assert cache.draft
    keys_BT = jax.vmap(lambda key: jax.random.split(key, guesses + 1))(sampler.keys(length_B + 1))
    guesses_BJ, draft_BJV, draft = propose(model, cache.draft, length_B, keys_BT[:, 1:], sampler, vocab_size)

    target, ids_BT = model.with_setup(speculative=True), jnp.concatenate([inputs.ids_BT, guesses_BJ], axis=1)
    real_BT = jnp.broadcast_to(running_B[:, None], ids_BT.shape)
    features_BTD, speculated = target.decode(ids_BT, real_BT, cache.target, model.mtp.taps)
    logits_BTV = model.logits(features_BTD[..., -model.cfg.hidden_size :])
    how = guesses_BJ, draft_BJV, sampler.temperature_B, sampler.top_p_B
    accepted_B, token_B = jax.vmap(verify)(keys_BT[:, 0], logits_BTV[..., :vocab_size], *how)

    place_T, count_B = jnp.arange(guesses + 1), (accepted_B + 1) * running_B
    kept_BT = place_T < count_B[:, None]
    new_BT = jnp.where(place_T < accepted_B[:, None], jnp.roll(ids_BT, -1, axis=1), token_B[:, None])
    draft = read(model, draft, length_B, fused(model.mtp, features_BTD, model.setup), new_BT, count_B)
    cache = RowCache(target.rewind(length_B, speculated, kept_BT), draft)
    return with_log_probs(jnp.where(kept_BT, new_BT, REJECTED), logits_BTV), cache


@functools.lru_cache(32)
def program(structure: Any, vocab_size: int, guesses: int | None) -> Callable:
    """`(leaves, cache, rows, inputs)` to each row's tokens and log-probabilities, and the cache.

    It takes the model's leaves: flattening a module would cost a small model more than the token does.
    Each device counts `rows` among its own, and None is all of them.
    """
    step: Callable = functools.partial(_speculate, guesses=guesses) if guesses else _forward

    def local(model: Model, cache: RowCache, rows_B: Array | None, inputs: Inputs) -> tuple[Any, RowCache]:
        if rows_B is None:
            return step(model, cache, inputs, vocab_size)
        drawn, some = step(model, jax.tree.map(lambda x: take(x, rows_B), cache), inputs, vocab_size)
        return drawn, jax.tree.map(lambda x, new: put(x, rows_B, new), cache, some)

    def run(leaves: list, cache: RowCache, *inputs: Any) -> tuple[Any, RowCache]:
        model = jax.tree.unflatten(structure, leaves)
        drawn, cache = on_shards(local, model, (ROWS,) * 3, ROWS)(model, cache, *place(model, inputs, ROWS))
        return place(model, drawn, WHOLE), cache

    return jax.jit(run, donate_argnums=1)
