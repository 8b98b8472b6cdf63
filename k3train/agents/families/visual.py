"""A code of four digits that cannot be read until the picture is cropped, brightened or put together."""

import base64
import io
import random
import re
import shlex
from typing import Any

import numpy as np

from k3train.agents.families.generating import Problem, generator
from k3train.agents.sandbox.base import Limits
from k3train.agents.tools import Picture, ToolError, tool
from k3train.agents.world import Solution, World, clipped
from k3train.data.formats import images

MAX_TURNS, SIDE, DIGITS, MOST_SHOWN = 8, 112, 4, 4
_ROWS = [
    "### .#. ### ### #.# ### ### ### ### ###",
    "#.# ##. ..# ..# #.# #.. #.. ..# #.# #.#",
    "#.# .#. ### .## ### ### ### ..# ### ###",
    "#.# .#. #.. ..# ..# ..# #.# ..# #.# ..#",
    "### ### ### ### ..# ### ### ..# ### ###",
]
GLYPHS = np.array([[[x == "#" for x in glyph] for glyph in row.split()] for row in _ROWS]).swapaxes(0, 1)
_HEIGHT, _WIDTH = 7, 4 * DIGITS + 1
_HINTS = {
    1: "in tiny digits on a white label",
    2: "on a tiny label that is only in the lowest bit of the blue channel",
    3: "on a tiny label that is upside down, and shows only where the lowest bits of red and blue differ",
}
_LABELS = {1: "(a == 255).all(2)", 2: "a[..., 2] & 1", 3: "((a[..., 0] ^ a[..., 2]) & 1)[::-1, ::-1]"}
_SOLUTION = """\
a = np.asarray(Image.open("picture.png"))
label = {label}
rows, columns = label.nonzero()
crop = label[rows.min():rows.max() + 1, columns.min():columns.max() + 1]
show(Image.fromarray(np.uint8(255 * crop).repeat(8, 0).repeat(8, 1)))"""
_PRELUDE = f"""\
import itertools, numpy as np
from PIL import Image
def show(image, count=itertools.count()):
    image = (image if isinstance(image, Image.Image) else Image.fromarray(np.uint8(image))).convert("RGB")
    image.thumbnail((448, 448))
    image.save(f"shown/{{next(count) % {MOST_SHOWN}}}.png")
exec(compile(open("cell.py").read(), "cell.py", "exec"))
"""


def _draw(rng: random.Random, level: int) -> Problem:
    code = "".join(rng.choices("0123456789", k=DIGITS))
    prompt = f"picture.png has a code of {DIGITS} digits, {_HINTS[level]}. Answer with the code alone."
    return {"prompt": prompt, "code": code, "seed": rng.getrandbits(32), "identity": [code]}


problems = generator(_draw)


def _picture(problem: Problem) -> bytes:
    rng, label = np.random.default_rng(problem["seed"]), np.zeros((SIDE, SIDE), np.uint8)
    top, left = rng.integers(SIDE - _HEIGHT), rng.integers(SIDE - _WIDTH)
    label[top : top + _HEIGHT, left : left + _WIDTH] = 1
    for at, digit in enumerate(problem["code"]):
        label[top + 1 : top + 6, left + 1 + 4 * at : left + 4 + 4 * at] = ~GLYPHS[int(digit)]
    pixels = rng.integers(0, 200, (SIDE // 4, SIDE // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    if problem["level"] == 1:
        pixels[label > 0] = 255
    else:
        pixels[..., 0] ^= rng.integers(0, 2, label.shape, np.uint8)
        pixels[..., 2] = pixels[..., 2] & 254 | (
            label if problem["level"] == 2 else label[::-1, ::-1] ^ pixels[..., 0] & 1
        )
    return images.as_png(images.pillow().Image.fromarray(pixels))


class Puzzle(World):
    limits = Limits(disk=2**22)

    def setup(self) -> list[Any]:
        self.sandbox.write("picture.png", picture := _picture(self.problem))
        return [Picture(picture), self.problem["prompt"]]

    @tool
    def python(self, code: str) -> Any:
        """Runs Python, with np and PIL's Image. show(image) lets you see an image. Only files are kept."""
        try:
            self.sandbox.write("cell.py", code.encode())
        except (ValueError, OSError) as error:
            raise ToolError(str(error)) from None
        output = self.sandbox.run(f"rm -rf shown; mkdir shown; python3 -c {shlex.quote(_PRELUDE)}").output
        shown = []
        for number in range(MOST_SHOWN):
            try:
                shown.append(Picture(_redrawn(self.sandbox.read(f"shown/{number}.png"))))
            except (OSError, ValueError):
                break
        return [*[clipped(output)] * bool(output), *shown] if shown else clipped(output) or "[no output]"

    def score(self, answer: str) -> float:
        return float(set(re.findall(r"\d+", answer)) == {self.problem["code"]})

    def solve(self) -> Solution:
        """It reads the digits from the image that comes back."""
        [part] = yield "python", {"code": _SOLUTION.format(label=_LABELS[self.problem["level"]])}
        [image] = images.decode(base64.b64decode(part["image_url"]["url"].partition(",")[2]))
        ink = np.asarray(image)[12:48:8, 12::8, 0] < 128
        return "".join(
            str((ink[:, 4 * at : 4 * at + 3] != GLYPHS).sum((1, 2)).argmin()) for at in range(DIGITS)
        )


def _redrawn(content: bytes) -> bytes:
    """The code may have written anything there, so only a small PNG passes, and it is encoded again."""
    try:
        with images.pillow().Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            if max(image.size) <= 448:
                return images.as_png(image.convert("RGB"))
    except Exception:  # The decoder has many kinds.
        pass
    raise ValueError("it is not a small PNG")
