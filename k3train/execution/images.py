"""Images to the embeddings that replace their placeholders.

A batch holds each token's pixels at the token's own position, so they are split over rows, microbatches,
stages and `context` just as the ids are. `pixels_BTI` has a quad for each frame that a token may have, and
`grids_BT4` is as `k3train.model.vision` says, with zeros for text.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from k3train.config.vision import VisionConfig
from k3train.core.stats import Max, Stats, Sum
from k3train.model.layers import cheap
from k3train.model.setup import Setup
from k3train.model.vision import Projector, Tower, coordinates
from k3train.parallel.spread import Spread, sums_by_token
from k3train.parallel.weights import gather_weights


def spread_of(setup: Setup, rows: int, length: int, frames: int, most_patches: int) -> Spread:
    """For a device that has `length` tokens of `rows` rows. An item never has more tokens than a row."""
    largest = min(most_patches // 4, frames * length * setup.mesh.context)
    return Spread.of(setup.mesh, setup.platform, rows * length, largest)


class Vision(nnx.Module):
    def __init__(self, cfg: VisionConfig, text_width: int) -> None:
        self.cfg, self.tower, self.projector = cfg, Tower(cfg), Projector(cfg, text_width)

    def merged(
        self, pixels_BTI: Array, grids_BT4: Array, setup: Setup, most_patches: int
    ) -> tuple[Array, Array]:
        """The tower's output for each token, averaged over the frames; and the passes that it took."""
        (rows, length, _), (frames_BT, height, width, token) = grids_BT4.shape, jnp.unstack(grids_BT4, axis=2)
        quads_BTFI = pixels_BTI.reshape(rows, length, -1, self.cfg.quad_size)
        slots, shapes_BT3 = quads_BTFI.shape[2], jnp.stack([frames_BT, height * width // 4, token], axis=-1)
        spread = spread_of(setup, rows, length, slots, most_patches)

        def work(tower: Tower, *quads: Any) -> Array:
            return tower(*quads, setup=setup, tile=spread.block)

        tower = gather_weights(self.tower, setup.mesh, setup.dtype)
        sums, passes = sums_by_token(spread, work, tower, quads_BTFI, grids_BT4, shapes_BT3)
        # The loader never makes an item that the buffers cannot hold. Any other must not pass unnoticed.
        fits_BT = (frames_BT <= slots) & (frames_BT * height * width <= 4 * spread.largest)
        scale_BT = jnp.where(fits_BT, 1 / jnp.maximum(frames_BT, 1), jnp.nan)
        return (sums * scale_BT[..., None]).astype(setup.dtype), passes

    def __call__(
        self, text_BTD: Array, pixels_BTI: Array, grids_BT4: Array, setup: Setup, most_patches: int
    ) -> tuple[Array, Stats]:
        @cheap
        def projected(projector: Projector, merged_BTI: Array) -> Array:
            return gather_weights(projector, setup.mesh, setup.dtype)(merged_BTI)

        merged_BTI, passes = self.merged(pixels_BTI, grids_BT4, setup, most_patches)
        x_BTD = jnp.where(grids_BT4[..., :1] > 0, projected(self.projector, merged_BTI), text_BTD)
        return x_BTD, {
            "vision.quads": Sum(grids_BT4[..., 0].sum()),
            "vision.passes": Max(passes.astype(jnp.float32)),
        }


def placeholder_numbers(
    cfg: VisionConfig, ids_BT: Array, real_BT: Array, pixel_values: Array, grid_thws: Array
) -> Array:
    """Counts the placeholders from 1, with 0 for text. All -1 if they do not match the images."""
    found_BT = real_BT & (ids_BT == cfg.media_placeholder_token_id)
    matches = (4 * found_BT.sum() == grid_thws[:, 1:].prod(1).sum()) & (grid_thws[:, 1:] % 2 == 0).all()
    matches &= grid_thws.prod(1).sum() <= len(pixel_values)
    return jnp.where(matches, found_BT.ravel().cumsum().reshape(ids_BT.shape) * found_BT, -1)


def at_positions(
    cfg: VisionConfig, number_BT: Array, pixel_values: Array, grid_thws: Array
) -> tuple[Array, Array]:
    """From the released form to a batch's. `number` is from `placeholder_numbers`."""
    frames_N, tokens_N = grid_thws[:, 0], grid_thws[:, 1] * grid_thws[:, 2] // 4
    item_BT = jnp.searchsorted(tokens_N.cumsum(), number_BT)
    token_BT = number_BT - 1 - (tokens_N.cumsum() - tokens_N)[item_BT]
    grids_BT4 = jnp.concatenate([grid_thws[item_BT], token_BT[..., None]], -1) * (number_BT > 0)[..., None]
    first_BT = 4 * ((frames_N * tokens_N).cumsum() - frames_N * tokens_N)[item_BT]
    frame_BTF = first_BT[..., None] + 4 * tokens_N[item_BT][..., None] * jnp.arange(cfg.init_pos_emb_time)
    rows, columns = coordinates(grids_BT4)
    index_BTF4 = frame_BTF[..., None] + (rows * grids_BT4[..., 2:3] + columns)[:, :, None]
    return pixel_values.at[index_BTF4].get(mode="clip").reshape(*number_BT.shape, -1), grids_BT4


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
