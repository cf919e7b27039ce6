"""Drives checkpoint_probe.c."""

import json
import subprocess
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any


class Kind(IntEnum):
    """enum error_kind."""

    INVALID = 1
    UNSUPPORTED = 2
    NOT_FOUND = 3
    IO = 4
    NETWORK = 5
    CANCELLED = 7


@dataclass
class Outcome:
    progress: list[tuple[str, int, int]]
    notices: list[str]
    result: Any = None
    error: dict[str, Any] = field(default_factory=dict)

    @property
    def value(self) -> Any:
        assert not self.error
        return self.result

    def assert_refused(self, kind: Kind, *words: str) -> None:
        assert self.error, f"accepted as {self.result}"
        assert [word for word in words if word not in self.error["message"]] == [], self.error["message"]
        assert self.error["kind"] == kind, self.error["message"]


def start(build_dir: Path, *arguments: object, **options: Any) -> subprocess.Popen[str]:
    command = [build_dir / "tests/checkpoint_probe", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process: subprocess.Popen[str]) -> Outcome:
    try:
        output, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return Outcome(**json.loads(output))


def probe(build_dir: Path, *arguments: object, **options: Any) -> Outcome:
    return finish(start(build_dir, *arguments, **options))
