"""embed, rerank and classify, in this process and through a server."""

import asyncio

import numpy as np
from PIL import Image

from qvl import Engine
from support.media import write_picture
from support.poolers import envelope, write_pooler


def test_a_picture_embeds_alike_in_every_form(service, qvl, tiny, tmp_path):
    path = write_picture(tmp_path / "a.png", 70, 50)
    picture = Image.open(path)
    forms = [
        picture,
        np.asarray(picture),
        path,
        {"content": [{"type": "image", "image": picture}]},
    ]
    [expected] = qvl.batch(tiny, [envelope("/v1/embeddings", input=[{"image": path}, "a cat", [5, 6]])])
    vectors = [entry["embedding"] for entry in expected["data"]]

    assert service.embed([*forms, "a cat", np.array([5, 6])]).embeddings == vectors[:1] * 3 + vectors
    assert asyncio.run(service.aembed("a cat")).embeddings == [vectors[1]]


def test_rerank_and_classify_give_the_replies_of_qvl_batch(qvl, tmp_path):
    model = write_pooler(tmp_path, "reward_model")  # one label, so it does both
    requests = [envelope("/v1/rerank", query="a", documents=["b", "c"]), envelope("/classify", input="a")]
    ranked, labelled = qvl.batch(model, requests)
    with Engine(model, threads=1) as engine:
        assert engine.rerank("a", ["b", "c"])["results"] == ranked["results"]
        assert engine.classify("a")["data"] == labelled["data"]
