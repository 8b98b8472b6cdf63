"""Checks the ids and images that a user hands to a model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3train.config.model import ModelConfig
from k3train.config.vision import VisionConfig


def _known_ids(input_ids: Any, segment_ids: Any, vocabulary: int) -> np.ndarray | None:
    """Those that are not padding, checked. Under `jit` None, and one out of range makes its row NaN."""
    given = jax.tree.leaves((input_ids, segment_ids))
    if any(isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True) for x in given):
        return None
    ids = np.asarray(input_ids)
    ids = ids[np.asarray(segment_ids) != 0] if np.shape(segment_ids) == ids.shape else ids
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise ValueError(f"input_ids must be from 0 to {vocabulary - 1}, except in padding")
    return ids


def checked_rows(
    cfg: ModelConfig, input_ids: Any, segment_ids: Any, pixels: Any, grids: Any
) -> tuple[Array, Array, tuple]:
    """The ids, the segment ids and the images."""
    if isinstance(input_ids, str):
        raise ValueError("input_ids must be integers [B, T], not text")
    known = _known_ids(input_ids, segment_ids, cfg.vocab_size)
    input_ids = jnp.asarray(input_ids)
    segment_ids = jnp.ones_like(input_ids) if segment_ids is None else jnp.asarray(segment_ids)
    if input_ids.ndim != 2 or not input_ids.size or not jnp.issubdtype(input_ids.dtype, jnp.integer):
        raise ValueError(f"input_ids must be integers [B, T], got {input_ids.dtype} {input_ids.shape}")
    if segment_ids.shape != input_ids.shape:
        raise ValueError(f"segment_ids {segment_ids.shape} must match input_ids {input_ids.shape}")
    return input_ids.astype(jnp.int32), segment_ids, checked_images(cfg.vision, known, pixels, grids)


def checked_images(cfg: VisionConfig | None, ids: np.ndarray | None, pixels: Any, grids: Any) -> tuple:
    """`pixel_values` and `grid_thws` as arrays, or nothing. Their contents are checked if they are known."""
    if pixels is None and grids is None:
        return ()
    if cfg is None:
        raise ValueError("pixel_values: this model has no vision tower")
    if pixels is None or grids is None:
        raise ValueError("pixel_values and grid_thws must be given together")
    known, side = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(grids)), cfg.patch_size
    pixels, grids = jnp.asarray(pixels), np.asarray(grids) if known else jnp.asarray(grids)
    is_pixel = pixels.dtype == jnp.uint8 or jnp.issubdtype(pixels.dtype, jnp.floating)
    if pixels.shape[1:] != (3, side, side) or len(pixels) < 4 or not is_pixel:
        raise ValueError(
            f"pixel_values must be floats or bytes [patches, 3, {side}, {side}], got {pixels.dtype} "
            f"{pixels.shape}"
        )
    if grids.shape[1:] != (3,) or not grids.size or not jnp.issubdtype(grids.dtype, jnp.integer):
        raise ValueError(f"grid_thws must be integers [items, 3], got {grids.dtype} {grids.shape}")
    if known:
        if grids.min() < 1 or (grids[:, 1:] % 2).any() or grids[:, 0].max() > cfg.init_pos_emb_time:
            raise ValueError(f"grid_thws must have 1 to {cfg.init_pos_emb_time} frames, and even sides")
        if (patches := grids.prod(1).sum()) != len(pixels):
            raise ValueError(f"grid_thws makes {patches} patches, but pixel_values has {len(pixels)}")
        tokens = grids[:, 1:].prod(1).sum() // 4
        if ids is not None and (placeholders := (ids == cfg.media_placeholder_token_id).sum()) != tokens:
            raise ValueError(
                f"grid_thws makes {tokens} tokens, but the ids hold {placeholders} placeholders (id "
                f"{cfg.media_placeholder_token_id}). Each image token needs its own."
            )
    return pixels, grids.astype(jnp.int32)
