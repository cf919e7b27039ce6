"""Drives prompt_probe on checkpoints that have everything but weights."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from support import vocabulary
from support.families import FAMILIES, metadata_files

QWEN2, QWEN25, QWEN3, TEXT_ONLY = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3"
START, END, IMAGE_PAD, VIDEO_PAD = (
    vocabulary.TOKEN_IDS[f"<|{name}|>"] for name in ("vision_start", "vision_end", "image_pad", "video_pad")
)


def encode(text):
    return Tokenizer.from_str(json.dumps(vocabulary.tokenizer_json())).encode(text).ids


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def image(source, **options):
    return {"type": "image", "image": str(source), **options}


def video(source, **options):
    frames = [str(frame) for frame in source] if isinstance(source, list) else str(source)
    return {"type": "video", "video": frames, **options}


def ask(*parts, **fields):
    return {"messages": [user(*parts)], **fields}


def resized(entry):
    return entry["resized_size"]["width"], entry["resized_size"]["height"]


@dataclass
class Table:
    rows: np.ndarray  # token, time, height, width, media, media row
    next_position: int
    media: list
    digests: list
    text: str
    notices: list
    pixels: list  # for each item, [frames, height, width, 3]

    @property
    def ids(self):
        return self.rows[:, 0].tolist()

    @property
    def positions(self):
        return [tuple(row) for row in self.rows[:, 1:4].tolist()]


class Prompter:
    """`template` replaces the checkpoint's, and "" removes it. Other keywords are the probe's."""

    def __init__(self, build_dir: Path, folder: Path):
        self.probe, self.folder = build_dir / "tests" / "prompt_probe", folder

    def checkpoint(self, family, template):
        folder = self.folder / "checkpoint"
        folder.mkdir(exist_ok=True)
        files = metadata_files(FAMILIES[family], "v5", "bfloat16") | {"chat_template.jinja": template}
        for stale in folder.iterdir():
            stale.unlink()
        for name, content in files.items():
            if content:
                (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return folder

    def run(self, family, template=vocabulary.CHAT_TEMPLATE, **job):
        line = json.dumps({"folder": str(self.folder), **job})
        command = [self.probe, self.checkpoint(family, template)]
        done = subprocess.run(command, input=line, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def build(self, family, request, **job) -> Table:
        path = self.folder / "pixels.rgb"
        outcome = self.run(family, request=request, pixels=str(path), **job)
        assert "error" not in outcome, outcome["error"]
        shapes = [(entry.get("frames", 1), *resized(entry)[::-1], 3) for entry in outcome["media"]]
        *items, rest = np.split(
            np.fromfile(path, np.uint8), np.cumsum([np.prod(s) for s in shapes], dtype=int)
        )
        assert rest.size == 0
        pixels = [item.reshape(shape) for item, shape in zip(items, shapes, strict=True)]
        return Table(**outcome | {"rows": np.array(outcome["rows"])}, pixels=pixels)

    def error(self, family, request, **job) -> str:
        outcome = self.run(family, request=request, **job)
        assert "error" in outcome, outcome["text"]
        return outcome["error"]
