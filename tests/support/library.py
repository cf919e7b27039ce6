"""Calls qvl.h through tests/api/calls_probe.c."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from support.program import Json, Program


@dataclass(frozen=True)
class Library:
    build_dir: Path
    model: Path
    options: Sequence[object] = ()  # names and values in turn

    def using(self, *options: object) -> "Library":
        return Library(self.build_dir, self.model, (*self.options, *options))

    def events(self, *calls: Sequence[object]) -> list[list[Json]]:
        """Make the calls, each a verb and its arguments, on one engine. Each gives its chunks and result."""
        lines = [
            "\t".join(
                json.dumps(word, default=os.fspath) if isinstance(word, dict) else str(word) for word in call
            )
            for call in calls
        ]
        probe = Program(self.build_dir / "tests/calls_probe")
        done = probe("model", self.model, *self.options, stdin="\n".join(lines) + "\n")
        return [json.loads(line) for line in done.stdout.split("\n") if line]

    def __call__(self, *calls: Sequence[object]) -> list[Json]:
        """Only each call's result: empty if it has none, and {"error", "status"} if it failed."""
        return [events[-1] if events else {} for events in self.events(*calls)]

    def each(self, verb: str, *requests: Json) -> list[Json]:
        return self(*((verb, request) for request in requests))
