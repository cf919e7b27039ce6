"""--quant stays near transformers, with outliers too, and the plan knows its size."""

import json

import pytest

from bench.shapes import SHAPES, write_metadata
from parity import golden_set
from parity.scores import judge, load_references


@pytest.mark.parametrize(("quant", "least", "most"), [("q8", 1e-4, 4e-3), ("q4", 4e-3, 0.3)])
def test_a_picture_scores_nearly_as_in_float32(qvl, checkpoint, tmp_path, quant, least, most):
    [(name, case)] = golden_set.picture_case(tmp_path, 256, 1024).items()
    reference = load_references(golden_set.golden_path("qwen3_vl"))[name]
    request = case | {"max_tokens": 1, "return_token_ids": True, "prompt_logprobs": 20}
    kls = []
    for outliers in (False, True):
        [reply] = qvl.batch(checkpoint("qwen3_vl", outliers=outliers), [request], "--quant", quant)
        kls.append(judge(reference, reply, reply).default_kl)
    assert least < min(kls) <= max(kls) < min(most, 2 * kls[0])


@pytest.mark.parametrize(("quant", "bits"), [("q8", 8.5), ("q4", 4.75)])
def test_the_plan_counts_the_packed_bytes(qvl, tmp_path, quant, bits):
    folder = write_metadata(tmp_path, SHAPES["Qwen3-VL-2B"])
    report = json.loads(qvl("inspect", "-m", folder, "--quant", quant, "--json").stdout)
    assert report["quant"] == quant
    assert bits - 0.25 < 8 * report["plan"]["weight_bytes"] / report["parameters"] < bits
