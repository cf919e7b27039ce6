"""References that are URLs. The only server is this file's own, on loopback."""

import base64
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from media_support import encode, noise
from numpy.testing import assert_array_equal

PNG = encode(noise(), "PNG")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = {
            "/picture": (200, {"Content-Type": "text/plain"}),
            "/moved": (302, {"Location": "/picture"}),
            "/loop": (302, {"Location": "/loop"}),
            "/to-file": (302, {"Location": self.server.picture.as_uri()}),
            "/short": (200, {"Content-Length": len(PNG) + 1}),
            "/huge": (200, {"Content-Length": 2**31}),
        }.get(self.path, (404, {}))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if status == 200 and self.path != "/huge":
            self.wfile.write(PNG)

    def log_message(self, *args):
        pass


@pytest.fixture
def host(media, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.picture = media.save(PNG)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_downloads_follow_redirects(media, host):
    for result in media.decode_all([f"http://{host}/picture", f"HTTP://{host}/moved"]):
        assert_array_equal(result.image, noise())


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent", "404"),
        ("loop", "redirects"),
        ("to-file", '"file"'),
        ("short", "1 bytes"),
        ("huge", "limit"),
    ],
)
def test_a_failed_download_names_the_url_and_the_cause(media, host, path, cause):
    error = media.decode(f"http://{host}/{path}").error
    assert error.startswith(f"http://{host}/{path}: ")
    assert cause in error


def test_messages_leave_out_passwords_and_queries(media, host):
    error = media.decode(f"http://user:secret@{host}/absent?signature=secret").error
    assert error.startswith(f"http://{host}/absent: ")
    assert "secret" not in error


def test_data_urls_as_people_write_them(media):
    payloads = [
        base64.b64encode(PNG),
        base64.encodebytes(PNG).replace(b"\n", b"\r\n"),
        base64.urlsafe_b64encode(PNG).rstrip(b"="),
    ]
    types = ["image/png", "image/jpeg", "", "application/octet-stream;name=a.bin"]
    urls = [f"data:{kind};base64,{payload.decode()}" for kind in types for payload in payloads]
    for result in media.decode_all(urls):
        assert_array_equal(result.image, noise())


def test_a_bad_data_url_gets_a_short_message(media):
    text = base64.b64encode(PNG).decode()
    tails = [f";base64,{text[:99]}!{text[99:]}", f",{text}", f";base64,{text[:2000]}", ";base64,"]
    causes = ["invalid at character 100", "must have the form", "the PNG is truncated", "empty"]
    for result, cause in zip(
        media.decode_all(f"data:image/png{tail}" for tail in tails), causes, strict=True
    ):
        assert result.error.startswith("data:image/png,...: ")
        assert cause in result.error
        assert len(result.error) < 120


def test_file_urls(media):
    path = media.folder / "été 100%.png"
    path.write_bytes(PNG)
    url = path.as_uri()
    for result in media.decode_all([path, url, url.replace("//", "//localhost"), url.replace("//", "")]):
        assert_array_equal(result.image, noise())


def test_what_is_not_a_file_is_refused(media):
    os.mkfifo(media.folder / "pipe")
    absent, folder, pipe = media.decode_all([media.folder / "absent", media.folder, media.folder / "pipe"])
    assert "absent: cannot open: No such file" in absent.error
    assert "is a folder" in folder.error
    assert "is a pipe" in pipe.error
