"""Callers who leave, adapters that come and go, and the server's own end."""

import signal
from contextlib import closing

import openai
import pytest
from server_support import ask, client_of, endless

from support.adapters import write_adapter
from support.serving import CHAT, PATIENCE_S, read_answer, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_a_request_that_waits_decodes_or_is_in_prefill(serve, stream):
    server = serve("--max-num-seqs", 1, "--max-num-batched-tokens", 1)
    with closing(server.send(CHAT, endless(stream=stream))):
        server.wait_for_requests(running=1)
        with closing(server.send(CHAT, endless(stream=stream))):
            server.wait_for_requests(running=1, waiting=1)
        server.wait_for_requests(running=1)
    server.wait_for_requests(running=0)
    generated = server.metric("vllm:generation_tokens_total")
    assert generated < 32000

    with closing(server.send(CHAT, ask("z" * 32000, stream=stream))):
        server.wait_for_requests(running=1)
    server.wait_for_requests(running=0)
    assert server.metric("vllm:generation_tokens_total") == generated
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_a_disconnect_frees_a_request_whose_media_waits_or_is_being_decoded(serve, gate, video):
    server = serve(env=gate.env)
    connections = [server.send(CHAT, endless(video)) for _ in range(6)]
    wait_until(lambda: len(gate.nicenesses()) == 2)
    for connection in connections:
        connection.close()
    server.chat(ask())  # by now, the server has seen them go
    gate.open()
    server.chat(ask(video))
    server.wait_for_requests(running=0)
    assert len(gate.nicenesses()) == 3
    assert server.metric("vllm:generation_tokens_total") < 32000


def test_sigterm_refuses_new_work_and_finishes_the_rest(serve, gate, video):
    server = serve(env=gate.env)
    with closing(server.send(CHAT, ask(video))) as running, closing(server.send("/health")) as kept_alive:
        assert read_answer(kept_alive).status == 200
        wait_until(gate.nicenesses)
        server.process.terminate()
        wait_until(lambda: server.call("/health").status == 503)
        assert server.call(CHAT, ask()).refusal == (503, "shutting_down")
        assert server.call("/metrics").status == 200
        gate.open()
        assert read_answer(running).json["usage"]["completion_tokens"] > 0
        assert server.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("deadline_s", "signals"), [(0, [signal.SIGTERM]), (999, [signal.SIGTERM, signal.SIGINT])]
)
def test_the_deadline_or_a_second_signal_ends_requests_with_an_error(serve, deadline_s, signals):
    server = serve("--shutdown-timeout", deadline_s)
    with closing(server.send(CHAT, endless())) as plain, client_of(server) as client:
        stream = client.chat.completions.create(**ask(), stream=True, extra_body=endless())
        server.wait_for_requests(running=2)
        for number in signals:
            server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert read_answer(plain).refusal == (503, "shutting_down")
    assert server.process.wait(PATIENCE_S) == 1
    assert "2 requests unfinished" in server.log.read_text()


def test_a_stuck_decoder_does_not_hold_up_the_exit(serve, gate, video):
    server = serve("--shutdown-timeout", 0, env=gate.env)
    with closing(server.send(CHAT, ask(video))) as stuck:
        wait_until(gate.nicenesses)
        server.process.terminate()
        assert read_answer(stuck).refusal == (503, "shutting_down")
    assert server.process.wait(PATIENCE_S) == 1


def test_adapters_come_and_go_while_a_request_keeps_its_own(serve, model, tmp_path):
    first, second = (write_adapter(tmp_path / str(seed), model, seed=seed) for seed in (1, 2))
    flags = ("--enable-lora", "--lora-modules", f"first={first}", f"second={second}", "--max-lora-rank", 64)
    server = serve("--admin", "--max-num-seqs", 1, "--uvicorn-log-level", "warning", *flags)

    def choices(name):
        return server.chat(ask(model=name, logprobs=True))["choices"]

    def names():
        return [entry["id"] for entry in server.call("/v1/models").json["data"]]

    of_first, of_second = choices("first"), choices("second")
    assert of_first != of_second
    with closing(server.send(CHAT, endless())):
        server.wait_for_requests(running=1)
        assert server.call(LOAD, {"lora_name": "new", "lora_path": first}).status == 200
        waiting = server.send(CHAT, ask(model="new", logprobs=True))
        server.wait_for_requests(running=1, waiting=1)
        assert server.call(LOAD, {"lora_name": "new", "lora_path": second}).status == 400
        assert (
            server.call(LOAD, {"lora_name": "new", "lora_path": second, "load_inplace": True}).status == 200
        )
        assert server.call(UNLOAD, {"lora_name": "first"}).status == 200
    with closing(waiting):
        assert read_answer(waiting).json["choices"] == of_first
    assert choices("new") == of_second

    assert server.call(CHAT, ask(model="first")).status == 404
    assert server.call(UNLOAD, {"lora_name": "first"}).status == 404
    assert server.call(LOAD, {"lora_name": "bad", "lora_path": model}).status in (400, 404)
    assert server.call(LOAD, {"lora_name": "bad"}).status == server.call(UNLOAD, b"[").status == 400
    assert sorted(names()) == ["new", "second", "tiny"]


def test_a_stream_that_waits_its_turn_shows_signs_of_life(serve):
    server = serve("--max-num-seqs", 1, "--idle-timeout", 1, "--threads", 1)
    with closing(server.send(CHAT, endless(n=8))) as running:
        server.wait_for_requests(running=1)
        with closing(server.send(CHAT, ask(stream=True))) as waiting:
            stream = waiting.getresponse()
            assert [stream.readline() for _ in range(6)] == [b": waiting\n", b"\n"] * 3
            running.close()
            assert stream.read().endswith(b"data: [DONE]\n\n")
