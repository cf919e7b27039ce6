"""What the command line's tests share: requests, and a qvl process to talk to."""

import json
import os
import select
import subprocess
import time
from contextlib import contextmanager

from support.program import SANITIZER_OPTIONS

PATIENCE_S = 120


def ask(text="hello", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 3, "seed": 1, **fields}


def as_lines(requests):
    return "".join(json.dumps(request, default=os.fspath) + "\n" for request in requests)


def parse_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def answers(text):
    """What must repeat from run to run."""
    return [(reply.get("custom_id"), reply["choices"]) for reply in parse_lines(text)]


@contextmanager
def running(qvl, *arguments, **streams):
    with subprocess.Popen(
        [qvl.path, *map(str, arguments)], env=os.environ | SANITIZER_OPTIONS, **streams
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(fd, marker):
    seen = b""
    while marker not in seen:
        assert select.select([fd], [], [], PATIENCE_S)[0], f"no {marker} after {seen}"
        byte = os.read(fd, 1)
        assert byte, f"no {marker} after {seen}"
        seen += byte
    return seen.decode()


def wait_for_lines(path, count):
    deadline = time.monotonic() + PATIENCE_S
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert time.monotonic() < deadline, f"{path} never had {count} lines"
        time.sleep(0.01)
