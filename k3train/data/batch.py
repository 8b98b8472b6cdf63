"""A batch of packed rows, and how chunks of tokens become one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.config.vision import VisionConfig


class Batch(NamedTuple):
    """Arrays of shape [rows, seq_len]: NumPy's on the host, JAX's in the step."""

    inputs: Any  # int32
    targets: Any  # int32: the next token
    segment_ids: Any  # int32: from 1 in each row; 0 is padding, which comes last
    weights: Any  # float32: 0 for padding and for a target that is in the next document, or not scored


class ImageBatch(NamedTuple):
    """A `Batch` for a model with a vision tower. Pixels lie at the positions of the tokens that they make."""

    inputs: Any
    targets: Any
    segment_ids: Any
    weights: Any
    pixels: Any  # uint8 [rows, seq_len, frames x 2 x 2 patches x 3 x 14 x 14]
    grids: Any  # int32 [rows, seq_len, 4]: the item's frames, height and width, and the token's number in it


def image_fields(vision: VisionConfig) -> list[tuple[int, str]]:
    """The last axis and the type of `pixels` and of `grids`."""
    return [(vision.init_pos_emb_time * vision.quad_size, "u1"), (4, "i4")]


class Picture(NamedTuple):
    """An image, or a chunk of video, as the tower takes it."""

    start: int  # its first placeholder's place in the chunk
    grid: tuple[int, int, int]  # frames, and height and width in patches
    patches: np.ndarray  # uint8 [frames, height, width, 3, 14, 14]

    @property
    def tokens(self) -> int:
        return self.grid[1] * self.grid[2] // 4

    def by_token(self) -> np.ndarray:
        frames, height, width = self.grid
        quads = self.patches.reshape(frames, height // 2, 2, width // 2, 2, -1).transpose(1, 3, 0, 2, 4, 5)
        return quads.reshape(height * width // 4, -1)


class Placed(NamedTuple):
    """An image of a conversation, not yet decoded."""

    start: int  # as a `Picture`'s
    url: str  # which holds its file


class Chunk(NamedTuple):
    """Consecutive tokens of a source, which may cover several documents."""

    tokens: np.ndarray
    last: np.ndarray  # bool: the token ends its document
    following: int | None  # the target of the final token, if its document goes on
    scored: np.ndarray | None = None  # bool: predicting the token counts in the loss. None: every one's does
    pictures: Sequence[Picture] = ()


def pack(rows: Sequence[Sequence[Chunk]], seq_len: int) -> Batch:
    """Lays each row's chunks end to end. A segment ends with each document and with each chunk."""
    shape = (len(rows), seq_len)
    inputs, targets, segment_ids = (np.zeros(shape, np.int32) for _ in range(3))
    weights = np.zeros(shape, np.float32)
    for i, chunks in enumerate(rows):
        if not chunks:
            continue
        tokens = np.concatenate([chunk.tokens for chunk in chunks])
        last = np.concatenate([chunk.last for chunk in chunks])
        size = len(tokens)
        inputs[i, :size] = tokens
        targets[i, : size - 1] = tokens[1:]
        weights[i, :size] = ~last
        end = -1
        for chunk in chunks:
            end += len(chunk.tokens)
            last[end] = True
            if chunk.scored is not None:
                weights[i, end + 1 - len(chunk.tokens) : end] *= chunk.scored[1:]
            if chunk.following is None:
                weights[i, end] = 0
            else:
                targets[i, end] = chunk.following
        segment_ids[i, :size] = 1 + np.cumsum(last) - last
    return Batch(inputs, targets, segment_ids, weights)


def pack_for(vision: VisionConfig | None, rows: Sequence[Sequence[Chunk]], seq_len: int) -> Any:
    """`pack`, and for a model with a tower an `ImageBatch`."""
    batch = pack(rows, seq_len)
    if vision is None:
        return batch
    pixels, grids = (np.zeros((len(rows), seq_len, size), dtype) for size, dtype in image_fields(vision))
    for i, chunks in enumerate(rows):
        before = 0
        for chunk in chunks:
            for picture in chunk.pictures:
                own = picture.by_token()
                at = slice(before + picture.start, before + picture.start + len(own))
                pixels[i, at, : own.shape[1]] = own
                grids[i, at, :3], grids[i, at, 3] = picture.grid, np.arange(len(own))
            before += len(chunk.tokens)
    return ImageBatch(*batch, pixels, grids)
