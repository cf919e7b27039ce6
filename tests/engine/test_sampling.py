"""Sampling, against its definition worked out from the model's own log-probabilities."""

from collections import Counter

import numpy as np
import pytest

from support import vocabulary

PROMPT = [40, 41, 42, 43, 40]
# A head pushed towards a few tokens, so that the top of the list is the whole distribution.
FAVOURED = list(range(38, 50))
BIAS = {str(token): 60 for token in FAVOURED}


def request(**fields):
    return {
        "prompt_token_ids": PROMPT,
        "max_tokens": 1,
        "temperature": 1,
        "seed": 1,
        "return_token_ids": True,
        **fields,
    }


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2")


def raw_logprobs(qvl, model, prefix):
    """Of each favoured token after `prefix`."""
    scoring = [
        request(prompt_token_ids=[*prefix, token], max_tokens=0, prompt_logprobs=0) for token in FAVOURED
    ]
    replies = zip(qvl.batch(model, scoring), FAVOURED, strict=True)
    return np.array([reply["prompt_logprobs"][-1][str(token)]["logprob"] for reply, token in replies])


def expected_probabilities(logprobs, temperature=1, min_p=0, top_k=None, top_p=1):
    weights = np.exp((logprobs - logprobs.max()) / temperature)
    weights[weights < min_p] = 0
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 2},
        {"temperature": 2, "top_k": 4},
        {"temperature": 2, "top_p": 0.7},
        {"temperature": 2, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.9},
    ],
)
def test_draws_and_processed_logprobs_follow_the_distribution(qvl, model, fields):
    expected = expected_probabilities(raw_logprobs(qvl, model, PROMPT), **fields)
    assert 1 < np.count_nonzero(expected) < len(FAVOURED) or len(fields) == 1
    requests = [request(seed=seed, n=100, logit_bias=BIAS, logprobs=True, **fields) for seed in range(20)]
    replies = qvl.batch(model, requests, "--logprobs-mode", "processed_logprobs")
    choices = [choice for reply in replies for choice in reply["choices"]]
    counts = Counter(choice["token_ids"][0] for choice in choices)
    assert set(counts) <= set(FAVOURED)
    for token, share in zip(FAVOURED, expected, strict=True):
        assert abs(counts[token] - 2000 * share) <= 4.5 * np.sqrt(2000 * share * (1 - share))
    for choice in choices:
        share = expected[FAVOURED.index(choice["token_ids"][0])]
        assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(np.log(share), abs=1e-4)


def test_presence_and_frequency_count_only_the_reply(qvl, model):
    fields = {"presence_penalty": 0.5, "frequency_penalty": 1.25, "temperature": 0, "logit_bias": BIAS}
    [reply] = qvl.batch(
        model, [request(max_tokens=20, logprobs=True, **fields)], "--logprobs-mode", "processed_logprobs"
    )
    *earlier, last = reply["choices"][0]["token_ids"]
    counts = np.array([earlier.count(token) for token in FAVOURED])
    expected = expected_probabilities(
        raw_logprobs(qvl, model, PROMPT + earlier) - 0.5 * (counts > 0) - 1.25 * counts
    )
    assert counts.max() > 1
    assert last == FAVOURED[expected.argmax()]
    logprob = reply["choices"][0]["logprobs"]["content"][-1]["logprob"]
    assert logprob == pytest.approx(np.log(expected.max()), abs=1e-4)


def test_repetition_penalty_counts_the_prompt_too(qvl, model):
    greedy = request(max_tokens=8, temperature=0, logit_bias=BIAS, repetition_penalty=2)
    tokens = qvl.batch(model, [greedy])[0]["choices"][0]["token_ids"]
    assert sorted(tokens) == sorted(set(FAVOURED) - set(PROMPT))


def test_pads_and_ids_past_the_tokenizer_are_never_sampled(qvl, checkpoint):
    banned = [vocabulary.TOKEN_IDS["<|image_pad|>"], vocabulary.TOKEN_IDS["<|video_pad|>"]]
    banned.append(vocabulary.EMBEDDING_ROWS - 1)
    pushed = request(n=20, logit_bias={str(token): 100 for token in banned})
    [reply] = qvl.batch(checkpoint("qwen3_vl"), [pushed])
    assert not {choice["token_ids"][0] for choice in reply["choices"]} & set(banned)


def test_min_tokens_holds_back_a_stop_token(qvl, model):
    stopping = request(max_tokens=9, min_tokens=4, stop_token_ids=[50], logit_bias={"50": 100})
    [choice] = qvl.batch(model, [stopping])[0]["choices"]
    assert (choice["token_ids"].index(50), choice["finish_reason"]) == (4, "stop")


def test_a_reply_ends_at_the_model_length_and_a_longer_prompt_is_refused(qvl, model):
    requests = [request(max_tokens=50, ignore_eos=True), request(prompt_token_ids=PROMPT * 3)]
    cut, refused = qvl.batch(model, requests, "--max-model-len", 12, status=1)
    assert (len(cut["choices"][0]["token_ids"]), cut["choices"][0]["finish_reason"]) == (7, "length")
    assert "--max-model-len" in refused["error"]["message"]
