"""`generate`: one batch of prompts, through an engine that is sized for it."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from k3train.errors import InputError
from k3train.execution.arguments import checked_images
from k3train.execution.model import Model, on_rows
from k3train.inference.cache import WHOLE, place
from k3train.inference.draft import check_draft
from k3train.inference.engine import Engine
from k3train.inference.request import EngineConfig, Request, SamplingParams, checked_prompt

PREFILL_CHUNK = 512


def _bucket(length: int) -> int:
    """Lengths are rounded up to a power of two, so that few shapes are ever compiled."""
    return max(16, 1 << (length - 1).bit_length())


def _embedding(model: Model, ids_BT: Array, segment_ids_BT: Array, x_BTD: Array) -> tuple[Array, None]:
    return x_BTD, None


def embed_images(model: Model, prompts: list[list[int]], block: int, pixels: Any, grids: Any) -> Any:
    """For each prompt, the `embedded` of `Engine.submit`. Lengths are padded to whole blocks."""
    if pixels is None and grids is None:
        return [None] * len(prompts)
    lengths_B, all_ids = np.array(list(map(len, prompts))), np.concatenate(prompts)
    try:
        images = checked_images(model.cfg.vision, all_ids, pixels, grids)
    except ValueError as error:
        raise InputError(str(error)) from error
    padded = (np.pad(x, [(0, _bucket(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in images)
    real_BT = np.arange(-(-lengths_B.max() // block) * block) < lengths_B[:, None]
    ids_BT = np.zeros(real_BT.shape, np.int32)
    ids_BT[real_BT] = all_ids
    x_BTD, _ = on_rows(_embedding, model, ids_BT, real_BT.astype(np.int32), tuple(padded))
    return np.asarray(place(model.mesh, x_BTD, WHOLE))


def submit_batch(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    vocab_size: int | None = None,
    pixel_values: Any = None,
    grid_thws: Any = None,
    draft_tokens: int | None = None,
    **sampling: Any,
) -> tuple[Engine, list[Request]]:
    """An engine and its requests, from `generate`'s arguments. There are none if no token is wanted."""
    if draft_tokens is not None:
        if pixel_values is not None:
            raise InputError("draft_tokens: speculative decoding takes no images")
        check_draft(model, draft_tokens)
    params = SamplingParams(**sampling)
    checked = [checked_prompt(f"prompts[{at}]", ids, model.cfg.vocab_size) for at, ids in enumerate(prompts)]
    longest = max(map(len, checked), default=1)
    capacity, block = _bucket(longest + int(params.max_tokens) - 1), min(PREFILL_CHUNK, _bucket(longest))
    cfg = EngineConfig(len(checked) or 1, capacity, block, 0, vocab_size, draft_tokens, static_batch=True)
    engine = Engine(cfg)
    if not checked or not params.max_tokens:
        return engine, []
    embedded = embed_images(model, checked, block, pixel_values, grid_thws)
    engine.load(model)
    own = (dataclasses.replace(params, index=at) for at in range(len(checked)))
    return engine, list(map(engine.submit, checked, own, embedded))


def stream(model: Model, prompts: Sequence[Sequence[int]], **options: Any) -> Iterator[list[int | None]]:
    """As `generate`, a position at a time: each prompt's new id, or None once it has stopped."""
    engine, requests = submit_batch(model, prompts, **options)
    for at in itertools.count():
        while any(len(request.ids) <= at and not request.done for request in requests):
            engine.step()
        tokens = [x.ids[at] if at < len(x.ids) - x.stopped else None for x in requests]
        if all(token is None for token in tokens):
            return
        yield tokens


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
    prompts, images = list(prompts), {"pixel_values": pixel_values, "grid_thws": grid_thws}
    params = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    options = {"stop_ids": stop_ids, "vocab_size": vocab_size, "draft_tokens": draft_tokens}
    steps = list(stream(model, prompts, **params, **options, **images))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]
