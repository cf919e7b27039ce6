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
        self.server.seen.append(self.path)
        status, headers = {
            "/picture": (200, {"Content-Type": "text/plain"}),
            "/moved": (302, {"Location": "/picture"}),
            "/renamed": (302, {"Location": f"http://localhost:{self.server.server_port}/picture"}),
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
def seen():
    """The paths that the server has been asked for."""
    return []


@pytest.fixture
def host(media, monkeypatch, seen):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.picture = media.save(PNG)
        server.seen = seen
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


def test_loopback_is_refused_however_it_is_spelt_and_through_a_proxy(media, host, seen, monkeypatch):
    monkeypatch.setenv("ONLY_PUBLIC", "1")
    port = host.split(":")[1]
    names = ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"]
    for result in media.decode_all(f"http://{name}:{port}/picture" for name in names):
        assert "loopback, private or reserved address" in result.error
    assert seen == []


def test_no_proxy_is_used_while_addresses_are_checked(media, host, seen, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"unknown://{host}")  # any use of it is an error of its own
    assert "proxy" in media.decode(f"http://{host}/picture").error
    monkeypatch.setenv("ONLY_PUBLIC", "1")
    assert "reserved address" in media.decode(f"http://{host}/picture").error
    assert seen == []


def test_listed_hosts_may_be_private_and_redirects_stay_among_them(media, host, seen, monkeypatch):
    monkeypatch.setenv("ONLY_PUBLIC", "1")
    monkeypatch.setenv("ONLY_HOSTS", "127.0.0.1")
    other = host.replace("127.0.0.1", "localhost")
    for url in (f"http://{other}/picture", f"http://127.0.0.1@{other}/picture", f"http://{host}/renamed"):
        assert "not among --allowed-media-domains" in media.decode(url).error
    assert seen == ["/renamed"]
    assert_array_equal(media.decode(f"http://{host}/moved").image, noise())
    monkeypatch.setenv("ONLY_HOSTS", "127.0.0.1,localhost")
    assert_array_equal(media.decode(f"http://{host}/renamed").image, noise())


def test_files_are_confined_and_nothing_is_told_of_those_outside(media, monkeypatch):
    inside, outside, alias = media.folder / "in", media.folder / "in-not", media.folder / "links" / "alias"
    for folder in (inside / "sub", outside, alias.parent):
        folder.mkdir(parents=True)
    for folder in (inside, outside):
        (folder / "a.png").write_bytes(PNG)
    links = {"near": "a.png", "far": inside / "a.png", "out": outside, "dangling": outside / "absent"}
    for name, target in links.items():
        (inside / name).symlink_to(target)
    alias.symlink_to(inside)
    monkeypatch.setenv("ONLY_FOLDER", f"{alias}/")

    allowed = ["a.png", "near", "far", "sub/../a.png", "../in/a.png", alias / "a.png", inside / "a.png"]
    for result in media.decode_all([*allowed, (inside / "a.png").as_uri()]):
        assert_array_equal(result.image, noise())
    refused = ["absent", "dangling", "..", "out/a.png", "out/absent", "../in-not/a.png", outside / "a.png"]
    refused += [
        f"{outside}/../in/a.png",
        f"{outside}-absent/../in/a.png",
        f"file://{inside}/%2e%2e/in-not/a.png",
    ]
    causes = {result.error.split(": ")[-1] for result in media.decode_all(refused)}
    assert causes == {"there is no such file within --allowed-local-media-path"}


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
