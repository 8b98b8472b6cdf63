"""From files, as cameras and programs save them, to patches."""

import io
import math
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from k3train.config.vision import VisionConfig
from k3train.data.formats import images
from k3train.data.images import builtin
from tests.vision.toys import encoded, noise

COLOURS = np.kron(np.array([[[200, 30, 30], [30, 200, 30], [30, 30, 200]]] * 2), np.ones((16, 16, 1))).astype(
    "u1"
)
COLOURS[16:] //= 2
GREYS = COLOURS[..., 0]
ROTATED = Image.Exif()
ROTATED[274] = 6  # The camera was turned, so the viewer must turn the picture clockwise.
# The same, beside a resolution that is stored as text.
ODD_TAG = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


def pixels(data, size=None):
    """The padded image, put together again from its patches."""
    (frame,) = images.decode(data)
    (found,) = images.patches([frame], size or frame.size, 14)
    return np.einsum("yxcij->yixjc", found).reshape(14 * found.shape[0], -1, 3).astype(int)


@pytest.mark.parametrize(
    ("data", "want", "tolerance"),
    [
        *((encoded(COLOURS, format), COLOURS, 0) for format in ("PNG", "BMP", "TIFF", "GIF")),
        (encoded(COLOURS, "WEBP", lossless=True), COLOURS, 0),
        (encoded(np.rot90(COLOURS), "JPEG", exif=ROTATED, quality=100, subsampling=0), COLOURS, 2),
        (encoded(np.rot90(COLOURS), "TIFF", exif=ROTATED), COLOURS, 0),
        (encoded(np.rot90(COLOURS), "JPEG", exif=ODD_TAG, quality=100, subsampling=0), COLOURS, 2),
        (encoded(COLOURS, exif=b"Exif\0\0 not any tags"), COLOURS, 0),
        (encoded(Image.fromarray(COLOURS).quantize(8)), COLOURS, 0),
        (encoded(Image.fromarray(COLOURS).convert("CMYK"), "JPEG", quality=100), COLOURS, 2),
        (encoded(GREYS), GREYS[..., None], 0),
        (encoded(GREYS > 50), 255 * (GREYS > 50)[..., None], 0),
        *(
            (encoded(GREYS.astype("u2") * 257, format), GREYS[..., None], 0)
            for format in ("PNG", "TIFF", "PPM")
        ),
        (encoded(GREYS.astype("f4") / 255, "TIFF"), GREYS[..., None], 0),
        *((encoded(GREYS.astype(kind), "TIFF"), GREYS[..., None], 0) for kind in ("f4", "i4")),
        (
            encoded(np.where(GREYS > 50, 1.02, 0.2).astype("f4"), "TIFF"),
            np.where(GREYS > 50, 255, 51)[..., None],
            0,
        ),
        (encoded(GREYS.astype("u2") * 257, "TIFF", tiffinfo={262: 0}), 255 - GREYS[..., None], 0),
        (encoded(np.where(GREYS > 50, np.float32(1), np.nan), "TIFF"), 255 * (GREYS > 50)[..., None], 0),
    ],
    ids=lambda x: "" if isinstance(x, bytes) else None,
)
def test_every_kind_of_file_gives_the_same_picture(data, want, tolerance):
    got = pixels(data)
    assert got.shape == (56, 56, 3) and np.abs(got[:32, :48] - want).max() <= tolerance
    assert not got[32:].any() and not got[:, 48:].any()


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP", "AVIF", "TIFF"])
def test_every_orientation_is_applied_as_pillow_does(format):
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        data = encoded(COLOURS, format, exif=exif)
        (got,), want = images.decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert got.size == ((48, 32) if orientation < 5 else (32, 48))
        np.testing.assert_array_equal(got, want)


def test_transparency_shows_a_chessboard_of_the_final_size():
    board = np.kron([[255, 180], [180, 255]], np.ones((8, 8)))[..., None]
    half = np.broadcast_to(np.array([0, 100, 200, 51], "u1"), (32, 32, 4))
    assert np.abs(pixels(encoded(half), (16, 16))[:16, :16] - (0.2 * half[0, 0, :3] + 0.8 * board)).max() <= 1
    for clear in (Image.new("P", (16, 16)), Image.new("I;16", (16, 16)), Image.new("L", (16, 16))):
        assert (pixels(encoded(clear, transparency=0))[:16, :16] == board).all()


def test_a_huge_image_is_refused_from_its_header():
    png = bytearray(encoded(noise(4, 4)))
    for side in (9000, 60000):
        png[16:24] = struct.pack(">II", side, side)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        with pytest.raises(images.Unreadable, match="more than 80,000,000 pixels"):
            images.decode(bytes(png))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_cut_file_is_refused(format):
    data = encoded(noise(64, 64), format)
    for size in (0, 10, len(data) // 2):
        with pytest.raises(images.Unreadable, match="damaged"):
            images.decode(data[:size])


@pytest.mark.parametrize(
    ("size", "want"),
    [
        ((640, 480), (640, 480)),
        ((14336, 1), (7168, 1)),
        ((7168, 7168), (3584, 3584)),
        ((8000, 6000), (4142, 3107)),
    ],
)
def test_the_released_rule(size, want):
    assert images.fitted_size(*size, 14, VisionConfig.max_patches // 4) == want


@given(st.integers(1, 20000), st.integers(1, 20000), st.integers(1, 4000))
def test_an_image_keeps_its_shape_within_any_limit(width, height, most):
    free, size = (images.fitted_size(width, height, 14, limit) for limit in (10**6, most))
    assert images.fitted_size(width, height, 14, VisionConfig.max_patches // 4) == free
    tokens = [math.prod(images.grid_of(each, 14)) // 4 for each in (free, size)]
    assert size == free if tokens[0] <= most else most / 3 <= tokens[1] <= most
    assert abs(size[0] * height - size[1] * width) <= max(width, height)


@pytest.mark.parametrize("number", range(5))
def test_a_drawing_is_what_its_code_draws(number):
    item, code = builtin.drawing(number).parts
    exec(code, scope := {"Image": Image, "ImageDraw": ImageDraw})
    assert images.decode(item.frames[0])[0].tobytes() == scope["image"].tobytes()
    for line in code.splitlines()[2:]:
        points, shares = eval(line[line.index("[") : line.index("]") + 1]), eval(line.partition("#")[2])
        np.testing.assert_allclose(np.array(shares) * scope["image"].size, points, atol=0.06)


def test_floats_of_an_unknown_range_are_refused():
    with pytest.raises(images.Unreadable, match="from 0 to 4095"):
        images.decode(encoded(np.float32([[0, 4095]]), "TIFF"))
