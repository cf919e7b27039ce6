"""Resampling against Pillow, and the choice of size against the definition."""

import numpy as np
import pytest
from media_support import encode, noise
from numpy.testing import assert_array_equal
from PIL import Image

QWEN3_IMAGE = (32, 65536, 16777216)
QWEN3_VIDEO = (32, 4096, 25165824)
QWEN2 = (28, 3136, 12845056)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (33, 31), (64, 97), (500, 333), (1000, 5), (5, 1000)])
def test_resize_gives_pillows_pixels(media, size):
    width, height = size
    image = noise(size=size).point(lambda value: 0 if value < 64 else 255 if value > 192 else value)
    targets = [(height, width), (height, 45), (45, width), (1, 1), (32, 32), (28, 448), (448, 28), (700, 650)]
    targets += np.random.default_rng(width).integers(1, 200, (20, 2)).tolist()
    (result,) = media.run("resize", media.save(encode(image, "PNG")), *np.ravel(targets))
    for (rows, columns), pixels in zip(targets, result.images, strict=True):
        expected = image.resize((columns, rows), Image.Resampling.BICUBIC)
        assert_array_equal(pixels, expected, err_msg=f"{rows} x {columns}")


@pytest.mark.parametrize(
    ("frames", "size", "limits", "expected"),
    [
        (0, (1000, 1000), QWEN3_IMAGE, [992, 992]),
        (0, (2000, 2000), (32, 65536, 200000), [416, 416]),
        (0, (1040, 1072), QWEN3_IMAGE, [1024, 1088]),  # 32.5 and 33.5: ties go to even
        (0, (1, 1), QWEN2, [56, 56]),
        (0, (10, 2000), QWEN2, [28, 812]),
        (0, (6000, 8000), QWEN3_IMAGE, [3520, 4704]),
        (0, (10, 100), (28, 0, 12845056), [28, 112]),
        (4, (1080, 1920), QWEN3_VIDEO, [1088, 1920]),
        (120, (1080, 1920), QWEN3_VIDEO, [320, 608]),
        (13, (1080, 1920), QWEN3_VIDEO, [992, 1760]),  # counts as 14 frames
        (4, (16, 100), QWEN3_VIDEO, [32, 192]),  # first enlarged to one factor
    ],
)
def test_chosen_size(media, frames, size, limits, expected):
    (result,) = media.run("fit", frames, *size, *limits)
    assert result.facts["size"] == expected


def test_impossible_sizes_are_refused(media):
    narrow, huge = media.run("fit", 0, 10, 2001, *QWEN2, 0, 10, 10, 28, 2**30, 2**30)
    assert "200.1 times" in narrow.error
    assert "past the limit" in huge.error
