"""On a GPU too, a reply depends only on its request, its seed and the weights."""

import re
from pathlib import Path

import pytest
from cuda_support import ALONE, SMALL_PICTURES, ask, batch_counting_replays, bits, chat_around_a_load

from adapters.adapter_support import serving as with_adapters
from parity.cases import text
from support import adapters as on
from support.adapters import write_adapter
from support.serving import serving
from support.vocabulary import TOKEN_IDS


@pytest.mark.parametrize(
    ("card", "family", "mode"),
    [
        ("gpu", "qwen3_vl_moe", "--dtype=auto"),
        ("gpu", "qwen3_vl", "--dtype=float32"),
        ("gpu", "qwen3_vl_moe", "--quant=q4"),
        ("ampere", "qwen2_5_vl", "--dtype=auto"),
    ],
    indirect=["card"],
)
def test_batch_mates_chunks_and_cache_hits_change_no_bit(card, checkpoint, pictures, video, family, mode):
    requests = [
        ask(text("Before"), pictures[0], text("after. " * 5), prompt_logprobs=1),
        ask(text("Only text, after a picture."), n=3),
        ask(video, pictures[1], text("And these?")),
        ask(text("Before"), pictures[0], text("after. " * 4), n=2),
    ]

    def run(*flags):
        return card.batch(checkpoint(family), requests, mode, *flags)

    alone = bits(run(*ALONE))
    assert bits(run()) == alone
    chunked = run("--max-num-batched-tokens", 13, "--max-num-seqs", 3)
    assert bits(chunked) == alone
    assert chunked[3]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_preemption_changes_no_bit(gpu, checkpoint):
    model = checkpoint("qwen3_vl_moe")
    request = ask(text("Go on."), n=4, max_tokens=20)
    plan = gpu.plan(model)
    three_pages = 3 * 32 * plan["kv_bytes"] // plan["kv_tokens"]
    with serving(gpu, model, "--device", "cuda", "--kv-cache-memory-bytes", three_pages) as server:
        cramped = server.chat(request)
        assert server.metric("vllm:num_preemptions_total") > 0
    assert bits([cramped]) == bits(gpu.batch(model, [request]))


@pytest.mark.parametrize(
    ("card", "family"), [("gpu", "qwen3_vl_moe"), ("ampere", "qwen3_vl")], indirect=["card"]
)
def test_scoring_gives_the_bits_of_sampling(card, checkpoint, pictures, family):
    content = pictures[0], text("Go on. " * 15)
    [sampled] = card.batch(checkpoint(family), [ask(*content, n=2, max_tokens=24)])
    prompt = sampled["prompt_token_ids"]
    assert len(prompt) < 128 < len(prompt) + 24  # the replies cross into another block of keys
    scoring = {"images": [pictures[0]["image"]], "max_tokens": 0, "prompt_logprobs": 0, **SMALL_PICTURES}
    requests = [scoring | {"prompt_token_ids": prompt + choice["token_ids"]} for choice in sampled["choices"]]

    for choice, scored in zip(sampled["choices"], card.batch(checkpoint(family), requests), strict=True):
        rows = zip(scored["prompt_logprobs"][len(prompt) :], choice["token_ids"], strict=True)
        sampled_logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert [row[str(token)]["logprob"] for row, token in rows] == sampled_logprobs


def test_padding_keeps_nothing_from_a_longer_batch(gpu, checkpoint, pictures):
    model = checkpoint("qwen3_vl_moe")
    # 11 and 9 rows are padded to one size.
    long = ask(pictures[0], text("Far along. " * 20), n=11)
    short = [ask(text("Hi."), n=9), ask(text("Ho."), n=3)]
    folder = Path(pictures[0]["image"]).parent
    with serving(gpu, model, "--device", "cuda", "--allowed-local-media-path", folder) as server:
        server.chat(long)
        after = [server.chat(request) for request in short]
    assert bits(after) == bits(gpu.batch(model, [request])[0] for request in short)


def test_an_image_runs_through_graphs_that_text_warmed_up(standin, checkpoint, pictures):
    model, steps = checkpoint("qwen3_vl"), 10
    warm_up, picture = (
        ask(text("Hello."), max_tokens=steps),
        ask(pictures[0], text("What?"), max_tokens=steps),
    )
    fresh, fresh_replays = batch_counting_replays(standin, model, [picture], *ALONE)
    _, warm_up_replays = batch_counting_replays(standin, model, [warm_up], *ALONE)
    (_, warm), replays = batch_counting_replays(standin, model, [warm_up, picture], *ALONE)

    assert bits([warm]) == bits(fresh)
    # A fresh engine launches some steps before it has graphs. The warm one replays the text's for them.
    assert 0 < fresh_replays < replays - warm_up_replays


def test_base_and_adapters_with_a_video_and_two_images_share_a_batch(
    gpu, checkpoint, pictures, video, tmp_path
):
    model = checkpoint("qwen3_vl_moe")
    adapters = with_adapters(
        a=write_adapter(tmp_path / "a", model, targets=on.EVERYTHING, seed=1),
        b=write_adapter(
            tmp_path / "b", model, targets=f"{on.TOWER_BLOCKS}|{on.DECODER_LINEARS}", rank=9, use_dora=True
        ),
    )
    requests = [
        ask(text("Say something.")),
        ask(video, text("What moves?"), model="a"),
        ask(pictures[0], text("or"), pictures[1], model="b"),
    ]
    assert bits(gpu.batch(model, requests, *adapters)) == bits(gpu.batch(model, requests, *adapters, *ALONE))


def test_an_adapter_loads_while_a_request_runs(gpu, checkpoint, tmp_path):
    model = checkpoint("qwen3_vl")
    adapter = write_adapter(tmp_path, model, targets=on.EVERYTHING)
    requests = [ask(text("Keep going."), max_tokens=40), ask(text("Hello."), model="late")]
    with serving(gpu, model, "--device", "cuda", "--admin") as server:
        replies = chat_around_a_load(server, requests, adapter)
    assert bits(replies) == bits(gpu.batch(model, requests, *with_adapters(late=adapter)))


def test_constraints_and_stop_strings_hold_while_the_host_runs_ahead(gpu, checkpoint):
    model = checkpoint("qwen3_vl")
    pattern = r"(red|blue) [0-9]{2}-[a-f]{3}"
    constrained = ask(text("Paint."), guided_regex=pattern, ignore_eos=False, max_tokens=20)
    letters = ask(text("Spell."), max_tokens=12, logit_bias={str(TOKEN_IDS[c]): 100 for c in "abcdefgh"})
    alone = gpu.batch(model, [constrained, letters], *ALONE)
    whole = alone[1]["choices"][0]["message"]["content"]
    stop = whole[4:7]

    *together, stopped = gpu.batch(model, [constrained, letters, letters | {"stop": stop}])

    assert bits(together) == bits(alone)
    assert re.fullmatch(pattern, together[0]["choices"][0]["message"]["content"])
    assert stopped["choices"][0]["message"]["content"] == whole[: whole.index(stop)]
    assert stopped["usage"]["completion_tokens"] == whole.index(stop) + len(stop)
