"""`generate`: one batch of prompts, through an engine that is sized for it."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from k3train.execution.model import Model
from k3train.inference.draft import check_draft
from k3train.inference.engine import Engine
from k3train.inference.images import split_images
from k3train.inference.request import Request, SamplingParams, checked_prompt
from k3train.inference.sizes import Budget, EngineConfig

PREFILL_CHUNK = 512


def _bucket(length: int) -> int:
    """Lengths are rounded up to a power of two, so that few shapes are ever compiled."""
    return max(16, 1 << (length - 1).bit_length())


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
        check_draft(model.cfg, draft_tokens)
    params = SamplingParams(**sampling)
    checked = [checked_prompt(f"prompts[{at}]", ids, model.cfg.vocab_size) for at, ids in enumerate(prompts)]
    longest = max(map(len, checked), default=1)
    capacity, rows = _bucket(longest + int(params.max_tokens) - 1), len(checked) or 1
    cfg = EngineConfig([Budget(rows)], capacity, [min(PREFILL_CHUNK, _bucket(longest))], rows, decode_rows=())
    engine = Engine(
        dataclasses.replace(cfg, vocab_size=vocab_size, draft_tokens=draft_tokens, static_batch=True)
    )
    if not checked or not params.max_tokens:
        return engine, []
    images = split_images(model.cfg, checked, pixel_values, grid_thws)
    engine.load(model)
    own = (dataclasses.replace(params, index=at) for at in range(len(checked)))
    return engine, list(map(engine.submit, checked, own, images))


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
