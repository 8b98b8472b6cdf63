"""What runs on each device's rows in a pass of decoding: the start, a layer, and the draw of tokens.

Each function takes a part of the model, what it updates in place, and what it only reads. It gives the first
back, and what it makes. Every array has rows or pages as its first axis.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.execution.decoding import Layer
from k3train.execution.model import Model
from k3train.execution.mtp import fused
from k3train.inference.draft import empty_draft_cache, newest, propose, read
from k3train.inference.request import MOST_ALTERNATIVES
from k3train.inference.sampling import REJECTED, Sampler, verify, with_log_probs
from k3train.model.attn_res import Depth
from k3train.model.k3 import final_mix
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache
from k3train.ops.pages import Pages, put, take


class Inputs(NamedTuple):
    """Each row is fed the first `count` of its ids. The last two are for prefill."""

    ids_BT: Any
    count_B: Any
    sampler: Sampler
    fresh_B: Any = None
    """These rows start again from nothing."""
    next_B: Any = None
    """The prompt's token after these, or -1 at its end: the draft reads one ahead."""


def _rows_at(x: Array, index_B: Array) -> Array:
    """XLA:CPU would fuse the read of one row into its users, and then copy all rows to write it back."""

    def apart(x: Array) -> Array:
        return jax.lax.cond(index_B[0] < len(x), lambda: take(x, index_B), lambda: jnp.zeros_like(x[:1]))

    if len(index_B) > 1:
        return take(x, index_B)
    return jax.lax.platform_dependent(x, cpu=apart, default=lambda x: take(x, index_B))


class Rows(NamedTuple):
    """Which of a device's rows are in the pass, where None is all of them; and the pages of each."""

    index_B: Array | None
    fresh_B: Array | None
    table_BN: Array
    length_B: Any = None
    count_B: Any = None

    def of(self, state: Any) -> Any:
        if (index_B := self.index_B) is not None:
            state = jax.tree.map(lambda x: _rows_at(x, index_B), state)
        if (fresh_B := self.fresh_B) is not None:
            state = jax.tree.map(lambda x: jax.vmap(jnp.where)(fresh_B, jnp.zeros_like(x), x), state)
        return state

    def into(self, state: Any, own: Any) -> Any:
        index_B = self.index_B
        return own if index_B is None else jax.tree.map(lambda x, new: put(x, index_B, new), state, own)

    def tokens(self, length: int, setup: Setup) -> Tokens:
        return Tokens((jnp.arange(length) < self.count_B[:, None]).astype(jnp.int32), setup, self.length_B)

    def opened(self, cache: Cache, like: Cache, reads_pages: bool = True) -> Cache:
        """As a sub-layer takes it. One that cannot read pages gets a copy of its whole rows."""

        def entries(words_PS: Array, like: Array) -> Any:
            pages = Pages(words_PS, self.table_BN, like.dtype)
            return pages if reads_pages else pages.at(pages.addresses_below(self.length_B))

        return Cache(self.of(cache.state), jax.tree.map(entries, cache.entries, like.entries))

    def closed(self, cache: Cache, own: Cache, tokens: Tokens | None = None) -> Cache:
        """`cache` with a sub-layer's result. From a copy, the entries of `tokens` go back."""

        def words(words_PS: Array, new: Any) -> Array:
            if tokens and not isinstance(new, Pages):
                new_BT = jax.vmap(take)(new, places_BT := tokens.positions_BT)
                new = Pages(words_PS, self.table_BN, new.dtype).written(places_BT, tokens.real_BT, new_BT)
            return new.words_PS

        return Cache(self.into(cache.state, own.state), jax.tree.map(words, cache.entries, own.entries))

    def of_layer(self, layer: Layer, caches: list[Cache]) -> list[Cache]:
        reads_pages = (module.reads_pages for module in layer.modules)
        return list(map(self.opened, caches, layer.empty_cache(1, 1), reads_pages))

    def of_draft(self, model: Model, draft: Cache) -> Cache:
        return self.opened(draft, empty_draft_cache(model, 1, 1))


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


def start(model: Model, draft: Cache | None, given: Any, vocab_size: int, guesses: int) -> Any:
    """Embeds the ids, and after them any guesses. Those past the cache's end are never wanted."""
    length_B, index_B, table_BN, inputs = given
    rows, logits_BJV = Rows(index_B, inputs.fresh_B, table_BN), None
    rows = rows._replace(length_B=rows.of(length_B), count_B=inputs.count_B * (guesses + 1))
    if guesses and draft:
        keys_BJ, how = _keys(inputs.sampler, rows.length_B, guesses)[:, 1:], (inputs.sampler, vocab_size)
        guesses_BJ, logits_BJV, own = propose(
            model, rows.of_draft(model, draft), rows.length_B, keys_BJ, *how
        )
        inputs = inputs._replace(ids_BT=jnp.concatenate([inputs.ids_BT, guesses_BJ], axis=1))
        draft = rows.closed(draft, own)
    x_BTD = model.embed(inputs.ids_BT)
    bank_BNTD = jnp.zeros((len(x_BTD), model.cfg.num_blocks, *x_BTD.shape[1:]), x_BTD.dtype)
    flow = Flow(bank_BNTD, x_BTD, jnp.zeros(len(x_BTD), jnp.int32))
    return draft, (flow, rows, inputs, logits_BJV)


