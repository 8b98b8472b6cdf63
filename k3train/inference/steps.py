"""What runs on each device's rows in a pass of decoding: the start, a layer, and the draw of tokens.

Each function takes a part of the model, what it updates in place, and what it only reads. It gives the first
back, and what it makes. Every array has rows as its first axis.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.execution.decoding import Layer
from k3train.execution.model import Model
from k3train.execution.mtp import fused
from k3train.inference.cache import put, take
from k3train.inference.draft import DraftCache, newest, propose, read
from k3train.inference.sampling import REJECTED, Sampler, verify, with_log_probs
from k3train.model.attn_res import Depth
from k3train.model.k3 import final_mix
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache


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


class Rows(NamedTuple):
    """Which of a device's rows of the cache are in the pass. None is all of them."""

    index_B: Array | None
    fresh_B: Array | None
    length_B: Any = None
    count_B: Any = None

    def of(self, cache: Any) -> Any:
        if (index_B := self.index_B) is not None:
            cache = jax.tree.map(lambda x: take(x, index_B), cache)
        if (fresh_B := self.fresh_B) is not None:
            cache = jax.tree.map(lambda x: jax.vmap(jnp.where)(fresh_B, jnp.zeros_like(x), x), cache)
        return cache

    def into(self, cache: Any, own: Any) -> Any:
        index_B = self.index_B
        return own if index_B is None else jax.tree.map(lambda x, new: put(x, index_B, new), cache, own)

    def tokens(self, length: int, setup: Setup) -> Tokens:
        return Tokens((jnp.arange(length) < self.count_B[:, None]).astype(jnp.int32), setup, self.length_B)


class Flow(NamedTuple):
    """What a layer hands the next."""

    bank_BNTD: Array
    partial_BTD: Array
    layer_B: Array

    @property
    def depth(self) -> Depth:
        return Depth(self.bank_BNTD.swapaxes(0, 1), self.partial_BTD)


def _keys(sampler: Sampler, length_B: Array, guesses: int) -> Array:
    return jax.vmap(lambda key: jax.random.split(key, guesses + 1))(sampler.keys(length_B + 1))


def start(model: Model, draft: DraftCache | None, given: Any, vocab_size: int, guesses: int) -> Any:
    """Embeds the ids, and after them any guesses. Those past the cache's end are never wanted."""
    length_B, index_B, inputs = given
    rows, logits_BJV = Rows(index_B, inputs.fresh_B), None
    rows = rows._replace(length_B=rows.of(length_B), count_B=inputs.count_B * (guesses + 1))
    if guesses:
        keys_BJ, how = _keys(inputs.sampler, rows.length_B, guesses)[:, 1:], (inputs.sampler, vocab_size)
        guesses_BJ, logits_BJV, own = propose(model, rows.of(draft), rows.length_B, keys_BJ, *how)
        inputs = inputs._replace(ids_BT=jnp.concatenate([inputs.ids_BT, guesses_BJ], axis=1))
        draft = rows.into(draft, own)
    x_BTD = model.embed(jnp.maximum(inputs.ids_BT, 0))
    if inputs.embedded_BTD is not None:
        x_BTD = jnp.where(inputs.ids_BT[..., None] < 0, inputs.embedded_BTD, x_BTD)
    bank_BNTD = jnp.zeros((len(x_BTD), model.cfg.num_blocks, *x_BTD.shape[1:]), x_BTD.dtype)
    flow = Flow(bank_BNTD, x_BTD, jnp.zeros(len(x_BTD), jnp.int32))
    return draft, (flow, rows, inputs._replace(embedded_BTD=None), logits_BJV)


def through(layer: Layer, held: tuple[Flow, list[Cache]], rows: Rows, speculative: bool) -> Any:
    """If `speculative`, the caches keep their states, and it makes the notes that `rewind` needs."""
    (flow, caches), setup, notes = held, dataclasses.replace(layer.setup, speculative=speculative), None
    tokens = rows.tokens(flow.partial_BTD.shape[1], setup)
    (bank_NBTD, partial_BTD), own = layer.decode(flow.layer_B[0], flow.depth, tokens, rows.of(caches))
    if speculative:
        notes, own = map(list, zip(*own, strict=True))
    return (Flow(bank_NBTD.swapaxes(0, 1), partial_BTD, flow.layer_B + 1), rows.into(caches, own)), notes


def rewind(layer: Layer, caches: list[Cache], given: tuple[Rows, list], guesses: int) -> Any:
    """Moves the states on by the tokens that were kept."""
    kept, notes = given
    tokens = kept.tokens(guesses + 1, dataclasses.replace(layer.setup, speculative=True))
    return kept.into(caches, layer.rewind(notes, kept.of(caches), tokens)), None


def features(model: Model, flow: Flow, drafts: bool = False) -> Array:
    return final_mix(model.whole(model.read), flow.depth, model.mtp.taps if drafts else ())


def draw(
    model: Model, held: tuple[Array, DraftCache | None], given: Any, vocab_size: int, guesses: int
) -> Any:
    """Each row's tokens, with their log-probabilities; and the rows, with how many ids each has kept.

    There is one token, or with guesses from 1 to `guesses + 1` and then `REJECTED`.
    """
    (length_B, draft), (flow, rows, inputs, draft_BJV) = held, given
    features_BTD, width, sampler = features(model, flow, bool(draft)), model.cfg.hidden_size, inputs.sampler
    place_T, following_BT = jnp.arange(inputs.ids_BT.shape[1]), jnp.roll(inputs.ids_BT, -1, axis=1)
    if guesses:
        logits_BTV, keys_B = (
            model.logits(features_BTD[..., -width:]),
            _keys(sampler, rows.length_B, guesses)[:, 0],
        )
        how = inputs.ids_BT[:, 1:], draft_BJV, sampler.temperature_B, sampler.top_p_B
        accepted_B, next_B = jax.vmap(verify)(keys_B, logits_BTV[..., :vocab_size], *how)
        rows = rows._replace(count_B=(accepted_B + 1) * inputs.count_B)
    else:
        logits_BTV = model.logits(newest(features_BTD, rows.count_B)[:, None, -width:])
        next_B = sampler.draw(sampler.keys(rows.length_B + rows.count_B), logits_BTV[:, 0, :vocab_size])
    tokens_BT = next_B[:, None]
    if draft:
        next_B = next_B if inputs.next_B is None else jnp.where(inputs.next_B < 0, next_B, inputs.next_B)
        following_BT = jnp.where(place_T == rows.count_B[:, None] - 1, next_B[:, None], following_BT)
        a_BTD = fused(model.mtp, features_BTD, model.setup)
        draft = rows.into(
            draft, read(model, rows.of(draft), rows.length_B, a_BTD, following_BT, rows.count_B)
        )
    if guesses:
        tokens_BT = jnp.where(place_T < rows.count_B[:, None], following_BT, REJECTED)
    length_B = rows.into(length_B, rows.length_B + rows.count_B)
    return (length_B, draft), (with_log_probs(tokens_BT, logits_BTV), rows if guesses else None)
