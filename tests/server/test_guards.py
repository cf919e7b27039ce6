"""What a server refuses. Every address here is this test's own server."""

import json
import socket
from contextlib import closing

import pytest
from server_support import ask, endless, media_part, picture

from support.media import write_picture
from support.serving import CHAT, NO_KEY, PATIENCE_S, read_answer, wait_until
from support.sources import ROOT

ELSEWHERE = "https://elsewhere.example"  # only ever a header


def test_the_page_is_the_folder_and_may_load_nothing_from_elsewhere(server):
    folder = ROOT / "src/server/page"
    for path, file in [("/", folder / "index.html"), *((f"/{file.name}", file) for file in folder.iterdir())]:
        answer = server.call(path)
        assert answer.content == file.read_bytes()
        assert answer.headers["Content-Type"] != "application/octet-stream"
    sources = {
        word for rule in answer.headers["Content-Security-Policy"].split(";") for word in rule.split()[1:]
    }
    assert sources == {"'self'", "'none'", "data:", "blob:"}


def test_wrong_calls_get_their_statuses_and_leave_the_connection_open(server):
    calls = [
        ("/../CMakeLists.txt", None, (404, "not_found")),
        ("/%ff", None, (404, "not_found")),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a"}, (404, "not_found")),
        (CHAT, None, (405, "wrong_method")),
        ("/health", {"padding": " " * 2**22}, (405, "wrong_method")),
        (CHAT, b"", (400, "invalid")),
        (CHAT, b"{\xff", (400, "invalid")),
        (CHAT, json.dumps(ask()).encode() + b"\0more", (400, "invalid")),
    ]
    with closing(server.connect()) as connection:
        for path, body, refusal in calls:
            assert read_answer(server.send(path, body, connection=connection)).refusal == refusal
            assert connection.sock


def test_nesting_and_values_are_limited_but_text_may_look_like_them(server):
    assert b"limit of 256 levels" in server.call(CHAT, b"[" * 257 + b"]" * 257).content
    assert b"limit of 2097152 values" in server.call(CHAT, b"[" + b"0," * 2**21 + b"0]").content
    body = json.dumps(ask('\\"' + "[" * 300)).encode()
    assert server.call(CHAT, (bytes([byte]) for byte in body)).status == 200


def test_it_listens_on_loopback_and_takes_its_port_before_the_model(server, qvl):
    assert "serving on http://127.0.0.1:" in server.log.read_text()
    assert "already in use" in qvl("serve", "./absent", "--port", server.port, status=1).stderr


def test_a_list_does_not_swallow_the_model(qvl):
    assert (
        "./absent"
        in qvl(
            "serve", "--port", 0, "--api-key", "a", "b", "./absent", status=1, env={"HF_HUB_OFFLINE": "1"}
        ).stderr
    )


@pytest.mark.parametrize("flags", [("--host", "0.0.0.0"), ("--allowed-origins", '["*"]')])
def test_admin_is_not_open_to_strangers_without_a_key(qvl, flags):
    done = qvl("serve", "./absent", "--port", 0, "--admin", *flags, status=2, env=NO_KEY)
    assert "--admin needs --api-key" in done.stderr


@pytest.mark.parametrize(
    ("flags", "env"), [(["--api-key", "a/b", "sesame"], {}), ([], {"QVL_API_KEY": "sesame"})]
)
def test_a_key_guards_all_but_health_metrics_and_the_page(serve, flags, env):
    server = serve("--admin", *flags, env=env)
    for wrong in ("", "Bearer ", "Bearer sesam", "Bearer sesamesesame", "Bearer Sesame", "Basic sesame"):
        assert server.call(CHAT, ask(), {"Authorization": wrong}).refusal == (401, "invalid_api_key")
    for path in ("/v1/completions", "/tokenize", "/detokenize", "/v1/load_lora_adapter"):
        assert server.call(path, {}).status == 401
    assert server.call("/v1/models").status == server.call("/v1/models/tiny").status == 401
    assert {server.call(path).status for path in ("/", "/health", "/metrics", "/version")} == {200}
    assert server.call(CHAT, ask(), {"Authorization": "bearer sesame", "Host": "proxy.example"}).status == 200


def test_a_page_from_elsewhere_cannot_drive_it(server):
    for origin in (ELSEWHERE, "null", "http://127.0.0.1", f"{server.url}.elsewhere.example"):
        for method in ("POST", "OPTIONS"):
            answer = server.call(CHAT, ask(), {"Origin": origin}, method)
            assert answer.refusal == (403, "origin_not_allowed")
            assert "Access-Control-Allow-Origin" not in answer.headers
    for host in (f"elsewhere.example:{server.port}", "127.0.0.1.elsewhere.example", "localhost.example"):
        assert server.call(CHAT, ask(), {"Host": host, "Origin": f"http://{host}"}).status == 403
        assert server.call("/v1/models", headers={"Host": host}).refusal == (403, "host_not_allowed")
    for kind in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", ""):
        assert server.call(CHAT, ask(), {"Content-Type": kind}).refusal == (415, "not_json")
    for host in (f"localhost:{server.port}", "[::1]:8000", "127.0.0.1", "a.localhost", "b.c.internal"):
        own = {"Host": host, "Origin": f"http://{host}", "Content-Type": "application/json; charset=utf-8"}
        assert server.call(CHAT, ask(), own).status == 200


