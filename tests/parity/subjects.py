"""The checkpoints that `make parity` knows by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from support import sources

QWEN2, QWEN25 = "Qwen2-VL-2B-Instruct", "Qwen2.5-VL-3B-Instruct"
QWEN3, QWEN3_8B, QWEN3_MOE = "Qwen3-VL-2B-Instruct", "Qwen3-VL-8B-Instruct", "Qwen3-VL-30B-A3B-Instruct"


@dataclass(frozen=True)
class Subject:
    name: str
    model: str  # a hub id or a folder; with `flags`, the published model to imitate
    flags: tuple[str, ...] | None = None  # for make_checkpoint.py
    is_required: bool = False  # whether it is a failure when this cannot be had

    def checkpoint(self, cache: Path) -> Path:
        if self.flags is None:
            return sources.find_checkpoint(self.model)
        return sources.make_checkpoint(self.model, self.flags, cache)


def shallow(layers: int, blocks: int, *vision: str) -> tuple[str, ...]:
    settings = (
        f"text.num_hidden_layers={layers}",
        f"vision.depth={blocks}",
        *(f"vision.{v}" for v in vision),
    )
    return tuple(f"--set={setting}" for setting in settings)


def made(tier: str, model: str, flags: tuple[str, ...] = (), outliers: bool = True) -> Iterator[Subject]:
    name = f"{tier}/{model.removesuffix('-Instruct')}"
    yield Subject(name, model, flags)
    if outliers:
        yield Subject(f"{name}+outliers", model, (*flags, "--outliers"))


SUBJECTS = [
    *(subject for model in (QWEN2, QWEN25, QWEN3, QWEN3_MOE) for subject in made("tiny", model, ("--tiny",))),
    *made("wide", QWEN25, shallow(2, 2, "fullatt_block_indexes=[1]")),
    *made("wide", QWEN3_8B, shallow(2, 2, "deepstack_visual_indexes=[0]")),
    *made("wide", QWEN3_MOE, shallow(2, 2, "deepstack_visual_indexes=[0]")),
    *made("true-size", QWEN3),
    *made("true-size", QWEN2, outliers=False),
    *made("true-size", QWEN25, outliers=False),
    Subject("real/Qwen3-VL-2B", sources.DEFAULT_MODEL),
    Subject("real/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
]


def select(word: str) -> list[Subject]:
    """A tier, a name or a pattern of names. Anything else is a hub id or a folder."""
    known = [s for s in SUBJECTS if fnmatch(s.name, word) or s.name.startswith(f"{word}/")]
    return known or [Subject(word, word, is_required=True)]
