"""A world whose answer is only in an image that a tool returns: the colour in a box, under noise."""

import io

import numpy as np
from PIL import Image, ImageColor

from k3train.agents import Picture, World, tool

BOXES, COLOURS, MAX_TURNS = "ABCDEFGH", ("red", "green", "blue", "yellow", "purple", "cyan"), 2


def problems(split: str) -> list[dict]:
    seeds = range(2000) if split == "train" else range(2000, 2256)
    return [{"prompt": f"In {BOXES[seed % 8]}", "seed": seed} for seed in seeds]


class WORLD(World):
    def _colour(self, box: str) -> str:
        return str(np.random.default_rng([self.problem["seed"], *box.encode()]).choice(COLOURS))

    @tool
    def look(self, box: str) -> Picture:
        noise = np.random.default_rng(self.problem["seed"]).normal(0, 60, (28, 28, 3))
        pixels = np.uint8((noise + ImageColor.getrgb(self._colour(box))).clip(0, 255))
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return Picture(file.getvalue())

    def score(self, answer: str) -> float:
        return answer == self._colour(self.problem["prompt"][-1])

    def solve(self):
        yield "look", {"box": (box := self.problem["prompt"][-1])}
        return self._colour(box)
