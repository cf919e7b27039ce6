"""qvl gives transformers' prompts and log-probabilities on every family."""

import pytest

from parity import golden_set
from parity.scores import compare, load_references, mean_kls
from support.families import FAMILIES

VARIANTS = [pytest.param(name, False, id=name) for name in golden_set.NAMES] + [
    pytest.param(name, True, id=f"{name}-outliers") for name in FAMILIES
]


@pytest.mark.parametrize(("name", "outliers"), VARIANTS)
def test_matches_transformers(qvl, tmp_path, name, outliers):
    checkpoint, requests = golden_set.write_inputs(name, tmp_path, outliers)
    references = load_references(golden_set.golden_path(name))
    assert requests.keys() == references.keys()

    results = compare(qvl, checkpoint, requests, references)

    assert {case: result for case, result in results.items() if not result.float32_passes} == {}
    default_kl, bfloat16_kl = mean_kls(results)
    assert default_kl <= bfloat16_kl, results
