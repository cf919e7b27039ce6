"""Things that answer OpenAI chat requests. Each runs only inside its `with` block."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError

from support.program import Json

START_TIMEOUT_S = 600
REQUEST_TIMEOUT_S = 3600
STOP_TIMEOUT_S = 20
POLL_S = 0.02
# Some engines would report their use, or ask the hub about a folder.
OFFLINE = os.environ | {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


class BenchError(Exception):
    """An engine failed, or did other work than it was asked for."""


@dataclass(frozen=True)
class Room:
    """What a workload needs of an engine whose size is fixed when it starts."""

    streams: int = 1
    tokens: int = 2048  # of all the streams together
    shares_prompt: bool = False


class Child:
    """A process in a group of its own, so that stopping it also stops its workers."""

    def __init__(self, command: Sequence[str], piped: bool) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else self.log,
            stderr=self.log,
            encoding="utf-8",
            env=OFFLINE,
            start_new_session=True,
        )
        self.peak_bytes = 0

    def has_exited(self) -> bool:
        if self.process.returncode is None:
            pid, status, usage = os.wait4(self.process.pid, os.WNOHANG)
            if pid:
                self.process.returncode = os.waitstatus_to_exitcode(status)
                self.peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return self.process.returncode is not None

    def failure(self, what: str) -> BenchError:
        self.log.seek(0)
        return BenchError(f"{what}. Its last output:\n{self.log.read()[-4000:]}")

    def stop(self) -> int:
        """Return the peak resident memory of the largest process, mapped files included."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                if not self.has_exited():
                    os.killpg(self.process.pid, number)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            while not self.has_exited() and time.monotonic() < deadline:
                time.sleep(POLL_S)
        self.log.close()
        return self.peak_bytes


class Engine(ABC):
    is_ours_to_start = True

    def __init__(self, lacks: Collection[str]) -> None:
        self.lacks = lacks  # the workloads that it cannot do
        self.child: Child | None = None
        self.peak_bytes = 0  # over all of its runs

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def ask_all(self, requests: list[Json]) -> list[Json]:
        """The requests run together."""

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    def make_room(self, room: Room) -> bool:
        """Return whether that took a fresh start."""
        return False

    def __enter__(self) -> None:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        if self.child:
            self.peak_bytes = max(self.peak_bytes, self.child.stop())
            self.child = None


class LineEngine(Engine):
    """A command that reads arrays of requests, and answers each with a line, as `qvl batch -` does."""

    def __init__(self, command: Sequence[object], lacks: Collection[str] = ()) -> None:
        super().__init__(lacks)
        self.command = [str(word) for word in command]

    def start(self) -> None:
        self.child = Child(self.command, piped=True)

    def ask_all(self, requests: list[Json]) -> list[Json]:
        assert self.child
        process = self.child.process
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(requests), file=process.stdin, flush=True)
        lines = [process.stdout.readline() for _ in requests]
        if not all(lines):
            raise self.child.failure("it ended without a reply")
        return [json.loads(line) for line in lines]

    def count_tokens(self, text: str) -> int:
        return int(self.ask_all([{"tokenize": text}])[0]["count"])


def python_with(qvl: Path) -> list[str]:
    """A command for Python, whose package qvl then loads the library beside this program."""
    return ["env", f"QVL_LIBRARY={qvl.resolve().with_name('libqvl.so')}", sys.executable]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def sum_up_stream(text: str) -> Json:
    """The last chunk, which has the usage or an error, with each choice's ending."""
    chunks = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]
    endings = [choice for chunk in chunks for choice in chunk.get("choices", []) if choice["finish_reason"]]
    return {**chunks[-1], "choices": endings}


class Server(Engine):
    """An OpenAI-compatible server: one that runs at a URL, or a command that listens on 127.0.0.1:{port}."""

    def __init__(self, location: str, lacks: Collection[str] = ()) -> None:
        super().__init__(lacks)
        self.is_ours_to_start = not location.startswith(("http://", "https://"))
        if self.is_ours_to_start and "{port}" not in location:
            raise ValueError(f"{location!r} is neither a URL nor a command with {{port}} in it")
        self.location = location
        self.url = location.rstrip("/").removesuffix("/v1")
        self.model = ""
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path: str, body: Json | None = None) -> Json:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with self.opener.open(request, timeout=REQUEST_TIMEOUT_S) as response:
                text = response.read().decode(errors="replace")
        except HTTPError as error:
            raise OSError(f"{error}: {error.read(500).decode(errors='replace')}") from error
        reply: Json = sum_up_stream(text) if body and body.get("stream") else json.loads(text)
        return reply

    def start(self) -> None:
        if self.is_ours_to_start:
            port = str(free_port())
            self.url = f"http://127.0.0.1:{port}"
            self.child = Child(shlex.split(self.location.replace("{port}", port)), piped=False)
        deadline = time.monotonic() + START_TIMEOUT_S
        while True:
            try:
                self.model = self.call("/v1/models")["data"][0]["id"]
                return
            except OSError as error:
                if not self.child:
                    raise
                if self.child.has_exited() or time.monotonic() > deadline:
                    raise self.child.failure(f"it did not start to serve: {error}") from error
            time.sleep(POLL_S)

    def ask(self, request: Json) -> Json:
        return self.call("/v1/chat/completions", {"model": self.model, **request})

    def ask_all(self, requests: list[Json]) -> list[Json]:
        if len(requests) == 1:
            return [self.ask(requests[0])]
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(self.ask, requests))

    def count_tokens(self, text: str) -> int:
        return len(self.call("/tokenize", {"model": self.model, "prompt": text})["tokens"])
