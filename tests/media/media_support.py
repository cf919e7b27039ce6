"""Runs media_probe, and makes pictures and what Pillow says they should decode to."""

import io
import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


@dataclass
class Result:
    images: list[np.ndarray] = field(default_factory=list)
    facts: dict = field(default_factory=dict)
    error: str | None = None

    @property
    def image(self) -> np.ndarray:
        assert self.error is None, self.error
        (image,) = self.images
        return image


class Media:
    def __init__(self, build_dir: Path, folder: Path):
        self.program = build_dir / "tests" / "media_probe"
        self.folder = folder
        self.saved = 0

    def run(self, *args, **options) -> list[Result]:
        done = subprocess.run([self.program, *map(str, args)], capture_output=True, timeout=120, **options)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        stream, results, result = io.BytesIO(done.stdout), [], Result()
        while line := stream.readline():
            record = json.loads(line)
            if shape := record.pop("pixels", None):
                pixels = stream.read(shape[0] * shape[1] * 3)
                result.images.append(np.frombuffer(pixels, np.uint8).reshape(*shape, 3))
            result.facts |= record
            if "error" in record:
                result.error = record["error"]
                results.append(result)
                result = Result()
        return results

    def save(self, content: bytes | Path | str) -> Path | str:
        """Bytes go to a file whose name says nothing of their format."""
        if not isinstance(content, bytes):
            return content
        self.saved += 1
        path = self.folder / f"input-{self.saved}"
        path.write_bytes(content)
        return path

    def decode_all(self, contents, dpi=0) -> list[Result]:
        return self.run("pages", dpi, *map(self.save, contents))

    def decode(self, content, dpi=0) -> Result:
        return self.decode_all([content], dpi)[0]

    def video(self, content, indices="all") -> Result:
        return self.run("video", indices, self.save(content))[0]


def noise(mode="RGB", size=(37, 23), seed=0) -> Image.Image:
    """A picture with no symmetry, in which every channel takes all its values."""
    if mode in ("1", "P"):
        return noise("RGB", size, seed).convert(mode)
    count = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, np.random.default_rng(seed).bytes(count))


def encode(image: Image.Image, form: str, **options) -> bytes:
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def over_white(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    rgba = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba.getchannel("A"))
    return np.asarray(white)


def pillow_pixels(content: bytes, page=0) -> np.ndarray:
    with Image.open(io.BytesIO(content)) as image:
        image.seek(page)
        return over_white(ImageOps.exif_transpose(image))


def orientation_tag(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def largest_difference(a: np.ndarray, b: np.ndarray) -> int:
    assert a.shape == b.shape
    return int(np.abs(a.astype(int) - b).max())
