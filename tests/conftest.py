"""Fixtures that every test folder shares."""

import os
from pathlib import Path

import pytest

from support.program import Program

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build_dir() -> Path:
    """The CMake build under test: QVL_BUILD_DIR, or build/."""
    return Path(os.environ.get("QVL_BUILD_DIR", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def shared_dir() -> Path:
    """Published configs and real photos: QVL_SHARED_DIR, or ../shared. Skips the test without them."""
    folder = Path(os.environ.get("QVL_SHARED_DIR", ROOT.parent / "shared")).resolve()
    if not folder.is_dir():
        pytest.skip(f"no reference material in {folder}")
    return folder


@pytest.fixture(scope="session")
def qvl(build_dir: Path) -> Program:
    """The program: `qvl("inspect", "-m", folder)`, or `qvl.batch(folder, requests)`."""
    return Program(build_dir / "qvl")
