"""The comparison itself notices what it should."""

import math

import numpy as np
import pytest

from parity.scores import Reference, judge

# The prompt's token 7 is also the likeliest. A quarter of the mass is left for the remainder.
TRUTH = np.log([[0.5, 0.5, 0.25]]).astype(np.float32)
REFERENCE = Reference(np.array([3, 7]), np.array([[7, 7, 9]]), TRUTH, TRUTH)


def reply(probabilities, ids=(3, 7)):
    row = {str(token): {"logprob": math.log(p)} for token, p in probabilities.items()}
    return {"prompt_token_ids": list(ids), "prompt_logprobs": [None, row]}


EXACT = reply({7: 0.5, 9: 0.25})


def test_kl_covers_the_shared_tokens_and_the_remainder():
    result = judge(REFERENCE, EXACT, reply({7: 0.4, 9: 0.5}))
    expected = 0.5 * math.log(0.5 / 0.4) + 0.25 * math.log(0.25 / 0.5) + 0.25 * math.log(0.25 / 0.1)
    assert result.float32_passes
    assert (result.default_kl, result.bfloat16_kl) == pytest.approx((expected, 0))


def test_a_token_that_qvl_left_out_joins_the_remainder():
    result = judge(REFERENCE, EXACT, reply({7: 0.4}))
    assert result.default_kl == pytest.approx(0.5 * math.log(0.5 / 0.4) + 0.5 * math.log(0.5 / 0.6))


@pytest.mark.parametrize(
    "wrong",
    [
        reply({7: 0.5, 9: 0.2505}),
        reply({7: 0.5}),
        reply({7: 0.5, 9: 0.25}, ids=(4, 7)),
        reply({7: 0.5, 9: 0.25}, ids=(3, 7, 7)),
        {"error": {"message": "refused"}},
    ],
)
def test_a_wrong_float32_reply_fails(wrong):
    assert not judge(REFERENCE, wrong, EXACT).float32_passes
