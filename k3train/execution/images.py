"""Images to the embeddings that replace their placeholders.

A batch holds each token's pixels at the token's own position, so they are split over rows, microbatches,
stages and `context` just as the ids are. `pixels_BTI` has a quad for each frame that a token may have, and
`grids_BT4` is as `k3train.model.vision` says, with zeros for text.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.vision import VisionConfig
from k3train.core.stats import Max, Stats, Sum
from k3train.execution.remat import rematerialized
from k3train.model.setup import Setup
from k3train.model.vision import Projector, Tower, Vision, coordinates
from k3train.ops.elementwise import cheap
from k3train.parallel.spread import Spread, sums_by_token
from k3train.parallel.weights import gather_weights

_FIRST_FILLER = 2**30


def spread_of(setup: Setup, rows: int, length: int, frames: int, most_patches: int) -> Spread:
    """For a device that has `length` tokens of `rows` rows. An item never has more tokens than a row."""
    largest = min(most_patches // 4, frames * length * setup.mesh.context)
    return Spread.of(setup.mesh, rows * length, largest)


def _run_tower(
    tower: Tower,
    pixels_QI: Array,
    grids_Q4: Array,
    frame_Q: Array,
    items_Q: Array,
    *,
    setup: Setup,
    tile: int,
) -> Array:
    """Item ids rise along the quads, and then are 0 for filler."""
    # Attention skips the blocks whose ranges of ids do not meet, so filler gets rising ids too.
    items_Q = jnp.where(items_Q > 0, items_Q, _FIRST_FILLER + jnp.arange(len(items_Q)))
    run = rematerialized(lambda x, block, *where: block(x, *where, setup, tile), setup.compute)
    x_Q4D, _ = jax.lax.scan(
        lambda x, block: (run(x, block, grids_Q4, items_Q), None),
        tower.embed(pixels_QI, grids_Q4, frame_Q, setup),
        tower.blocks,
        unroll=not setup.compute.scan_layers,
    )
    return tower.merge(x_Q4D)


def merged(
    vision: Vision, pixels_BTI: Array, grids_BT4: Array, setup: Setup, most_patches: int
) -> tuple[Array, Array]:
    """The tower's output for each token, averaged over the frames; and the passes that it took."""
    (rows, length, _), (frames_BT, height, width, token) = grids_BT4.shape, jnp.unstack(grids_BT4, axis=2)
    quads_BTFI = pixels_BTI.reshape(rows, length, -1, vision.cfg.quad_size)
    slots, shapes_BT3 = quads_BTFI.shape[2], jnp.stack([frames_BT, height * width // 4, token], axis=-1)
    spread = spread_of(setup, rows, length, slots, most_patches)

    def work(tower: Tower, *quads: Any) -> Array:
        return _run_tower(tower, *quads, setup=setup, tile=spread.block)

    tower = gather_weights(vision.tower, setup.mesh, setup.dtype)
    sums, passes = sums_by_token(spread, work, tower, quads_BTFI, grids_BT4, shapes_BT3)
    # The loader never makes an item that the buffers cannot hold. Any other must not pass unnoticed.
    fits_BT = (frames_BT <= slots) & (frames_BT * height * width <= 4 * spread.largest)
    scale_BT = jnp.where(fits_BT, 1 / jnp.maximum(frames_BT, 1), jnp.nan)
    return (sums * scale_BT[..., None]).astype(setup.dtype), passes


def with_images(
    vision: Vision, text_BTD: Array, pixels_BTI: Array, grids_BT4: Array, setup: Setup, most_patches: int
) -> tuple[Array, Stats]:
    """The embedding of text, with that of the images in place of their placeholders."""

    @cheap
    def projected(projector: Projector, merged_BTI: Array) -> Array:
        return gather_weights(projector, setup.mesh, setup.dtype)(merged_BTI)

    merged_BTI, passes = merged(vision, pixels_BTI, grids_BT4, setup, most_patches)
    x_BTD = jnp.where(grids_BT4[..., :1] > 0, projected(vision.projector, merged_BTI), text_BTD)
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
