"""A model behind `qvl serve`."""

import asyncio
import json
import os
import queue
import re
import socket
import ssl
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any, Literal
from urllib.parse import SplitResult, unquote, urlencode, urlsplit

from qvl._calls import POLL_MS, Call, threadsafe
from qvl._media import data_url, file_bytes
from qvl._request import Json, Route, encode
from qvl._tensors import NamedTensors, each_tensor
from qvl.errors import (
    CancelledError,
    Error,
    FileError,
    InvalidError,
    NetworkError,
    NotFoundError,
    StateError,
    error_of,
)
from qvl.reply import Reply
from qvl.service import PathLike, PauseMode, Pending, Service, Window

_CONNECT_TIMEOUT_S = 30
# A batch counts a body as the tokens that so many pixels would be, which keeps its open bodies under 256 MB.
_BYTES_PER_TOKEN, _WINDOW_TOKENS = 4096, 1 << 16
_JSON = {"Content-Type": "application/json"}


def _inline(source: Any) -> str:
    """Paths are the caller's, so their content is sent. The server fetches URLs."""
    if not isinstance(source, str | os.PathLike):
        return data_url(file_bytes(source))
    path = os.fsdecode(source)
    if path[:5].lower() == "file:":
        path = unquote(re.sub("^//(localhost(?=/))?", "", path[5:]))
    elif path[:5].lower() == "data:" or "://" in path[:16]:
        return path
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise InvalidError(f"{path}: this is not a file")
        return data_url(Path(path).read_bytes())
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"{path}: cannot open: {error.strerror}") from None


def _split_url(url: str) -> SplitResult:
    with suppress(ValueError):  # which reading a bad port raises
        address = urlsplit(url if "://" in url else f"http://{url}")
        if "@" in address.netloc:
            url = "a URL with a user name (a key goes in api_key)"
        elif address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    raise InvalidError(f"{url} is not the http or https URL of a server")


def _refusal(value: Any, otherwise: str) -> Error:
    error = value.get("error") if isinstance(value, dict) else None
    if not isinstance(error, dict):
        return NetworkError(otherwise)
    return error_of(str(error.get("code")), str(error.get("message")))


