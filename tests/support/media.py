"""Pictures and clips drawn with integer arithmetic, so their pixels are the same everywhere."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

LOSSLESS = ("-c:v", "ffv1", "-pix_fmt", "bgr0")  # for .mkv, .mov and .avi
H264 = ("-c:v", "libx264", "-pix_fmt", "yuv420p")


def draw_picture(width: int, height: int, variant: int = 0) -> Image.Image:
    """Gradients, rings and a disc that moves with `variant`. No flip or turn maps it onto itself."""
    y, x = np.mgrid[:height, :width]
    distance = (x - width * (2 + variant % 7) // 11) ** 2 + (y - height // 3) ** 2
    red = x * 255 // width + 37 * variant
    green = y * 255 // height + 64 * ((x // 23 + y // 13) % 2)
    blue = distance // 29 + 11 * variant
    pixels = np.stack([red, green, blue], axis=-1) % 256
    pixels[distance < (min(width, height) // 5) ** 2] = (250, (20 + 50 * variant) % 256, 30)
    return Image.fromarray(pixels.astype(np.uint8))


def write_picture(path: Path, width: int, height: int, variant: int = 0) -> Path:
    """Save a drawn picture in the format of the path's suffix."""
    draw_picture(width, height, variant).save(path, compress_level=1)
    return path


def draw_frames(width: int, height: int, count: int) -> list[Image.Image]:
    return [draw_picture(width, height, variant) for variant in range(count)]


def write_frames(folder: Path, frames: Sequence[Image.Image]) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{index:04}.png" for index in range(len(frames))]
    for frame, path in zip(frames, paths, strict=True):
        frame.save(path)
    return paths


def write_clip(
    path: Path, frames: Sequence[Image.Image], fps: float, codec: Sequence[str] = LOSSLESS
) -> Path:
    """Encode RGB frames in the container of the path's suffix."""
    width, height = frames[0].size
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "-"]
    pixels = b"".join(frame.tobytes() for frame in frames)
    subprocess.run(["ffmpeg", "-v", "error", "-y", *source, *codec, path], input=pixels, check=True)
    return path
