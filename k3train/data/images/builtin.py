"""Images that need no download: handwritten digits, and drawings with the code that draws them."""

import random
import re
from collections.abc import Iterator

import numpy as np

from k3train.data.formats import images
from k3train.data.formats.interleaved import Interleaved, MediaItem
from k3train.errors import InputError

PREFIX = "images:"
DIGITS = f"{PREFIX}digits"
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

_DIGIT_SIDE = 56
_DRAWINGS, _MOST_DRAWINGS = 2000, 10**6
_COLOURS = ("black", "blue", "brown", "gray", "green", "orange", "purple", "red", "yellow")
_CORNERS = {"rectangle": 2, "ellipse": 2, "line": 2, "polygon": 3}


def _item(image: object, size: tuple[int, int]) -> MediaItem:
    return MediaItem("image", *size, (images.as_png(image),))


def digits() -> Iterator[Interleaved]:
    """scikit-learn's 1,797 digits, from the UCI set by Alpaydin and Kaynak. Each is followed by its name."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InputError(f"{DIGITS} needs the vision extra: pip install 'k3train[vision]'") from error
    found, size, pil = load_digits(), (_DIGIT_SIDE, _DIGIT_SIDE), images.pillow()
    for ink, label in zip(found.images, found.target, strict=True):
        image = pil.Image.fromarray(np.rint(255 - ink * 255 / 16).astype(np.uint8))
        yield Interleaved((_item(image.resize(size, pil.Image.Resampling.BICUBIC), size), NAMES[label]))


def drawing(number: int) -> Interleaved:
    """A few shapes, and the Pillow code that draws them. Comments give the points as shares of the size."""
    pick, pil = random.Random(number), images.pillow()

    def below(count: int) -> int:
        return int(pick.random() * count)  # The one method whose results Python keeps between releases.

    size = width, height = 28 + below(85), 28 + below(85)
    image = pil.Image.new("RGB", size, "white")
    lines = [f'image = Image.new("RGB", {size}, "white")', "draw = ImageDraw.Draw(image)"]
    for _ in range(1 + below(3)):
        shape, colour = list(_CORNERS)[below(len(_CORNERS))], _COLOURS[below(len(_COLOURS))]
        xs, ys = ([below(side) for _ in range(_CORNERS[shape])] for side in size)
        is_box = shape in ("rectangle", "ellipse")
        points = list(zip(*(sorted(x) if is_box else x for x in (xs, ys)), strict=True))
        getattr(pil.ImageDraw.Draw(image), shape)(points, fill=colour)
        shares = ", ".join(f"({x / width:.3f}, {y / height:.3f})" for x, y in points)
        lines.append(f'draw.{shape}({points}, fill="{colour}")  # {shares}')
    return Interleaved((_item(image, size), "\n".join(lines) + "\n"))


def documents_of(path: str) -> Iterator[Interleaved]:
    if path == DIGITS:
        return digits()
    found = re.fullmatch(rf"{PREFIX}drawings(?::([0-9]+))?", path)
    if not found or not 1 <= (count := int(found[1] or _DRAWINGS)) <= _MOST_DRAWINGS:
        raise InputError(
            f"{path} is none of {DIGITS}, {PREFIX}drawings and {PREFIX}drawings:N, with N up to "
            f"{_MOST_DRAWINGS:,}."
        )
    return map(drawing, range(count))