def put_images(model: Model, flow: Flow, given: tuple[Array, Array]) -> Any:
    embedded_BTD, is_image_BT = given
    return flow._replace(partial_BTD=jnp.where(is_image_BT[..., None], embedded_BTD, flow.partial_BTD)), None


def through(layer: Layer, held: tuple[Flow, list[Cache]], rows: Rows, speculative: bool) -> Any:
    """If `speculative`, the caches keep their states, and it makes the notes that `rewind` needs."""
    (flow, caches), setup, notes = held, dataclasses.replace(layer.setup, speculative=speculative), None
    tokens = rows.tokens(flow.partial_BTD.shape[1], setup)
    (bank_NBTD, partial_BTD), own = layer.decode(
        flow.layer_B[0], flow.depth, tokens, rows.of_layer(layer, caches)
    )
    if speculative:
        notes, own = map(list, zip(*own, strict=True))
    caches = [rows.closed(*pair, tokens) for pair in zip(caches, own, strict=True)]
    return (Flow(bank_NBTD.swapaxes(0, 1), partial_BTD, flow.layer_B + 1), caches), notes


def rewind(layer: Layer, caches: list[Cache], given: tuple[Rows, list], guesses: int) -> Any:
    """Moves the states on by the tokens that were kept."""
    kept, notes = given
    tokens = kept.tokens(guesses + 1, dataclasses.replace(layer.setup, speculative=True))
    pairs = zip(caches, layer.rewind(notes, kept.of_layer(layer, caches), tokens), strict=True)
    return [cache._replace(state=kept.into(cache.state, own.state)) for cache, own in pairs], None


def features(model: Model, flow: Flow, drafts: bool = False) -> Array:
    return final_mix(model.whole(model.read), flow.depth, model.mtp.taps if drafts else ())


def draw(model: Model, held: tuple[Array, Cache | None], given: Any, vocab_size: int, guesses: int) -> Any:
    """Each row's tokens and their log-probabilities; how many ids it kept, and the id after each.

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
        guessed = inputs.ids_BT[:, 1:], draft_BJV
        accepted_B, next_B = sampler.by_row(verify, keys_B, logits_BTV[..., :vocab_size], *guessed)
        rows = rows._replace(count_B=(accepted_B + 1) * inputs.count_B)
    else:
        logits_BTV = model.logits(newest(features_BTD, rows.count_B)[:, None, -width:])
        next_B = sampler.draw(sampler.keys(rows.length_B + rows.count_B), logits_BTV[:, 0, :vocab_size])
    tokens_BT = next_B[:, None]
    next_B = next_B if inputs.next_B is None else jnp.where(inputs.next_B < 0, next_B, inputs.next_B)
    following_BT = jnp.where(place_T == rows.count_B[:, None] - 1, next_B[:, None], following_BT)
    if draft:
        own, a_BTD = rows.of_draft(model, draft), fused(model.mtp, features_BTD, model.setup)
        draft = rows.closed(draft, read(model, own, rows.length_B, a_BTD, following_BT, rows.count_B))
    if guesses:
        tokens_BT = jnp.where(place_T < rows.count_B[:, None], following_BT, REJECTED)
    length_B = rows.into(length_B, rows.length_B + rows.count_B)
    return (length_B, draft), (
        with_log_probs(tokens_BT, logits_BTV),
        (rows if guesses else None, following_BT),
    )


def score(model: Model, _: None, given: tuple[Flow, Array], vocab_size: int) -> Any:
    """At every place: the log-probability of the next id, and the likeliest ids with theirs."""
    flow, following_BT = given
    log_probs_BTV = jax.nn.log_softmax(model.logits(features(model, flow)))
    own_BT = jnp.take_along_axis(log_probs_BTV, following_BT[..., None], 2, mode="clip")[..., 0]
    likeliest = jax.lax.top_k(log_probs_BTV[..., :vocab_size], min(MOST_ALTERNATIVES, vocab_size))
    return None, ((own_BT, *likeliest[::-1]), None)


FOR_HOSTS = draw, score
"""Every host gets the whole of the first thing that these make."""
