"""A prompt with images, in the form that `generate` takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from k3train.config.vision import VisionConfig
from k3train.data.batch import Picture
from k3train.data.formats.interleaved import OR_LEAVE, MediaRecord, file_reader, load
from k3train.data.formats.records import BadRecord
from k3train.data.images.rows import ImagePacking, ImageRows
from k3train.data.sources.base import MemorySource
from k3train.data.sources.tokenizing import tokenize
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

_NO_LIMIT = 2**31


def with_images(
    texts: Sequence[str],
    files: dict[str, Any],
    tokenizer: Tokenizer,
    vision: VisionConfig,
    seq_len: int = _NO_LIMIT,
) -> tuple[list[list[int]], dict[str, np.ndarray]]:
    """Each text's ids, and all their `pixel_values` and `grid_thws`. `files` has `images` and `videos`.

    With `seq_len`, which each text must fit, images are scaled as for training on such rows.
    """
    if any("" in names for names in files.values() if names):
        raise InputError("--image, --video: a file's name is empty.")
    prompts, files = [], {field: names for field, names in files.items() if names}
    pictures: list[Picture] = []
    for text in texts:
        if isinstance(document := load(MediaRecord("", files, text), file_reader(".")), BadRecord):
            problem = document.problem.removesuffix(OR_LEAVE).strip()
            raise InputError(problem[0].upper() + problem[1:])
        data = tokenize([document], tokenizer)
        if data.media.frames > (most := vision.init_pos_emb_time):
            takes = "no videos" if most == 1 else f"videos of at most {most} frames"
            raise InputError(f"--video: this model takes {takes}, as its init_pos_emb_time is {most}.")
        chunk = ImageRows(
            MemorySource(data, tokenizer.eos_id), data.media, ImagePacking(vision, seq_len)
        ).row(0)
        prompts.append(chunk.tokens[:-1].tolist())
        pictures.extend(chunk.pictures)
    pixels = np.concatenate([x.patches.reshape(-1, *x.patches.shape[3:]) for x in pictures])
    return prompts, {"pixel_values": pixels, "grid_thws": np.array([x.grid for x in pictures])}
