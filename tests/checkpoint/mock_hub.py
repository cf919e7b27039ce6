"""A hub on the loopback address. Like the real one, it redirects small files to a path of its own,
and large files to a storage host whose ETag is not the file's checksum."""

import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

MODEL = "owner/tiny"


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def checksum(name: str, content: bytes) -> str:
    return hashlib.sha256(content).hexdigest() if name.endswith(".safetensors") else git_hash(content)


@dataclass
class Request:
    method: str
    path: str
    is_storage: bool
    authorization: str | None
    start: int


@dataclass
class Reply:
    status: int
    headers: dict[str, object]
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body, after which the connection drops
    stalls: bool = False  # before it drops


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        hub = self.server.hub
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        path = unquote(urlsplit(self.path).path)
        request = Request(
            self.command, path, self.server is hub.storage, self.headers["Authorization"], start
        )
        hub.requests.append(request)
        reply = hub.answer(request)
        reply = hub.tamper(request, reply) or reply
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body[: reply.cut_after])
        if reply.stalls:
            hub.closed.wait()
        self.close_connection = reply.cut_after is not None

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


class MockHub:
    def __init__(self, files: dict[str, bytes]) -> None:
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.publish(files)
        self.requests: list[Request] = []
        self.tamper: Callable[[Request, Reply], Reply | None] = lambda request, reply: None
        self.closed = threading.Event()
        self.front, self.storage = self.listen(), self.listen()
        self.url = f"http://127.0.0.1:{self.front.server_port}"

    def listen(self) -> ThreadingHTTPServer:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        server.handle_error = lambda *_: None  # clients hang up on purpose
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self) -> None:
        self.closed.set()
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def publish(self, files: dict[str, bytes], ref: str = "main") -> str:
        commit = git_hash(b"%d" % len(self.commits))
        self.commits[commit] = files
        self.refs |= {ref: commit, commit: commit}
        return commit

    def downloads(self, name: str = "") -> list[Request]:
        """The requests for the bodies of files whose names end so."""
        return [request for request in self.requests if is_download(request, name)]

    def answer(self, request: Request) -> Reply:
        if request.path.startswith(f"/api/models/{MODEL}"):
            return self.describe(*[*request.path.split("/", 6), "revision", "main"][5:7])
        if not request.path.startswith((f"/{MODEL}/resolve/", "/content/of/file/")):
            return Reply(401, {"X-Error-Message": "Invalid username or password."})
        revision, name = request.path.split("/", 5)[4:]
        commit = self.refs[revision]
        content = self.commits[commit].get(name)
        if content is None:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers: dict[str, object] = {"X-Repo-Commit": commit}
        etag = f'"{checksum(name, content)}"'
        if request.path.startswith("/content/"):
            headers["ETag"] = '"opaque-5"' if request.is_storage else f"W/{etag}"
            if request.start:
                headers["Content-Range"] = f"bytes {request.start}-{len(content) - 1}/{len(content)}"
            return Reply(206 if request.start else 200, headers, content[request.start :])
        location = quote(f"/content/of/file/{commit}/{name}")
        if name.endswith(".safetensors"):
            headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(content)}
            location = f"http://127.0.0.1:{self.storage.server_port}{location}"
        return Reply(307, headers | {"Location": location}, b"Redirecting")

    def describe(self, view: str, revision: str) -> Reply:
        if revision not in self.refs:
            return Reply(404, {}, json.dumps({"error": f"Invalid rev id: {revision}"}).encode())
        files = self.commits[self.refs[revision]]
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
            for name, data in files.items()
        ]
        info = {"id": MODEL, "sha": self.refs[revision], "siblings": [{"rfilename": name} for name in files]}
        return Reply(200, {}, json.dumps(tree if view == "tree" else info).encode())


def is_download(request: Request, name: str = "") -> bool:
    return request.method == "GET" and request.path.startswith("/content/") and request.path.endswith(name)
