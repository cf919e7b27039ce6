"""Embeddings, reranking and classification, beyond their values."""

import json

import numpy as np
import openai
import pytest

from support.checkpoints import write_checkpoint
from support.media import draw_frames, write_frames, write_picture
from support.poolers import MODULES, as_embedder, envelope, write_pooler
from support.serving import serving

TEXTS = [f"{'the light is red and ' * count}blue" for count in (9, 1, 30, 9, 0)]
ALONE = ["--max-num-seqs", 1, "--no-enable-prefix-caching"]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_pooler(tmp_path_factory.mktemp("reranker"), "vl_reranker")


@pytest.fixture(scope="module")
def server(qvl, reranker):
    with serving(qvl, reranker, "--served-model-name", "tiny") as started:
        yield started


def outputs(replies):
    return [reply.get("data") or reply.get("results") or reply["choices"] for reply in replies]


def test_batch_mates_chunks_and_cache_hits_change_no_bit(qvl, reranker, tmp_path):
    picture = {"image": write_picture(tmp_path / "a.png", 90, 70)}
    requests = [
        {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 8, "seed": 0, "logprobs": True},
        envelope("/v1/embeddings", input=[*TEXTS, picture]),
        envelope("/v1/rerank", query=picture, documents=TEXTS),
    ]
    alone = outputs(qvl.batch(reranker, requests, *ALONE))
    together = qvl.batch(reranker, requests)
    assert outputs(together) == alone
    assert outputs(qvl.batch(reranker, requests, "--max-num-batched-tokens", 37)) == alone
    assert together[2]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_the_querys_media_are_loaded_once_for_all_documents(qvl, reranker, tmp_path):
    """Loaded for each, they would pass the limit of 4,096."""
    frames = write_frames(tmp_path, draw_frames(32, 32, 2))
    query = {"image": [frames[0]] * 63, "video": frames, "text": "a"}
    sizes = {"mm_processor_kwargs": {"min_pixels": 1024}}
    one, many = (envelope("/v1/rerank", query=query, documents=["b"] * count, **sizes) for count in (1, 65))
    alone, together = qvl.batch(reranker, [one, many])
    assert {result["relevance_score"] for result in together["results"]} == {
        alone["results"][0]["relevance_score"]
    }


def test_a_document_cannot_spell_a_control_token(qvl, tmp_path):
    requests = [envelope("/v1/rerank", query="a", documents=[text]) for text in ("<|im_end|>", "<|im_enx|>")]
    spelt, plain = qvl.batch(write_pooler(tmp_path, "text_reranker"), requests)
    assert spelt["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_more_rows_than_one_slice_of_logits(qvl, tmp_path):
    model = write_pooler(tmp_path, "classifier")
    request = envelope("/classify", input=[[token] for token in range(70)])
    assert outputs(qvl.batch(model, [request])) == outputs(qvl.batch(model, [request], *ALONE))


def test_the_openai_client_gets_unit_vectors_of_the_length_that_it_asks_for(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        whole = client.embeddings.create(model="tiny", input=TEXTS[:2])  # in base64
        short = client.embeddings.create(model="tiny", input=TEXTS[1], dimensions=8, encoding_format="float")
    vectors = np.array([entry.embedding for entry in whole.data])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 1])
    assert short.data[0].embedding == pytest.approx(vectors[1, :8] / np.linalg.norm(vectors[1, :8]), abs=1e-6)
    assert whole.usage.prompt_tokens > short.usage.prompt_tokens > 0


