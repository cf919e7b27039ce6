"""Where checkpoints with published shapes come from: the hub, or the reference material's tool."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED_DIR = Path(os.environ.get("QVL_SHARED_DIR", ROOT.parent / "shared")).resolve()
DEFAULT_MODEL = "Qwen/Qwen3-VL-2B-Instruct"


class UnavailableError(Exception):
    """A checkpoint cannot be had on this machine."""


def add_location_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--qvl", type=Path, default=ROOT / "build/qvl", help="the program")
    parser.add_argument(
        "--cache", type=Path, default=ROOT / "build/cache", help="for made checkpoints and reference results"
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def find_checkpoint(model: str) -> Path:
    """A folder as it is, or a hub id's snapshot in the Hugging Face cache."""
    if Path(model).is_dir():
        return Path(model).resolve()

    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "*.txt", "*.safetensors"]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UnavailableError(f"{model} is no folder, and the hub does not serve it: {cause}") from error


def make_checkpoint(published: str, flags: Sequence[str], cache: Path) -> Path:
    """A published model's files with random weights, made once."""
    tool = SHARED_DIR / "tools/make_checkpoint.py"
    if not tool.is_file():
        raise UnavailableError(f"{tool} is missing; QVL_SHARED_DIR names the reference material")
    metadata = [file.read_bytes() for file in sorted((SHARED_DIR / "checkpoints" / published).iterdir())]
    folder = cache.resolve() / f"{published}-{digest(tool.read_bytes(), metadata, list(flags))}"
    if not folder.is_dir():
        print(f"Making {published} {' '.join(flags)}", file=sys.stderr)
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        quiet = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        subprocess.run([sys.executable, tool, published, partial, *flags], check=True, env=quiet)
        partial.rename(folder)
    return folder
