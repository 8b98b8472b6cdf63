"""The time and the memory of the tower's forward and backward passes, as the number of images grows."""

import argparse
import dataclasses
import time

import jax
import numpy as np

from k3train.config.vision import VisionConfig
from k3train.core.params import fill, initialize
from k3train.data.batch import Chunk, Picture, pack_for
from k3train.execution.images import with_images
from k3train.model.setup import Setup
from k3train.model.vision import Vision
from k3train.runtime.devices import configure_runtime

TOWER = VisionConfig(14, 128, 4, 2, 128, 512, 16, 16, 1, max_patches=1024)
WIDTH, SEQ_LEN, GRID, TOKENS = 256, 512, (1, 16, 16), 64
USUAL_ROWS, IMAGES_A_ROW = 8, 2


def batch_of(cfg: VisionConfig, rows: int, each: int) -> tuple[np.ndarray, np.ndarray]:
    patches = np.random.default_rng(0).integers(0, 256, (*GRID, 3, 14, 14), np.uint8)
    pictures = [Picture(TOKENS * number, GRID, patches) for number in range(each)]
    run = Chunk(np.zeros(SEQ_LEN, int), np.zeros(SEQ_LEN, bool), None, None, pictures)
    return pack_for(cfg, [[run]] * rows, SEQ_LEN)[-2:]


def loss(vision: Vision, pixels: jax.Array, grids: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, stats = with_images(
        vision, np.zeros(WIDTH, np.float32), pixels, grids, Setup(), vision.cfg.max_patches
    )
    return x[..., 0].sum(), stats["vision.passes"].value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the least time counts")
    parser.add_argument("--default-limits", action="store_true", help="K3's max_patches and video frames")
    args, usual = parser.parse_args(), VisionConfig()
    limits = {"max_patches": usual.max_patches, "init_pos_emb_time": usual.init_pos_emb_time}
    cfg = dataclasses.replace(TOWER, **limits) if args.default_limits else TOWER
    configure_runtime()
    vision = Vision(cfg, WIDTH)
    vision = fill(vision, jax.jit(lambda: initialize(vision, jax.random.key(0)))())
    print("| Rows | Images | Passes | CPU seconds | ms an image | MiB | MiB an image |")
    for factor, counts in ((1, [IMAGES_A_ROW]), (3, [IMAGES_A_ROW]), (10, [IMAGES_A_ROW, 1, 0])):
        rows = USUAL_ROWS * factor
        step = jax.jit(jax.grad(loss, has_aux=True)).lower(vision, *batch_of(cfg, rows, 0)).compile()
        memory = step.memory_analysis()
        size = (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 2**20
        for each in counts:
            inputs, times = jax.device_put(batch_of(cfg, rows, each)), []
            for _ in range(args.repeats):
                before = time.process_time()
                _, passes = jax.block_until_ready(step(vision, *inputs))
                times.append(time.process_time() - before)
            images, seconds = rows * each, min(times)
            time_each, size_each = (f"{x / images:.1f}" if images else "" for x in (1000 * seconds, size))
            print(
                f"| {rows} | {images} | {passes} | {seconds:.2f} | {time_each} | {size:.0f} | {size_each} |"
            )


if __name__ == "__main__":
    main()