def test_the_page_works_behind_a_proxy_that_rewrites_the_host(server):
    def status(site, **more):
        return server.call(CHAT, ask(), {"Origin": ELSEWHERE, "Sec-Fetch-Site": site, **more}).status

    assert [status(site) for site in ("same-origin", "same-site", "cross-site")] == [200, 403, 403]
    assert status("same-origin", Host="elsewhere.example") == 403


def test_origins_and_hosts_can_be_allowed(serve):
    server = serve("--allowed-origins", "https://a.example", ELSEWHERE, "--allowed-hosts", "proxy.example")
    asking = {"Origin": ELSEWHERE, "Access-Control-Request-Headers": "authorization"}
    consent = server.call(CHAT, headers=asking, method="OPTIONS")
    assert (consent.status, consent.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    for answer in (consent, server.call(CHAT, ask(stream=True), asking), server.call(CHAT, {}, asking)):
        assert answer.headers["Access-Control-Allow-Origin"] == ELSEWHERE
    assert server.call(CHAT, ask(), {"Origin": "https://b.example"}).status == 403
    assert server.call("/health", headers={"Host": "proxy.example:443"}).status == 200


def test_requests_reach_no_file_and_no_private_address_unless_allowed(server, serve, tmp_path):
    (tmp_path / "in").mkdir()
    inside, outside = (write_picture(tmp_path / name, 64, 64) for name in ("in/a.png", "b.png"))

    def show(target, url, path=CHAT):
        request = ask(media_part("image", url))
        return target.call(path, request if path == CHAT else {"messages": request["messages"]})

    for path in (CHAT, "/tokenize"):
        assert b"--allowed-local-media-path" in show(server, inside.as_uri(), path).content
        assert b"loopback, private or reserved" in show(server, server.url + "/version", path).content

    allowing = serve("--allowed-local-media-path", inside.parent, "--allowed-media-domains", "127.0.0.1")
    assert [show(allowing, file.as_uri()).status for file in (inside, outside)] == [200, 400]
    assert b"error: 404" in show(allowing, server.url + "/absent.png").content
    assert b"not among" in show(allowing, f"http://localhost:{server.port}/absent.png").content


def test_a_body_is_limited_by_its_length_or_as_it_comes(serve):
    server = serve("--max-body-bytes", 1000)
    body = json.dumps(ask()).encode().ljust(1000)
    assert server.call(CHAT, body).status == server.call(CHAT, iter([body])).status == 200
    assert server.call(CHAT, iter([body, b" "])).refusal == (413, "too_large")
    for length in (1001, 2**63):  # none of it is sent
        assert server.call(CHAT, b"", {"Content-Length": str(length)}).refusal == (413, "too_large")
    with pytest.raises(ConnectionError):
        server.call(CHAT, (body for _ in range(10**6)))


def test_buffered_bodies_are_limited_together(serve):
    server = serve("--max-body-bytes", 1000)
    unfinished = [server.send(CHAT, b" " * 999, {"Content-Length": "1000"}) for _ in range(4)]
    wait_until(lambda: server.call(CHAT, ask()).status == 503)
    for connection in unfinished:
        connection.close()
    wait_until(lambda: server.call(CHAT, ask()).status == 200)


def test_a_full_queue_refuses_at_once(serve):
    server = serve("--max-queued-requests", 2, "--max-num-seqs", 1)
    with closing(server.send(CHAT, endless())), closing(server.send(CHAT, endless(picture()))):
        server.wait_for_requests(running=1, waiting=1)
        answer = server.call(CHAT, ask())
        assert (answer.refusal, answer.headers["Retry-After"]) == ((503, "overloaded"), "1")
        assert server.call("/health").status == 200
    wait_until(lambda: server.call(CHAT, ask()).status == 200)


def test_connections_are_limited_and_idle_ones_closed(serve):
    server = serve("--max-connections", 2, "--idle-timeout", 1)
    with closing(server.send(CHAT, endless())):  # it waits for the engine, so it is not idle
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as idle:
            idle.sendall(b"GET /hea")
            assert server.call("/health").refusal == (503, "overloaded")
            assert idle.recv(1) == b""
        assert server.metric("vllm:num_requests_running") == 1