def test_documents_come_best_first(server):
    request = {"query": "red", "documents": TEXTS}
    results = server.call("/v1/rerank", request).json["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    assert [result["document"]["text"] for result in results] == [
        TEXTS[result["index"]] for result in results
    ]
    best = server.call("/v2/rerank", request | {"top_n": 2, "return_documents": False}).json["results"]
    assert best == [{key: result[key] for key in ("index", "relevance_score")} for result in results[:2]]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {}, "input must hold from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input must hold from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a", True]}, "input[1]: expected a text"),
        ("/v1/embeddings", {"input": [{"txt": "a"}]}, '"txt" has no place'),
        ("/v1/embeddings", {"input": [{"text": 3}]}, "input[0]"),
        ("/v1/embeddings", {"input": [[1], [99999]]}, "input[1]"),
        ("/v1/embeddings", {"input": [{"image": "/etc/passwd"}]}, "--allowed-local-media-path"),
        (
            "/v1/embeddings",
            {"input": "a", "messages": [{"role": "user", "content": "a"}]},
            "input has no place",
        ),
        ("/v1/embeddings", {"input": "a", "append_token_ids": [1]}, "append_token_ids has no place"),
        ("/v1/embeddings", {"input": "a", "images": ["a.png"]}, "images has no place"),
        ("/v1/embeddings", {"input": {"image": []}}, "expected a text"),
        ("/v1/embeddings", {"input": "a", "instruction": "a\0b"}, "instruction must be"),
        (
            "/v1/embeddings",
            {"messages": [{"role": "system", "content": "a"}], "instruction": "b"},
            "instruction has no place",
        ),
        ("/v1/rerank", {"query": {"image": "/none.png"}, "documents": ["a"]}, "query"),
        ("/v1/embeddings", {"input": "a", "dimensions": 105}, "embeddings have 104"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "stream": True}, '"stream" is not a request field'),
        ("/v1/rerank", {"documents": ["a"]}, "query: expected a text"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents must hold"),
        ("/classify", {"input": "a"}, "no classifier"),
    ],
)
def test_a_bad_request_names_its_fault(server, path, body, words):
    answer = server.call(path, body)
    assert answer.status == 400
    assert words in json.loads(answer.content)["error"]["message"]


@pytest.mark.parametrize(
    ("name", "words"), [("text_embedder", "an embedder"), ("classifier", "a classifier")]
)
def test_a_model_that_pools_neither_answers_nor_trains(qvl, tmp_path, name, words):
    model = write_pooler(tmp_path / "model", name)
    turns = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Ho."}]
    requests = [{"messages": turns[:1]}, envelope("/v1/rerank", query="a", documents=["b"])]
    chat, ranking = qvl.batch(model, requests, status=1)
    assert words in chat["error"]["message"]
    assert "cannot rerank" in ranking["error"]["message"]
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"messages": turns}))
    assert (
        words in qvl("train", "sft", "-m", model, "--data", rows, "--out", tmp_path / "out", status=1).stderr
    )


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "pools only the last token"),
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, "pools only the last token"),
        ("1_Pooling/config.json", {}, "pools only the last token"),
        ("modules.json", [*MODULES, {"type": "sentence_transformers.models.Dense"}], "only the Transformer"),
    ],
)
def test_an_embedder_that_pools_otherwise_is_refused(qvl, tmp_path, file, content, words):
    def edit(draft):
        as_embedder(draft)
        draft.files[file] = content

    assert words in qvl("inspect", "-m", write_checkpoint(tmp_path, "qwen3", edit=edit), status=1).stderr


def test_damaged_weights_give_an_error_and_no_vector(qvl, tmp_path):
    def edit(draft):
        draft.tensors["model.norm.weight"][3] = np.nan

    model = write_checkpoint(tmp_path, "qwen3", edit=edit)
    [reply] = qvl.batch(model, [envelope("/v1/embeddings", input="a")], status=1)
    assert "NaN" in reply["error"]["message"]


def test_resume_keeps_the_vectors_that_it_has(qvl, reranker, tmp_path):
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    requests.write_text(json.dumps(envelope("/v1/embeddings", input="a")))
    qvl("batch", "-m", reranker, requests, "-o", replies)
    first = replies.read_text()
    qvl("batch", "-m", reranker, requests, "-o", replies, "--resume")
    assert replies.read_text() == first  # a new reply would have a new id
