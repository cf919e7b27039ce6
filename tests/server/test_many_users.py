"""Requests that share a server do not disturb each other."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from PIL import Image
from server_support import ask, endless, image_part, picture

from support import adapters
from support.serving import CHAT, read_answer, serving, wait_until

PAGE_TOKENS = 32


def kv_flags(qvl, model, tokens):
    plan = json.loads(qvl("inspect", "-m", model, "--json").stdout)["plan"]
    return "--kv-cache-memory-bytes", plan["kv_bytes"] // plan["kv_tokens"] * tokens


def test_32_mixed_requests_get_the_bits_that_each_gets_alone_on_a_fresh_server(qvl, model, video, tmp_path):
    targets = {
        "decoder": adapters.DECODER_LINEARS,
        "tower": adapters.TOWER_BLOCKS,
        "all": adapters.EVERYTHING,
    }
    folders = {
        name: adapters.write_adapter(tmp_path / name, model, targets=targets[name]) for name in targets
    }
    flags = [
        model,
        "--served-model-name",
        "tiny",
        "--lora-modules",
        *(f"{n}={f}" for n, f in folders.items()),
    ]
    # Five kinds of prompt by four models, so that the same media meet different adapters.
    media = [
        [],
        [picture(160, 96)],
        [video],
        [picture(64, 128, 1), "and", picture(160, 96)],
        ["the light " * 40],
    ]
    sampling = {"max_tokens": 48, "ignore_eos": True, "logprobs": True, "top_logprobs": 2, "temperature": 1}
    requests = [
        ask(
            *media[i % 5],
            f"what is {i}?",
            model=["tiny", *folders][i % 4],
            seed=i,
            n=1 + (i % 7 == 0),
            **sampling,
        )
        for i in range(32)
    ]

    crowded = [*kv_flags(qvl, model, 640), "--max-num-batched-tokens", 48]
    with serving(qvl, *flags, *crowded) as server, ThreadPoolExecutor(32) as pool:
        together = list(pool.map(server.chat, requests))
        assert server.metric("vllm:num_preemptions_total") > 0
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)

    def alone(request):
        with serving(qvl, *flags, "--threads", 1) as fresh:
            return fresh.chat(request)

    with ThreadPoolExecutor(2) as pool:
        for reply, expected in zip(together, pool.map(alone, requests), strict=True):
            assert reply["choices"] == expected["choices"]


def test_five_turns_about_a_picture_encode_it_once_and_compute_only_what_is_new(serve):
    server = serve()
    letters = {"structured_outputs": {"regex": "[xyz]{20}"}}  # these tokenize as they were sampled
    request, known = ask(picture(320, 256), "what is this?", max_tokens=20, **letters), 0
    for _ in range(5):
        reply = server.chat(request)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= known // PAGE_TOKENS * PAGE_TOKENS
        known = reply["usage"]["total_tokens"] - 1  # the last token was never fed back
        request["messages"] += [
            {"role": "assistant", "content": reply["choices"][0]["message"]["content"]},
            {"role": "user", "content": "and the colour?"},
        ]
    assert server.metric("qvl:tower_runs_total") == 1


def test_samples_share_one_prompts_pages(serve, qvl, model):
    server = serve("--no-enable-prefix-caching", *kv_flags(qvl, model, 32768))
    request = {"prompt_token_ids": [40] * 1000, "n": 8, "ignore_eos": True}
    with closing(server.send(CHAT, request)):
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 32)
        held = server.metric("vllm:kv_cache_usage_perc") * 32768
        assert held < 1000 + server.metric("vllm:generation_tokens_total") + 10 * PAGE_TOKENS


def test_a_stream_moves_while_a_large_picture_is_encoded(serve):
    server = serve("--max-pixels", 2048 * 2048, "--max-num-batched-tokens", 16)
    with closing(server.send(CHAT, endless())):
        server.wait_for_requests(running=1)
        with closing(server.send(CHAT, ask(image_part(Image.new("RGB", (2048, 2048)))))):
            wait_until(lambda: server.metric("qvl:tower_queries_total") == 1)
            generated = server.metric("vllm:generation_tokens_total")
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated + 3)
            assert server.metric("qvl:tower_runs_total") == 0


def resident_bytes(server):
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_thousands_of_pictures_with_a_tenth_cancelled_leave_memory_flat(serve, qvl, model, build_dir):
    is_sanitized = "QVL_SANITIZE:BOOL=ON" in (build_dir / "CMakeCache.txt").read_text()
    count = 200 if is_sanitized else 10_000  # there, the leak check at exit stands in for the measurement
    server = serve("--min-pixels", 1024, "--threads", 1, *kv_flags(qvl, model, 2048))

    def send_all(serials):
        with closing(server.connect()) as connection:
            for serial in serials:
                image = image_part(Image.new("RGB", (32, 32), (serial % 256, serial // 256, 0)))
                if serial % 10 == 0:
                    with closing(server.send(CHAT, endless(image, stream=True))) as leaving:
                        leaving.getresponse().close()
                else:
                    assert read_answer(
                        server.send(CHAT, ask(image, max_tokens=1), connection=connection)
                    ).json

    def memory_after(start, stop):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(send_all, (range(start + i, stop, 4) for i in range(4))))
        server.wait_for_requests(running=0)
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        return resident_bytes(server)

    warm, last = memory_after(0, count // 2), memory_after(count // 2, count)
    assert server.metric("qvl:tower_runs_total") >= 0.9 * count
    assert is_sanitized or last - warm < 2**20  # 200 bytes a request


def test_16_videos_being_decoded_hold_up_neither_a_stream_nor_other_requests(serve, gate, video):
    server = serve(env=gate.env)
    with closing(server.send(CHAT, endless(stream=True))) as talking:
        stream = talking.getresponse()
        url = video["video_url"]["url"]
        forms = [ask(video), ask({"type": "video", "url": url}), ask(videos=[url])]
        videos = [server.send(CHAT, forms[i % 3] | {"seed": i}) for i in range(16)]
        wait_until(gate.nicenesses)
        # No video can finish yet. The stream goes on, and so does a request that only speaks of one.
        generated = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated + 50)
        assert stream.readline().startswith(b"data: {")
        assert server.chat(ask('"video_url": {"url"'))["media"] == []
        assert server.chat(ask(videos=[], video=None, user="nobody"))["media"] == []
        assert server.chat(ask(picture()))["media"]
        assert b"[DONE]" in server.call(CHAT, ask(stream=True, max_tokens=50)).content
        stream.close()
    gate.open()
    for connection in videos:
        with closing(connection):
            assert read_answer(connection).json["media"]
    assert set(gate.nicenesses()) == {min(os.nice(0) + 10, 19)}
