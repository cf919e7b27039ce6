"""A reply depends only on its request, its seed and the weights."""

import pytest

from support.families import VISION_FAMILIES
from support.media import draw_frames, write_frames, write_picture

ALONE = ["--max-num-seqs", 1, "--no-enable-prefix-caching", "--threads", 1, "--max-num-batched-tokens", 4096]
SMALL = ["--min-pixels", 1024]
SETTINGS = [
    ["--threads", 2],
    ["--threads", 3, "--max-num-batched-tokens", 1],
    ["--max-num-batched-tokens", 7],
    ["--max-num-batched-tokens", 32, "--max-num-seqs", 3],
]


def text(words):
    return {"type": "text", "text": words}


def image(path):
    return {"type": "image", "image": path}


def ask(*content, **fields):
    return {
        "messages": [{"role": "user", "content": list(content)}],
        "max_tokens": 8,
        "temperature": 0.6,
        "seed": 5,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 2,
        "return_token_ids": True,
        **fields,
    }


def bits(replies):
    return [(reply["choices"], reply.get("prompt_logprobs")) for reply in replies]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    return [write_picture(folder / f"{variant}.png", 290, 170, variant) for variant in range(2)]


@pytest.fixture(scope="module")
def mixed(pictures, tmp_path_factory):
    frames = write_frames(tmp_path_factory.mktemp("frames"), draw_frames(96, 64, 5))
    return [
        ask(text("Before"), image(pictures[0]), text("after. " * 15), prompt_logprobs=1),
        ask(text("Only text, after a picture."), n=3),
        ask({"type": "video", "video": frames, "fps": 2}, image(pictures[1]), text("And these?")),
        ask(text("Before"), image(pictures[0]), text("again."), n=2),
    ]


@pytest.mark.parametrize(
    ("family", "precision"),
    [(family, "--dtype=auto") for family in VISION_FAMILIES]
    + [("qwen3_vl", "--dtype=float32"), ("qwen3_vl_moe", "--quant=q4")],
)
def test_threads_chunks_and_batch_mates_change_no_bit(qvl, checkpoint, mixed, family, precision):
    def run(flags):
        return bits(qvl.batch(checkpoint(family), mixed, precision, *SMALL, *flags))

    alone = run(ALONE)
    for flags in SETTINGS:
        assert run(flags) == alone, flags


@pytest.mark.parametrize("precision", ["--dtype=auto", "--dtype=float32", "--quant=q8"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_scoring_gives_the_bits_of_decoding(qvl, checkpoint, pictures, family, precision):
    flags = [precision, *SMALL]
    # The replies cross from the first block of attention keys into the second.
    request = ask(image(pictures[0]), text("Go on."), n=3, max_tokens=90)
    [sampled] = qvl.batch(checkpoint(family), [request], *flags)
    prompt = sampled["prompt_token_ids"]
    assert len(prompt) < 128 < len(prompt) + 90
    scoring = [
        {
            "prompt_token_ids": prompt + choice["token_ids"],
            "images": [pictures[0]],
            "max_tokens": 0,
            "prompt_logprobs": 0,
        }
        for choice in sampled["choices"]
    ]
    for choice, scored in zip(
        sampled["choices"], qvl.batch(checkpoint(family), scoring, *flags), strict=True
    ):
        rows = zip(scored["prompt_logprobs"][len(prompt) :], choice["token_ids"], strict=True)
        assert [row[str(token)]["logprob"] for row, token in rows] == [
            entry["logprob"] for entry in choice["logprobs"]["content"]
        ]


def test_caches_follow_pixels_and_may_end_inside_a_picture(qvl, checkpoint, pictures):
    requests = [
        ask(image(pictures[0]), text("What?")),
        ask(image(pictures[1]), text("What?")),
        ask(image(pictures[0]), text("What?"), mm_processor_kwargs={"max_pixels": 40000}),
        ask(image(pictures[0]), text("Why?")),
    ]
    cold = qvl.batch(checkpoint("qwen3_vl"), requests, *SMALL, *ALONE)
    warm = qvl.batch(checkpoint("qwen3_vl"), requests, *SMALL, "--max-num-seqs", 1)
    assert bits(warm) == bits(cold)
    assert len({str(reply["choices"]) for reply in warm}) == 4
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in warm]
    assert cached == [0, 0, 0, 32]
    assert warm[3]["prompt_token_ids"][31] == warm[3]["prompt_token_ids"][32]  # both are image pads
