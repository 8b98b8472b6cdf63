"""Generation: prompts are read a chunk at a time, and then each new token costs one cached step."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from k3train.errors import InputError, NotFinite
from k3train.execution.arguments import checked_images
from k3train.execution.model import Model, ModelCache, on_rows, on_shards
from k3train.inference.cache import ROWS, advance, empty_cache, for_decoding, place
from k3train.inference.prompts import bucket, check_sampling, checked_stops, pad_prompts
from k3train.inference.sampling import BROKEN, sample
from k3train.inference.speculation import speculate


@functools.lru_cache(16)
def _stepper(structure: Any, vocab_size: int) -> Callable:
    """It takes the model's leaves: flattening a module would cost a small model more than the token does."""

    def choose(_: Model, logits_BV: Array, rows_B: Array, length_B: Array, seed: Array, *how: Any) -> Array:
        def one_row(logits_V: Array, row: Array, length: Array) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), length)
            return sample(key, logits_V[:vocab_size], *how)

        return jax.vmap(one_row)(logits_BV, rows_B, length_B)

    def step(
        leaves: list,
        cache: ModelCache,
        ids_BT: Array,
        count_B: Array,
        *how: Any,
        embedded_BTD: Array | None = None,
    ) -> tuple[Array, ModelCache]:
        model, whole = jax.tree.unflatten(structure, leaves), PartitionSpec()
        logits_BV, cache = advance(model, cache, ids_BT, count_B, embedded_BTD)
        inputs = place(model, (logits_BV, jnp.arange(len(count_B)), cache.length_B))
        chosen_B = on_shards(choose, model, (ROWS,) * 3 + (whole,) * 3, ROWS)(model, *inputs, *how)
        return place(model, (chosen_B,), whole)[0], cache

    return jax.jit(step, donate_argnums=1)


def _embedding(model: Model, ids_BT: Array, segment_ids_BT: Array, x_BTD: Array) -> tuple[Array, None]:
    return x_BTD, None


def _embedded(model: Model, ids_BT: np.ndarray, lengths_B: np.ndarray, *images: Any) -> Array | None:
    """For prompts with images, what enters the stack. The images are padded, as the lengths are."""
    real_BT = np.arange(ids_BT.shape[1]) < lengths_B[:, None]
    try:
        images = checked_images(model.cfg.vision, ids_BT[real_BT], *images)
    except ValueError as error:
        raise InputError(str(error)) from error
    if not images:
        return None
    padded = (np.pad(x, [(0, bucket(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in images)
    x_BTD, _ = on_rows(_embedding, model, ids_BT, real_BT.astype(np.int32), tuple(padded))
    return place(model, (x_BTD,), PartitionSpec())[0]


def stream(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    stop_ids: Collection[int] = (),
    top_p: float = 1.0,
    vocab_size: int | None = None,
    pixel_values: Any = None,
    grid_thws: Any = None,
    draft_tokens: int | None = None,
) -> Iterator[list[int | None]]:
    """As `generate`, a step at a time: each prompt's new id, or None once it has stopped."""
    if draft_tokens is not None:
        if pixel_values is not None:
            raise InputError("draft_tokens: speculative decoding takes no images")
        options: Any = {"temperature": temperature, "seed": seed, "top_p": top_p, "vocab_size": vocab_size}
        yield from speculate(
            model, prompts, draft_tokens=draft_tokens, max_tokens=max_tokens, stop_ids=stop_ids, **options
        )
        return
    check_sampling(max_tokens, temperature, top_p, seed)
    stops, (padded, lengths, chunk) = checked_stops(stop_ids, vocab_size), pad_prompts(model, prompts)
    count, longest = np.count_nonzero(lengths), int(lengths.max(initial=0))
    if not count or not max_tokens:
        return

    x_BTD, model = _embedded(model, padded, lengths, pixel_values, grid_thws), for_decoding(model)
    cache = empty_cache(model, len(lengths), bucket(longest + max_tokens - 1))
    leaves, structure = jax.tree.flatten(model)
    step = functools.partial(_stepper(structure, vocab_size or model.cfg.vocab_size), leaves)
    heat = np.float32(max(temperature, 1e-20)) if temperature else None
    how = np.uint32(seed), heat, np.float32(top_p) if top_p < 1 else None

    new = np.zeros(len(lengths), np.int32)
    for start in range(0, longest, chunk):
        counts = np.clip(lengths - start, 0, chunk)
        own_BTD = None if x_BTD is None else x_BTD[:, start : start + chunk]
        chosen, cache = step(cache, padded[:, start : start + chunk], counts, *how, embedded_BTD=own_BTD)
        new = np.where(counts > 0, np.asarray(chosen), new)
    running = lengths > 0
    for left in reversed(range(max_tokens)):
        if (new[running] == BROKEN).any():
            raise NotFinite
        running &= ~np.isin(new, stops)
        if not running.any():
            return
        if left:  # The devices work on the next token while the caller has this one.
            chosen, cache = step(cache, (new * running)[:, None], running.astype(np.int32), *how)
        yield [int(token) if live else None for token, live in zip(new, running[:count], strict=False)]
        new = np.asarray(chosen)


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    stop_ids: Collection[int] = (),
    top_p: float = 1.0,
    vocab_size: int | None = None,
    pixel_values: Any = None,
    grid_thws: Any = None,
    draft_tokens: int | None = None,
) -> list[list[int]]:
    """The ids that follow each prompt. With many processes, all must make the same call.

    Args:
        prompts: Lists of token ids, of any lengths.
        temperature: 0 always takes the likeliest token.
        seed: With a prompt's place in the list, it fixes that prompt's random draws, on any mesh.
        stop_ids: A prompt stops at any of these, which is left out of its result.
        top_p: Samples only from the likeliest tokens whose probabilities add up to this.
        vocab_size: Never gives an id from this one up; for a tokenizer with fewer ids than the model.
        pixel_values, grid_thws: The images of all the prompts in turn, as for the model's own call.
        draft_tokens: Guesses by the MTP layer for each pass of the model. The distribution is the same.
    """
    prompts = list(prompts)
    steps = list(
        stream(
            model,
            prompts,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            stop_ids=stop_ids,
            top_p=top_p,
            vocab_size=vocab_size,
            pixel_values=pixel_values,
            grid_thws=grid_thws,
            draft_tokens=draft_tokens,
        )
    )
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]
