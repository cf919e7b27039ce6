"""The request and reply schema, through `qvl batch`."""

import json

import numpy as np
import pytest
from openai.types.chat import ChatCompletion

from support.media import write_picture
from support.vocabulary import EMBEDDING_ROWS, TOKEN_IDS, TOKENS

IM_END = TOKEN_IDS["<|im_end|>"]
ASK = {"messages": [{"role": "user", "content": "describe the light"}], "max_tokens": 6}


def scripted(*tokens, **fields):
    """A request whose reply is these distinct tokens: each is the likeliest until it has been used."""
    ids = [TOKEN_IDS[token] if isinstance(token, str) else token for token in tokens]
    return {
        "prompt_token_ids": [1, 2, 3],
        "logit_bias": {str(token): 100 - 19 * index for index, token in enumerate(ids)},
        "repetition_penalty": 100,
        "temperature": 0,
        "max_tokens": len(ids),
        "return_token_ids": True,
        **fields,
    }


def ending(reply):
    choice = reply["choices"][0]
    return choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]


def ids_of(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


def test_a_reply_is_openais_chat_completion(qvl, model, tmp_path):
    picture = write_picture(tmp_path / "a.png", 320, 256)
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": "what?"}]
    request = {
        "model": "mine",
        "messages": [{"role": "user", "content": content}],
        "n": 3,
        "max_tokens": 9,
        "max_completion_tokens": 4,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 2,
        "return_token_ids": True,
    }
    [reply] = qvl.batch(model, [request], "--served-model-name", "mine")

    parsed = ChatCompletion.model_validate(reply, strict=True)
    assert parsed.model == "mine"
    assert [(choice.index, choice.finish_reason) for choice in parsed.choices] == [
        (i, "length") for i in range(3)
    ]
    assert all(len(token.top_logprobs) == 2 for c in parsed.choices for token in c.logprobs.content)
    assert (parsed.usage.prompt_tokens, parsed.usage.completion_tokens) == (
        len(reply["prompt_token_ids"]),
        12,
    )
    assert reply["prompt_token_ids"].count(TOKEN_IDS["<|image_pad|>"]) == reply["media"][0]["tokens"] == 80
    assert reply["weight_version"]


def test_stop_strings_cut_exactly(qvl, model):
    words = ("red", "Ġgreen", "Ġblue", "Ġlight")
    cases = [
        ({}, ("red green blue light", "length", None), 4),
        ({"stop": "een bl"}, ("red gr", "stop", "een bl"), 3),
        ({"stop": ["light", "d green blue l"]}, ("re", "stop", "d green blue l"), 4),
        ({"stop": "red"}, ("", "stop", "red"), 1),
        ({"stop": "lighthouse"}, ("red green blue light", "length", None), 4),
        ({"stop": "gre", "include_stop_str_in_output": True}, ("red gre", "stop", "gre"), 2),
        ({"stop": "e", "min_tokens": 2}, ("red green blu", "stop", "e"), 3),
        ({"stop_token_ids": [TOKEN_IDS["Ġblue"]]}, ("red green", "stop", TOKEN_IDS["Ġblue"]), 3),
    ]
    replies = qvl.batch(model, [scripted(*words, **fields) for fields, _, _ in cases])
    assert [(ending(reply), len(ids_of(reply)[0])) for reply in replies] == [case[1:] for case in cases]


def test_end_of_turn_and_special_tokens(qvl, model):
    tokens = ("red", "<|box_start|>", "<|im_end|>", "Ġblue")
    plain, ignoring, raw, held = qvl.batch(
        model,
        [
            scripted(*tokens),
            scripted(*tokens, ignore_eos=True),
            scripted(*tokens, skip_special_tokens=False),
            scripted(*tokens, min_tokens=3),
        ],
    )
    assert ending(plain) == ("red", "stop", None)
    assert ids_of(plain)[0][-1] == IM_END
    assert ending(ignoring) == ("red blue", "length", None)
    assert ending(raw) == ("red<|box_start|>", "stop", None)
    assert ending(held) == ("red blue", "stop", None)


def test_the_tokenizers_eos_stops_a_reply_when_no_config_names_it(qvl, checkpoint):
    def forget_eos(draft):
        draft.files["generation_config.json"] = {"eos_token_id": TOKEN_IDS["<|endoftext|>"]}

    [reply] = qvl.batch(checkpoint("qwen3_vl", edit=forget_eos), [scripted("red", IM_END, "Ġblue")])
    assert ending(reply) == ("red", "stop", None)


def test_text_is_valid_utf8_and_bytes_are_exact(qvl, model):
    whole, cut, nul = qvl.batch(
        model, [scripted(*"€".encode(), logprobs=True), scripted(*"€".encode()[:2]), scripted(0, "red")]
    )
    assert ending(whole)[0] == "€"
    assert [token["bytes"] for token in whole["choices"][0]["logprobs"]["content"]] == [
        [0xE2],
        [0x82],
        [0xAC],
    ]
    assert ending(cut)[0] == "\ufffd"
    assert ending(nul)[0] == "\0red"


def test_scoring_a_reply_gives_the_float32s_that_decoding_gave(qvl, model):
    fields = {"seed": 1, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    [reply] = qvl.batch(model, [ASK | fields])
    [tokens], prompt = ids_of(reply), reply["prompt_token_ids"]
    request = {"prompt_token_ids": prompt + tokens, "max_tokens": 0, "prompt_logprobs": 1}
    done = qvl("batch", "-m", model, "-", stdin=json.dumps(request))
    scored = json.loads(done.stdout)

    assert ending(scored) == ("", "length", None)
    assert "truncated" not in done.stderr
    assert scored["prompt_logprobs"][0] is None
    positions = scored["prompt_logprobs"][len(prompt) :]
    logprobs = [position[str(token)]["logprob"] for position, token in zip(positions, tokens, strict=True)]
    assert logprobs == [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert all(value == float(f"{np.float32(value):.9g}") for value in logprobs)
    assert all(min(entry["rank"] for entry in position.values()) == 1 for position in positions)


def test_impossible_tokens_never_print_infinity(qvl, model):
    request = ASK | {"top_k": 1, "logprobs": True, "top_logprobs": 3, "max_tokens": 1}
    [reply] = qvl.batch(model, [request], "--logprobs-mode", "processed_logprobs")
    best, *others = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert best["logprob"] == 0
    assert all(other["logprob"] == -9999 for other in others)


def test_seeds_repeat_and_their_absence_does_not(qvl, model):
    ask = ASK | {"temperature": 5, "ignore_eos": True, "return_token_ids": True, "n": 2}
    replies = qvl.batch(model, [ask | {"seed": -7}, ask | {"seed": -7}, ask | {"seed": 2**63 - 1}, ask, ask])
    first, again, other, fresh, fresher = map(ids_of, replies)
    assert first == again
    assert first[0] != first[1]
    assert first != other
    assert fresh != fresher


def test_defaults_come_from_the_request_then_the_flags_then_the_checkpoint(qvl, checkpoint):
    def make_greedy(draft):
        draft.files["generation_config.json"] |= {"top_k": 1, "temperature": 5}

    model = checkpoint("qwen3_vl", edit=make_greedy)
    ask = {"messages": ASK["messages"], "ignore_eos": True, "return_token_ids": True}
    inherited, greedy, narrow, sampled = map(
        ids_of,
        qvl.batch(
            model,
            [ask, ask | {"temperature": 0}, ask | {"top_k": 0, "top_p": 0}, ask | {"top_k": -1, "seed": 3}],
            "--max-tokens=8",
        ),
    )
    assert inherited == greedy == narrow != sampled
    flagged, overridden = map(
        ids_of,
        qvl.batch(
            model, [ask, ask | {"top_k": 1, "max_tokens": 3}], "--max-tokens=8", "--top-k=0", "--seed=3"
        ),
    )
    assert flagged == sampled
    assert overridden == [greedy[0][:3]]


def test_harmless_fields_change_nothing(qvl, model):
    ask = ASK | {"temperature": 0, "return_token_ids": True}
    harmless = {
        "user": "me",
        "metadata": {"a": 1},
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "messages": [
            {"role": "user", "name": "me", "content": [{"text": "describe the light", "id": "lc_1"}]}
        ],
        "parallel_tool_calls": False,
        "prompt_cache_options": {"ttl": "30m"},
        "response_format": {"type": "text"},
        "tool_choice": "auto",
        "model": str(model),
        "n": 1.0,
        "stop": [],
        "seed": None,
        "structured_outputs": None,
    }
    plain, dressed = qvl.batch(model, [ask, ask | harmless])
    assert ids_of(plain) == ids_of(dressed)


def test_a_bad_field_is_named(qvl, model):
    cases = [
        ({"temperature": "hot"}, 'temperature must be a number from 0 to 100, not "hot"'),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1, not 1.5"),
        ({"n": 0}, "n must be an integer from 1"),
        ({"n": 10**9}, "n must be an integer from 1"),
        ({"max_tokens": 2.5}, "max_tokens must be an integer"),
        ({"max_tokens": 0}, "needs prompt_logprobs"),
        ({"min_tokens": 7}, "min_tokens (7) is more than max_tokens (6)"),
        ({"seed": 1e19}, "seed must be an integer"),
        ({"logprobs": 3}, "logprobs must be true or false"),
        ({"top_logprobs": 3}, 'top_logprobs needs "logprobs": true'),
        ({"stop": ""}, "stop must be a string"),
        ({"stop": [1]}, "stop must be a string"),
        ({"stop": "\0"}, "stop cannot hold"),
        ({"stop": ["a"] * 65}, "stop has 65 strings"),
        ({"stop_token_ids": [EMBEDDING_ROWS]}, "stop_token_ids must be an integer"),
        ({"logit_bias": {"red": 1}}, 'logit_bias: the key "red"'),
        ({"logit_bias": {str(len(TOKENS) * 9): 1}}, "logit_bias: the key"),
        ({"logit_bias": {"5": 101}}, "logit_bias: 5 must be a number from -100 to 100"),
        ({"temprature": 1}, '"temprature" is not a request field'),
        ({"model": "my-adapter"}, 'model "my-adapter" is not loaded'),
        ({"bad_words": ["é" * 99]}, "is not supported by this version"),
        ({"messages": [{"role": "user", "content": None}]}, '"content" is missing or null'),
        ({"messages": None}, "messages"),
    ]
    replies = qvl.batch(model, [ASK | fields for fields, _ in cases], status=1)
    for line, (reply, (_, expected)) in enumerate(zip(replies, cases, strict=True), 1):
        assert f"requests.jsonl: line {line}: " in reply["error"]["message"]
        assert expected in reply["error"]["message"]


def test_a_reply_ends_at_the_context_and_a_longer_prompt_is_refused(qvl, model):
    fits, too_long = qvl.batch(
        model,
        [{"prompt_token_ids": [5] * count, "ignore_eos": True} for count in (60, 65)],
        "--max-model-len=64",
        status=1,
    )
    assert (ending(fits)[1], fits["usage"]["total_tokens"]) == ("length", 64)
    assert "64" in too_long["error"]["message"]
