"""Completions, tokenize and detokenize."""

import json

import pytest
from openai.types import Completion
from tokenizers import Tokenizer, processors

from support.checkpoints import write_checkpoint
from support.library import Library
from support.media import draw_frames, write_frames, write_picture
from support.vocabulary import EMBEDDING_ROWS, TOKEN_IDS

PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
SAMPLED = {"seed": 4, "max_tokens": 5, "ignore_eos": True, "return_token_ids": True, "logprobs": 2}


@pytest.fixture(scope="module")
def library(build_dir, checkpoint):
    return Library(build_dir, checkpoint("qwen3_vl"))


@pytest.fixture(scope="module")
def tokenizer(library):
    return Tokenizer.from_file(str(library.model / "tokenizer.json"))


def unnumbered(*replies):
    return [choice | {"index": None} for reply in replies for choice in reply["choices"]]


def test_a_completion_is_openais_and_16_tokens_long(library, tokenizer):
    ask = {"prompt": "the red light", "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    reply, unbounded = library.using("max_model_len", 64).each("complete", ask, ask | {"max_tokens": None})
    parsed = Completion.model_validate(reply, strict=True)
    [choice] = reply["choices"]
    assert (parsed.usage.completion_tokens, parsed.choices[0].finish_reason) == (16, "length")
    assert choice["prompt_token_ids"] == tokenizer.encode(ask["prompt"]).ids
    assert choice["text"] == tokenizer.decode(choice["token_ids"])
    lists = choice["logprobs"]
    assert [list(top.values()) for top in lists["top_logprobs"]] == [
        [value] for value in lists["token_logprobs"]
    ]
    assert unbounded["usage"]["total_tokens"] == 64


def test_a_batch_gives_each_prompt_what_it_gets_alone(library, tokenizer, tmp_path):
    first, second = (write_picture(tmp_path / f"{i}.png", 256, 256 + 64 * i, i) for i in range(2))
    frames = write_frames(tmp_path / "clip", draw_frames(4, 64, 64))
    prompts = [f"{PICTURE}what", "the", PICTURE * 2, "<|vision_start|><|video_pad|><|vision_end|>"]
    images, videos = [first, None, [second, first], []], [None, None, None, [frames]]
    ask = SAMPLED | {"n": 2}
    batch = ask | {"images": images, "videos": videos}
    as_text, as_ids, *alone = library.each(
        "complete",
        batch | {"prompt": prompts},
        batch | {"prompt": [tokenizer.encode(prompt).ids for prompt in prompts]},
        *(
            ask | {"prompt": p, "images": i, "videos": v}
            for p, i, v in zip(prompts, images, videos, strict=True)
        ),
    )
    assert [choice["index"] for choice in as_text["choices"]] == list(range(8))
    assert unnumbered(as_text) == unnumbered(as_ids) == unnumbered(*alone)
    assert as_text["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)
    assert [item["prompt"] for item in as_text["media"]] == [0, 2, 2, 3]


def test_a_repeated_prompt_gets_different_replies_without_a_seed(library):
    ask = SAMPLED | {"prompt": [[5, 6]] * 4, "seed": None, "temperature": 5, "max_tokens": 20}
    [reply] = library.each("complete", ask)
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 4


def test_a_completion_of_a_chats_prompt_is_that_chats_reply(library, tmp_path):
    media = {"images": [write_picture(tmp_path / "a.png", 320, 256)]}
    chat = media | {"messages": [{"role": "user", "content": "<image>what?"}]}
    reply, counted = library(("chat", SAMPLED | chat | {"logprobs": True}), ("tokenize", chat))
    assert counted["tokens"] == reply["prompt_token_ids"]
    text = f"<|im_start|>user\n{PICTURE}what?<|im_end|>\n<|im_start|>assistant\n"
    completion, recounted = library(
        ("complete", SAMPLED | media | {"prompt": counted["tokens"]}), ("tokenize", media | {"prompt": text})
    )
    assert recounted == counted
    assert completion["choices"][0]["logprobs"]["token_logprobs"] == [
        token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]
    ]


def test_echo_scores_the_prompt(library):
    ask = {"prompt": "the é light", "echo": True, "max_tokens": 0}
    scored, bare, named = library.each(
        "complete",
        ask | {"logprobs": 1, "prompt_logprobs": 3},
        ask | {"prompt": [TOKEN_IDS["red"], TOKEN_IDS["<|im_end|>"]], "n": 2},
        ask | {"prompt": [5, 6], "logprobs": 0, "return_tokens_as_token_ids": True},
    )
    [choice] = scored["choices"]
    lists = choice["logprobs"]
    assert (choice["text"], lists["tokens"]) == ("the é light", ["the", " ", "\ufffd", "\ufffd", " light"])
    assert lists["text_offset"] == [0, 3, 4, 5, 5]
    assert lists["token_logprobs"][0] is lists["top_logprobs"][0] is choice["prompt_logprobs"][0] is None
    assert lists["token_logprobs"][4] == choice["prompt_logprobs"][4][str(TOKEN_IDS["Ġlight"])]["logprob"]
    assert max(map(len, lists["top_logprobs"][1:])) == 2 < min(map(len, choice["prompt_logprobs"][1:]))
    assert [(c["text"], c["logprobs"], "prompt_logprobs" in c) for c in bare["choices"]] == [
        ("red<|im_end|>", None, False)
    ] * 2
    assert named["choices"][0]["logprobs"]["tokens"] == ["token_id:5", "token_id:6"]


def test_a_stream_adds_up_to_the_completion(library):
    ask = SAMPLED | {"prompt": ["the red", "a"], "n": 2, "echo": True, "max_tokens": 60, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    [[*chunks, usage, reply]] = library.events(("complete", ask | {"stream_options": options}))
    assert (usage["choices"], usage["usage"]) == ([], reply["usage"])
    assert all(
        chunk["object"] == "text_completion" and chunk["usage"]["prompt_tokens"] == 3 for chunk in chunks
    )
    for whole in reply["choices"]:
        pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == whole["index"]]
        assert "".join(piece["text"] for piece in pieces) == whole["text"]
        for name, values in whole["logprobs"].items():
            assert [value for piece in pieces for value in piece["logprobs"][name]] == values
        assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_a_bad_completion_is_refused_whole(library):
    cases = [
        ({"prompt": None}, "prompt must be a string or a list"),
        ({"prompt": ["a", ""]}, "prompt 1: prompt must be"),
        ({"prompt": [[5], [EMBEDDING_ROWS]]}, "prompt 1: prompt[0]: expected an id"),
        ({"prompt": [[5], [5] * 64]}, "prompt 1: the prompt has 64 tokens"),
        ({"prompt": PICTURE}, "no image is left for this pad"),
        ({"prompt": ["a", "b"], "images": ["a.png"]}, "an entry for each of the 2 prompts"),
        ({"prompt": ["a"] * 4097}, "the limit is 4096"),
        ({"prompt": ["a"] * 17, "n": 1024}, "the limit is 16384"),
        ({"logprobs": True}, "logprobs must be an integer"),
        ({"max_tokens": 0}, "prompt_logprobs or echo"),
        ({"suffix": "end"}, "suffix"),
        ({"messages": []}, "belongs to chat requests"),
    ]
    langchain = {
        "prompt": ["a"],
        "best_of": 1,
        "logit_bias": {},
        "seed": None,
        "logprobs": None,
        "user": "me",
    }
    *errors, fine = library.using("max_model_len", 64).each(
        "complete", *({"prompt": "a"} | fields for fields, _ in cases), langchain
    )
    for error, (_, words) in zip(errors, cases, strict=True):
        assert words in error["error"]
    assert fine["choices"]


def test_tokenize_and_detokenize_agree_with_tokenizers(library, tokenizer):
    text = f"the <think>\0 ~\x7f\xa0¡\xad®€\n{PICTURE}" * 9
    expected = tokenizer.encode(text)
    counted, decoded, *errors = library.using("max_model_len", 64)(
        ("tokenize", {"prompt": text, "return_token_strs": True, "add_special_tokens": True}),
        ("detokenize", {"tokens": expected.ids}),
        ("detokenize", {"tokens": [EMBEDDING_ROWS]}),
        ("tokenize", {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}),
        ("tokenize", {"prompt": "a", "model": "other"}),
    )
    assert counted == {
        "count": len(expected.ids),
        "max_model_len": 64,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert decoded == {"prompt": text}
    assert [error["status"] for error in errors] == ["invalid", "invalid", "not_found"]


@pytest.mark.parametrize("files", ["tokenizer.json", "vocab.json"])
def test_only_a_bare_text_gets_the_post_processors_tokens(build_dir, tmp_path, files):
    model = write_checkpoint(tmp_path, "llama")
    reference = Tokenizer.from_file(str(model / "tokenizer.json"))
    bos, eos = "<|endoftext|>", "<|im_end|>"
    template = processors.TemplateProcessing(
        f"{bos} $A {eos}", special_tokens=[(token, TOKEN_IDS[token]) for token in (bos, eos)]
    )
    reference.post_processor = processors.Sequence([processors.ByteLevel(), template])
    reference.save(str(model / "tokenizer.json"))
    if files == "vocab.json":
        (model / "tokenizer.json").unlink()
        reference.model.save(str(model))
        config = model / "tokenizer_config.json"
        wishes = {"bos_token": bos, "eos_token": eos, "add_bos_token": True, "add_eos_token": True}
        wishes["tokenizer_class"] = "Qwen2Tokenizer"
        config.write_text(json.dumps(json.loads(config.read_text()) | wishes))
    framed, bare = (reference.encode("the light", add_special_tokens=add).ids for add in (True, False))
    asks = [{"prompt": "the light"}, {"prompt": "the light", "add_special_tokens": False}]
    chat = {"messages": [{"role": "user", "content": "a"}]}

    library = Library(build_dir, model)
    replies = library.each("complete", *(SAMPLED | ask for ask in [*asks, {"prompt": bare}]))
    *counts, turn, refusal = library.each("tokenize", *asks, chat, chat | {"add_special_tokens": True})

    assert [reply["choices"][0]["prompt_token_ids"] for reply in replies] == [framed, bare, bare]
    assert [count["tokens"] for count in counts] == [framed, bare]
    assert TOKEN_IDS[bos] not in turn["tokens"]
    assert "add_special_tokens" in refusal["error"]
