"""The embeddings of a prompt's images, one image at a time, in a few compiled sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from k3train.config.model import ModelConfig
from k3train.errors import InputError
from k3train.execution.arguments import checked_images
from k3train.execution.model import Model, on_rows
from k3train.inference.cache import WHOLE, place
from k3train.inference.request import Image

_FEWEST_TOKENS = 16


def padded_size(tokens: int) -> int:
    """A power of four."""
    return max(_FEWEST_TOKENS, 4 ** -(-(tokens - 1).bit_length() // 2))


def split_images(
    cfg: ModelConfig, prompts: Sequence[list[int]], pixels: Any, grids: Any
) -> list[list[Image]]:
    """Each prompt's, from the `pixel_values` and `grid_thws` of all."""
    found: list[list[Image]] = [[] for _ in prompts]
    try:
        checked = checked_images(cfg.vision, np.concatenate(prompts), pixels, grids)
    except ValueError as error:
        raise InputError(str(error)) from error
    if not checked or not cfg.vision:
        return found
    pixels, grids = map(np.asarray, checked)
    items = zip(grids, np.split(pixels, grids.prod(1).cumsum()), strict=False)
    for number, prompt in enumerate(prompts):
        places_N = np.flatnonzero(np.equal(prompt, cfg.vision.media_placeholder_token_id))
        while len(places_N):
            grid, own = next(items)
            if (tokens := grid[1] * grid[2] // 4) > len(places_N):
                raise InputError(f"prompts[{number}] ends within the placeholders of an image")
            found[number].append(Image(places_N[:tokens], grid, own))
            places_N = places_N[tokens:]
    return found


def _embedding(model: Model, ids_BT: Array, segment_ids_BT: Array, x_BTD: Array) -> tuple[Array, None]:
    return x_BTD, None


def embed_image(model: Model, image: Image, size: int | None = None) -> np.ndarray:
    """`[its tokens, D]`. They are padded to `size`."""
    tokens, pixels = len(image.places_N), image.pixel_values
    real_BT = np.arange(size := size or padded_size(tokens))[None] < tokens
    pixels = np.pad(pixels, [(0, 4 * size * image.grid[0] - len(pixels)), *[(0, 0)] * 3])
    ids_BT = np.int32(real_BT * model.vision.cfg.media_placeholder_token_id)
    x_BTD, _ = on_rows(
        _embedding, model, ids_BT, np.int32(real_BT), (pixels, np.array([image.grid], np.int32))
    )
    return np.asarray(place(model.mesh, x_BTD, WHOLE))[0, :tokens]
