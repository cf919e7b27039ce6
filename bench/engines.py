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
from collections.abc import Sequence
from contextlib import suppress
from urllib.error import HTTPError

from support.program import Json

START_TIMEOUT_S = 600
REQUEST_TIMEOUT_S = 3600
STOP_TIMEOUT_S = 20
POLL_S = 0.02


class BenchError(Exception):
    """An engine failed, or did other work than it was asked for."""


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
        return BenchError(f"{what}. Its last output:\n{self.log.read()[-2000:]}")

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
    def __init__(self, name: str, is_ours_to_start: bool = True) -> None:
        self.name = name
        self.is_ours_to_start = is_ours_to_start
        self.child: Child | None = None
        self.peak_bytes = 0  # over all of its runs

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def ask(self, request: Json) -> Json: ...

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
    """A command that answers each line of its input with a line, as `qvl batch -` does."""

    def __init__(self, name: str, command: Sequence[object]) -> None:
        super().__init__(name)
        self.command = [str(word) for word in command]

    def start(self) -> None:
        self.child = Child(self.command, piped=True)

    def ask(self, request: Json) -> Json:
        assert self.child
        requests, replies = self.child.process.stdin, self.child.process.stdout
        assert requests
        assert replies
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=requests, flush=True)
        if not (line := replies.readline()):
            raise self.child.failure("it ended without a reply")
        reply: Json = json.loads(line)
        return reply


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

    def __init__(self, name: str, location: str) -> None:
        super().__init__(name, is_ours_to_start=not location.startswith(("http://", "https://")))
        if self.is_ours_to_start and "{port}" not in location:
            raise ValueError(f"{location!r} is neither a URL nor a command with {{port}} in it")
        self.location = location
        self.url = location.rstrip("/").removesuffix("/v1")
        self.model = ""
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path: str, body: Json | None = None) -> Json:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with self.opener.open(request, timeout=REQUEST_TIMEOUT_S) as response:
            text = response.read().decode(errors="replace")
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
        try:
            return self.call("/v1/chat/completions", {"model": self.model, **request})
        except HTTPError as error:
            raise BenchError(f"{error}: {error.read(500).decode(errors='replace')}") from error
