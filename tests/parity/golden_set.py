"""The checkpoints and requests behind each file in goldens/."""

from pathlib import Path

from parity import cases
from support import media
from support.checkpoints import write_checkpoint
from support.families import FAMILIES, VISION_FAMILIES
from support.program import Json

# 1792 x 2560 is 17,920 patches. One narrow head keeps their attention to seconds, under sanitizers too.
NARROW: dict[str, Json] = {
    "vision": {"hidden_size": 16, "num_heads": 1, "depth": 1, "deepstack_visual_indexes": [0]},
    "text": {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
}
LARGE_PICTURE = "qwen3_vl_large_picture"
# Its prompt is longer than the original context.
YARN, YARN_ROPE = (
    "qwen3_vl_yarn",
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
)
NAMES = [*FAMILIES, LARGE_PICTURE, YARN]
TOP = 6


def golden_path(name: str) -> Path:
    return Path(__file__).with_name("goldens") / f"{name}.npz"


def picture_case(folder: Path, width: int, height: int) -> dict[str, Json]:
    name = f"{width}x{height}"
    picture = media.write_picture(folder / f"{name}.png", width, height)
    return {name: cases.conversation([cases.image(picture), cases.text("Describe the picture.")])}


def write_inputs(name: str, folder: Path, outliers: bool = False) -> tuple[Path, dict[str, Json]]:
    """The checkpoint and the requests. Outliers are exact powers of two, so they share the golden."""
    if name == LARGE_PICTURE:
        checkpoint = write_checkpoint(
            folder / "model", "qwen3_vl", outliers=outliers, text=NARROW["text"], vision=NARROW["vision"]
        )
        return checkpoint, picture_case(folder, 1792, 2560)
    if name == YARN:
        rope = FAMILIES["qwen3_vl"].text["rope_scaling"] | YARN_ROPE
        checkpoint = write_checkpoint(folder / "model", "qwen3_vl", text={"rope_scaling": rope})
        return checkpoint, picture_case(folder, 300, 200)
    checkpoint = write_checkpoint(folder / "model", name, outliers=outliers)
    requests = cases.standard_cases(checkpoint, cases.drawn_pictures(folder), media.LOSSLESS, folder)
    if name in VISION_FAMILIES:
        requests |= picture_case(folder, 256, 1024)
    return checkpoint, requests
