"""From an image file's bytes to the patches that the tower takes. Pillow is imported on first use."""

import functools
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from k3train.errors import InputError

MAX_PIXELS = 80_000_000
MAX_FRAMES = 256
MAX_METADATA = 2**26  # bytes in a PNG, which is also Pillow's limit for all its text
# Others, such as PostScript, would have Pillow start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# The released preprocessor's limits, in patches, and its chessboard.
_MOST_PATCHES, _LONGEST_SIDE = 65536, 512
_SQUARE, _LIGHT, _DARK = 8, 255, 180
# EXIF's tag, and for each of its values the `Image.Transpose` that sets the image upright.
_ORIENTATION, _TURNS = 274, {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0


class Unreadable(Exception):
    """Its message says what is wrong with an image, and what to do."""


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageDraw
        import PIL.PngImagePlugin
    except ImportError as error:
        raise InputError("Images need the vision extra: pip install 'k3train[vision]'") from error
    # Its own limit for a piece of compressed metadata is 1 MiB, which editors' XMP and colour profiles pass.
    PIL.PngImagePlugin.MAX_TEXT_CHUNK = MAX_METADATA
    return PIL


def _upright(image: Any) -> Any:
    """`ImageOps.exif_transpose` writes the other tags back, and fails on the odd ones that cameras leave."""
    image.load()  # This turns a TIFF, and drops its tag.
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION))
    except Exception:  # As in a viewer, metadata that cannot be read does not spoil the pixels.
        turn = None
    return image if turn is None else image.transpose(turn)


def _white(image: Any, deep: np.ndarray) -> int:
    """Floats and a TIFF's 32-bit integers do not say their range. Resampling may overshoot it a little."""
    if image.mode != "F" and (image.mode != "I" or image.format != "TIFF"):
        return 65535
    least, most = (function(deep, initial=0, where=np.isfinite(deep)) for function in (np.min, np.max))
    whites = (1, 255) if image.mode == "F" else (255, 65535)
    for white in whites:
        if -white / 4 <= least and most <= 1.25 * white:
            return white
    raise Unreadable(f"has values from {least:g} to {most:g}. Scale them to run from 0 to {whites[0]}.")


def _in_eight_bits(image: Any) -> Any:
    """RGB or RGBA. Pillow's own conversion would clip deep greys at 255."""
    if image.mode.startswith("I") or image.mode == "F":
        deep = np.asarray(image)
        light = np.nan_to_num(deep / _white(image, deep)).clip(0, 1)
        if image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            light = 1 - light
        grey = pillow().Image.fromarray(np.rint(light * 255).astype("u1"))
        if "transparency" in image.info:
            grey.putalpha(pillow().Image.fromarray(deep != image.info["transparency"]))
        image = grey
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def decode(data: bytes, every_frame: bool = False) -> list[Any]:
    """The first frame, or all of them, upright."""
    pil, too_large = pillow(), f"has more than {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with pil.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            count, frames = getattr(image, "n_frames", 1) if every_frame else 1, []
            if count > MAX_FRAMES:
                raise Unreadable(f"has more than {MAX_FRAMES} frames. Keep fewer of them.")
            for number in range(count):
                image.seek(number)
                if count * image.width * image.height > MAX_PIXELS:
                    raise Unreadable(too_large)
                frames.append(_in_eight_bits(_upright(image)))
            return frames
    except (Unreadable, MemoryError):
        raise
    except pil.Image.DecompressionBombError as error:
        raise Unreadable(too_large) from error
    except pil.UnidentifiedImageError as error:
        advice = "Give a video as a list of its frames." if every_frame else "Convert or replace it."
        raise Unreadable(f"is damaged, or is none of {', '.join(_FORMATS)}. {advice}") from error
    except Exception as error:  # Each format's decoder has its own kinds.
        if "MAX_TEXT_" in str(error) or "text chunks" in str(error):
            raise Unreadable(f"has more than {MAX_METADATA:,} bytes of metadata. Remove it.") from error
        raise Unreadable(f"is cut short or damaged ({error}). Copy it again.") from error


def as_png(image: Any) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def grid_of(size: tuple[int, int], patch: int) -> tuple[int, int]:
    """The height and width in patches, once it is padded to whole tokens."""
    return 2 * -(-size[1] // (2 * patch)), 2 * -(-size[0] // (2 * patch))


@functools.lru_cache(2**16)
def fitted_size(width: int, height: int, patch: int, most_tokens: int) -> tuple[int, int]:
    """The size that the released rule scales an image to, or a smaller one with `most_tokens`."""

    def scaled(scale: float) -> tuple[int, int]:
        return max(1, int(width * scale)), max(1, int(height * scale))

    area = max(1, width // patch) * max(1, height // patch)
    size = scaled(min(1, math.sqrt(_MOST_PATCHES / area), _LONGEST_SIDE * patch / max(width, height)))
    if math.prod(grid_of(size, patch)) <= 4 * most_tokens:
        return size
    columns = np.arange(1, min(most_tokens, _LONGEST_SIDE // 2) + 1)
    return scaled(2 * patch * np.minimum(columns / width, most_tokens // columns / height).max())


def patches(frames: Sequence[Any], size: tuple[int, int], patch: int) -> np.ndarray:
    """`[frames, height, width, 3, patch, patch]`: scaled to `size`, then padded with black."""
    (rows, columns), (width, height) = grid_of(size, patch), size
    padded = np.zeros((len(frames), rows * patch, columns * patch, 3), np.uint8)
    for out, frame in zip(padded, frames, strict=True):
        pixels = np.asarray(frame.resize(size, pillow().Image.Resampling.BICUBIC))
        if frame.mode == "RGBA":
            dark = (np.arange(height)[:, None, None] // _SQUARE + np.arange(width)[:, None] // _SQUARE) % 2
            alpha = pixels[..., 3:] / np.float32(255)
            pixels = np.rint(alpha * pixels[..., :3] + (1 - alpha) * np.where(dark, _DARK, _LIGHT))
        out[:height, :width] = pixels
    return padded.reshape(len(frames), rows, patch, columns, patch, 3).transpose(0, 1, 3, 5, 2, 4)
