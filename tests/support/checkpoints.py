"""Writes tiny Hugging Face checkpoints, in every form that they are published or saved in."""

import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from support import weights
from support.families import FAMILIES, metadata_files
from support.program import Json
from support.shapes import DECODER, TOWER
from support.weights import Tensors

TORCH_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
EXPERT_LAYOUTS = ("published", "v5", "separate")


@dataclass
class Draft:
    """A checkpoint just before it is saved."""

    tensors: Tensors  # under their names on disk
    files: dict[str, Any]  # by name: a JSON object, or text

    @property
    def config(self) -> Json:
        config: Json = self.files["config.json"]
        return config


def fuse_experts(tensors: Tensors, transposed: bool) -> None:
    """Stack each layer's experts as [E, 2I, H] and [E, H, I], or with the last two axes swapped."""
    for prefix in [match[1] for name in tensors if (match := re.match(r"(.*\.experts\.)0\.gate_proj", name))]:
        count = sum(name.startswith(prefix) for name in tensors) // 3
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        for name, fused in (("gate_up_proj", np.concatenate([gate, up], axis=1)), ("down_proj", down)):
            tensors[prefix + name] = fused.swapaxes(1, 2) if transposed else fused


def old_name(name: str) -> str:
    return name.replace(DECODER, "model.").replace(TOWER, "visual.")


def encode(values: NDArray[np.float32], dtype: str) -> bytes:
    if dtype == "bf16":
        rounded = weights.round_to_bfloat16(np.asarray(values, np.float32))
        return (rounded.view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype({"f16": "<f2", "f32": "<f4"}[dtype]).tobytes()


def write_safetensors(path: Path, tensors: Tensors, dtype: str) -> int:
    """Return the bytes of tensor data."""
    header: Json = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += encode(values, dtype)
        header[name] = {"dtype": dtype.upper(), "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return len(data)


def write_weights(folder: Path, tensors: Tensors, dtype: str, shards: int) -> None:
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return
    weight_map: dict[str, str] = {}
    total = 0
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = sorted(tensors)[shard::shards]
        total += write_safetensors(folder / file, {name: tensors[name] for name in names}, dtype)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_checkpoint(
    folder: Path,
    family: str,
    *,
    dtype: str = "bf16",
    shards: int = 1,
    naming: Literal["old", "new"] | None = None,
    spelling: str | None = None,
    experts: str = "published",
    outliers: bool = False,
    seed: int = 0,
    text: Json | None = None,
    vision: Json | None = None,
    edit: Callable[[Draft], object] | None = None,
) -> Path:
    """Write one of FAMILIES into `folder`, by default in the form that it is published in.

    These options change the files and leave the model's function alone:
      dtype     a key of TORCH_DTYPES
      shards    how many safetensors files
      naming    "old" is visual.* and model.layers.*; "new" is model.visual.* and model.language_model.*
      spelling  one of the family's `spellings`
      experts   one of EXPERT_LAYOUTS
      outliers  see weights.add_outliers
    `text` and `vision` replace config values, in the oldest spelling, before the weights are drawn.
    `edit` changes tensors and files last, and nothing checks what it does.
    """
    base = FAMILIES[family]
    sizes = replace(base, text=base.text | (text or {}), vision=base.vision | (vision or {}))
    tensors = weights.random_tensors(sizes, seed)
    if outliers:
        weights.add_outliers(tensors)
    if experts != "separate":
        fuse_experts(tensors, transposed={"published": True, "v5": False}[experts])
    if naming == "old" or (naming is None and not (sizes.vision and sizes.is_qwen3)):
        tensors = {old_name(name): values for name, values in tensors.items()}

    draft = Draft(tensors, metadata_files(sizes, spelling or sizes.spellings[0], TORCH_DTYPES[dtype]))
    if edit:
        edit(draft)
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder, draft.tensors, dtype, shards)
    for name, content in draft.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return folder
