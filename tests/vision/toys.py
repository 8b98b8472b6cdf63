"""A very small model with a tower, and images and batches for it."""

import io
import json

import numpy as np
from PIL import Image

from k3train.data.batch import Chunk, Picture, pack_for
from tests.toys import config

PLACEHOLDER = 268
TOWER = {
    "patch_size": 2,
    "vt_hidden_size": 16,
    "vt_num_hidden_layers": 2,
    "vt_num_attention_heads": 2,
    "qkv_hidden_size": 16,
    "vt_intermediate_size": 24,
    "init_pos_emb_height": 3,
    "init_pos_emb_width": 5,
    "media_placeholder_token_id": PLACEHOLDER,
}


def seeing(**overrides):
    """The `smoke` preset with a tower, whose tokens are 4 x 4 pixels."""
    return config(**{f"model__vision__{key}": value for key, value in TOWER.items()} | overrides)


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def image_corpus(folder, documents=24):
    """Captioned images of many sizes, a video, and some plain text."""
    rng, records = np.random.default_rng(0), []
    for number in range(documents):
        (folder / f"{number}.png").write_bytes(encoded(noise(*rng.integers(3, 20, 2), seed=number)))
        records.append({"text": f"see <image> number {number}", "image": f"{number}.png"})
    records[3], records[5] = {"text": "a clip", "video": ["1.png"] * 5}, {"text": "only words " * 9}
    return write_records(folder / "captions.jsonl", records)


def image_batch(vision, rows, length, seed=0):
    """`rows` has each row's items, as (first position, frames, height, width)."""
    rng, runs, side = np.random.default_rng(seed), [], vision.patch_size
    for items in rows:
        size = length - rng.integers(0, 4)
        tokens, last, pictures = rng.integers(0, 256, size), rng.random(size) < 0.08, []
        for start, *grid in items:
            own = slice(start, start + grid[1] * grid[2] // 4)
            tokens[own], last[own] = PLACEHOLDER, False
            pictures.append(Picture(start, grid, rng.integers(0, 256, (*grid, 3, side, side), np.uint8)))
        runs.append([Chunk(tokens, last, None, tokens != PLACEHOLDER, pictures)])
    return pack_for(vision, runs, length)
