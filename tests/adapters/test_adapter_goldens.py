"""Each kind of adapter gives PEFT's log-probabilities, served and merged."""

import numpy as np
import pytest
from adapter_support import serving

from parity import adapter_set
from parity.scores import FLOAT32_TOLERANCE, compare, load_references, reported_logprobs
from support.adapters import write_adapter

REFERENCES = load_references(adapter_set.GOLDEN)
FAMILIES = sorted({family for family, _ in adapter_set.KINDS.values()})
UNMERGEABLE = {"lora_bias_alone"}


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_in_one_batch_match_peft(qvl, checkpoint, tmp_path, family):
    model = checkpoint(family)
    adapters = {
        kind: write_adapter(tmp_path / kind, model, **options)
        for kind, (base, options) in adapter_set.KINDS.items()
        if base == family
    }
    request = adapter_set.request(model, tmp_path)

    results = compare(
        qvl, model, {kind: request | {"model": kind} for kind in adapters}, REFERENCES, *serving(**adapters)
    )

    assert {kind: result for kind, result in results.items() if not result.float32_passes} == {}
    assert {kind: result for kind, result in results.items() if result.default_kl > result.bfloat16_kl} == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_golden_is_far_from_the_base(qvl, checkpoint, tmp_path, family):
    request = adapter_set.request(checkpoint(family), tmp_path) | {"max_tokens": 1, "prompt_logprobs": 0}
    (reply,) = qvl.batch(checkpoint(family), [request], "--dtype", "float32")
    for kind in [kind for kind, (base, _) in adapter_set.KINDS.items() if base == family]:
        errors = np.abs(reported_logprobs(reply, REFERENCES[kind]) - REFERENCES[kind].float32)
        assert errors[:, 0].max() > 20 * FLOAT32_TOLERANCE, kind


@pytest.mark.parametrize("kind", sorted(adapter_set.KINDS.keys() - UNMERGEABLE))
def test_a_float32_merge_matches_peft(qvl, checkpoint, tmp_path, kind):
    family, options = adapter_set.KINDS[kind]
    model, merged, reference = checkpoint(family, dtype="f32"), tmp_path / "merged", REFERENCES[kind]
    qvl("merge", "-m", model, "--adapter", write_adapter(tmp_path / kind, model, **options), "--out", merged)

    request = adapter_set.request(model, tmp_path) | {"max_tokens": 1, "prompt_logprobs": 2 * reference.top}
    (reply,) = qvl.batch(merged, [request], "--dtype", "float32")

    assert np.abs(reported_logprobs(reply, reference) - reference.float32).max() <= FLOAT32_TOLERANCE