class _Exchange:
    """One request on a connection of its own. The server cancels a request whose connection closes."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._process = os.getpid()
        self._connection = client._make_connection()
        self._socket: socket.socket | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """Any thread may call."""
        self._is_cancelled = True
        if self._socket and os.getpid() == self._process:  # a forked child shares its parent's connection
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            if self._is_cancelled:
                raise CancelledError("the request was cancelled") from None
            raise NetworkError(f"{self._client.url}: {error}") from error

    def begin(self, method: str, path: str, headers: dict[str, str]) -> None:
        with self.translating():
            self._connection.connect()
            self._socket = self._connection.sock
            self._connection.sock.settimeout(self._client.timeout)
            self._connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._is_cancelled:
                raise CancelledError("the request was cancelled")
            self._connection.putrequest(method, self._client._prefix + path)
            for name, value in {**self._client._headers, **headers}.items():
                self._connection.putheader(name, value)
            self._connection.endheaders()

    def send(self, *pieces: bytes | memoryview) -> None:
        with self.translating():
            try:
                for piece in pieces:
                    self._connection.send(piece)
            except ConnectionError:
                self.response()  # a server that refuses early has said why
                raise

    def response(self) -> HTTPResponse:
        with self.translating():
            response = self._connection.getresponse()
            if response.status == 200:
                return response
            with closing(response):
                content = response.read()
        value = None
        with suppress(ValueError):
            value = json.loads(content)
        raise _refusal(value, f"{self._client.url}: HTTP {response.status} {response.reason}")

    def start(self, method: str, path: str, body: bytes) -> HTTPResponse:
        self.begin(method, path, {**_JSON, "Content-Length": str(len(body))} if method == "POST" else {})
        self.send(body)
        return self.response()

    def read(self, response: HTTPResponse, parse: Callable[[bytes], Any] = json.loads) -> Any:
        with self.translating(), closing(response):
            return parse(response.read())

    def chunks(self, response: HTTPResponse) -> Iterator[Json]:
        with self.translating(), closing(response):
            for line in response:
                if line.rstrip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise _refusal(chunk, "the stream failed")
                    yield chunk
            raise ConnectionError("the stream ended early")


class _Sent:
    """A request that a thread of its own reads, so that the server never waits for the caller."""

    def __init__(self, exchange: _Exchange, path: str, body: bytes, streams: bool) -> None:
        events: queue.SimpleQueue[Json | BaseException | None] = queue.SimpleQueue()
        listeners: list[Callable[[], None]] = []
        self._events, self._listeners, self._process = events, listeners, os.getpid()
        self.prompt_tokens = len(body) // _BYTES_PER_TOKEN

        def put(event: Json | BaseException | None) -> None:
            events.put(event)
            for listener in listeners[-1:]:
                listener()

        def receive() -> None:
            try:
                with closing(exchange):
                    response = exchange.start("POST", path, body)
                    for value in exchange.chunks(response) if streams else [exchange.read(response)]:
                        put(value)
                put(None)
            except BaseException as error:
                put(error)

        self._cancel = weakref.finalize(self, exchange.cancel)
        Call(receive, exchange.cancel).start()

    def close(self) -> None:
        self._cancel()

    def next(self) -> Reply | None:
        while os.getpid() == self._process:
            try:
                event = self._events.get(timeout=POLL_MS / 1000)
            except queue.Empty:
                continue
            if isinstance(event, BaseException):
                raise event
            return None if event is None else Reply(event)
        raise StateError("the request belongs to the parent of this forked process")

    async def anext(self) -> Reply | None:
        while self._events.empty():
            arrived = asyncio.Event()
            self._listeners[:] = [threadsafe(arrived.set)]
            if self._events.empty():
                await arrived.wait()
        return self.next()


class Client(Service):
    """Calls the server at `url`, which needs `--admin` for adapters, updates, pausing and sleeping.

    `api_key` defaults to QVL_API_KEY. `timeout` is the most seconds of silence, and `max_requests` the most
    that a batch or an event loop has open.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        max_requests: int = 256,
    ) -> None:
        self._address = _split_url(url)
        if max_requests < 1:
            raise InvalidError(f"max_requests must be at least 1, not {max_requests}")
        super().__init__(Window(max_requests, _WINDOW_TOKENS))
        self.url, self.timeout = url, timeout
        self._prefix = self._address.path.rstrip("/").removesuffix("/v1")
        key = os.environ.get("QVL_API_KEY") if api_key is None else api_key
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = ssl.create_default_context() if self._address.scheme == "https" else None
        self._exchanges: set[weakref.ref[_Exchange]] = set()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for reference in list(self._exchanges):
            if exchange := reference():
                exchange.cancel()

    def _make_connection(self) -> HTTPConnection:
        host, timeout = self._address.netloc, self.timeout or _CONNECT_TIMEOUT_S
        if self._tls:
            return HTTPSConnection(host, timeout=timeout, context=self._tls)
        return HTTPConnection(host, timeout=timeout)

    def _exchange(self) -> _Exchange:
        exchange = _Exchange(self)
        self._exchanges.add(weakref.ref(exchange, self._exchanges.discard))
        if self._is_closed:
            raise StateError("the client is closed")
        return exchange

    def _call(self, method: str, path: str, body: Json | None = None, parse: Any = json.loads) -> Any:
        with closing(self._exchange()) as exchange:
            content = b"" if body is None else encode(body, _inline)
            return exchange.read(exchange.start(method, path, content), parse)

    def _order(self, path: str, body: Json | None = None) -> None:
        self._call("POST", path, body, parse=bytes)

    def _sending(self, request: Json, route: Route) -> Call[Pending]:
        exchange, path = self._exchange(), route.path
        return Call(lambda: _Sent(exchange, path, encode(request, _inline), bool(request.get("stream"))))

    def _ask(self, name: Literal["tokenize", "detokenize"], request: Json) -> Json:
        return dict(self._call("POST", f"/{name}", request))

    def metrics(self) -> str:
        return str(self._call("GET", "/metrics", parse=bytes.decode))

    def load_adapter(self, name: str, source: PathLike, *, replace: bool = False) -> None:
        """`source` is a folder on the server's machine, or a hub id."""
        self._order(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": source, "load_inplace": replace}
        )

    def unload_adapter(self, name: str) -> None:
        self._order("/v1/unload_lora_adapter", {"lora_name": name})

    def models(self) -> list[Json]:
        return list(self._call("GET", "/v1/models")["data"])

    def update_weights(
        self, tensors: NamedTensors, *, version: str | None = None, commit: bool = True
    ) -> str | None:
        query = {"commit": "false"} if not commit else {} if version is None else {"weight_version": version}
        headers = {"Content-Type": "application/octet-stream", "Transfer-Encoding": "chunked"}
        with closing(self._exchange()) as exchange:
            exchange.begin("PUT", f"/v1/weights?{urlencode(query)}", headers)
            for tensor in each_tensor(tensors):
                for block in tensor.stream():
                    exchange.send(b"%x\r\n" % block.size, block.view(), b"\r\n")
                    del block
                del tensor
            exchange.send(b"0\r\n\r\n")  # without this the server applies nothing
            result = exchange.read(exchange.response())
        return str(result["weight_version"]) if commit else None

    def update_weights_from_disk(self, model: PathLike, *, version: str | None = None) -> str:
        """`model` is a folder on the server's machine, or a hub id."""
        body = {"model_path": model, "weight_version": None if version is None else str(version)}
        return str(self._call("POST", "/update_weights_from_disk", body)["weight_version"])

    def drop_staged(self) -> None:
        self._call("DELETE", "/v1/weights", parse=bytes)

    def weights(self) -> Json:
        return dict(self._call("GET", "/v1/weights"))

    def pause(self, mode: PauseMode = "abort") -> None:
        self._order(f"/pause?{urlencode({'mode': mode})}")

    def resume(self) -> None:
        self._order("/resume")

    def is_paused(self) -> bool:
        return bool(self._call("GET", "/is_paused")["is_paused"])

    def sleep(self, level: int = 1) -> None:
        self._order(f"/sleep?{urlencode({'level': level})}")

    def wake(self) -> None:
        self._order("/wake_up")

    def is_sleeping(self) -> bool:
        return bool(self._call("GET", "/is_sleeping")["is_sleeping"])

    def reset_caches(self) -> None:
        self._order("/reset_prefix_cache")
