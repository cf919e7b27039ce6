"""Embeddings, relevance scores and labels are transformers', on the prompts of the models' cards."""

import numpy as np
import pytest

from parity import pooling_set
from support.poolers import POOLERS, write_pooler


def error_of(program, name, folder, *flags):
    checkpoint = write_pooler(folder / "model", name)
    requests = [request for request, _ in pooling_set.write_cases(name, checkpoint, folder)]
    values = pooling_set.values_of(program.batch(checkpoint, requests, *flags))
    return values - np.load(pooling_set.GOLDEN)[f"{name}.float32"]


@pytest.mark.parametrize("name", POOLERS)
def test_float32_matches_transformers(qvl, tmp_path, name):
    assert np.abs(error_of(qvl, name, tmp_path, "--dtype", "float32")).max() < 1e-4


@pytest.mark.parametrize("name", POOLERS)
def test_the_default_is_closer_than_bfloat16(qvl, tmp_path, name):
    golden = np.load(pooling_set.GOLDEN)
    allowed = np.linalg.norm(golden[f"{name}.bfloat16"] - golden[f"{name}.float32"])
    assert np.linalg.norm(error_of(qvl, name, tmp_path)) <= allowed


@pytest.mark.parametrize("name", ["text_embedder", "classifier"])
def test_float32_on_a_gpu_matches_transformers(gpu, tmp_path, name):
    assert np.abs(error_of(gpu, name, tmp_path, "--dtype", "float32")).max() < 1e-4
