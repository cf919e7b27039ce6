"""The number of ranks changes no bit of a reply."""

import shutil

import pytest

from engine.test_same_bits import SMALL, ask, bits, image, text
from server.server_support import post, put, tensors_of
from support.adapters import EVERYTHING, write_adapter
from support.checkpoints import write_checkpoint
from support.families import sectioned
from support.media import draw_frames, write_frames, write_picture
from support.poolers import envelope, write_pooler
from support.serving import serving

UNEVEN_HEADS = {
    "hidden_size": 448,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 1,
    "rope_scaling": sectioned(2, 3, 3),
}


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    picture = image(write_picture(folder / "a.png", 150, 90))
    video = {"type": "video", "video": write_frames(folder, draw_frames(64, 64, 3)), "fps": 2}
    return [
        ask(text("Before"), picture, text("after. " * 9), prompt_logprobs=1, max_tokens=3),
        ask(text("Only text."), n=3, top_k=5, repetition_penalty=1.2, max_tokens=4),
        ask(video, picture, text("And these?"), model="a", max_tokens=3),
        ask(text("Pick one."), structured_outputs={"choice": ["red", "blue"]}, ignore_eos=False),
    ]


def check_splits(qvl, model, requests, folder, splits, *flags, **adapter):
    flags += (*SMALL, "--lora-modules", f"a={write_adapter(folder, model, targets=EVERYTHING, **adapter)}")
    alone = bits(qvl.batch(model, requests, *flags))
    for ranks, replicas in splits:
        assert bits(qvl.batch(model, requests, *flags, "-tp", ranks, "-dp", replicas)) == alone, (
            ranks,
            replicas,
        )


def test_experts_and_replicas(qvl, checkpoint, requests, tmp_path):
    check_splits(qvl, checkpoint("qwen3_vl_moe"), requests, tmp_path, [(3, 1), (2, 2)])


@pytest.mark.usefixtures("plain_build")
def test_experts_on_2_4_and_8_ranks(qvl, checkpoint, requests, tmp_path):
    check_splits(qvl, checkpoint("qwen3_vl_moe"), requests, tmp_path, [(2, 1), (4, 1), (8, 1)])


@pytest.mark.usefixtures("plain_build")
def test_28_query_and_4_key_heads_on_3_4_and_8_ranks(qvl, checkpoint, requests, tmp_path):
    model = checkpoint("qwen2_5_vl", text=UNEVEN_HEADS, vision={"out_hidden_size": 448})
    check_splits(qvl, model, requests, tmp_path, [(3, 1), (4, 1), (8, 1)], use_dora=True)


@pytest.mark.usefixtures("plain_build")
def test_quantised_weights(qvl, checkpoint, requests, tmp_path):
    check_splits(qvl, checkpoint("qwen3_vl_moe"), requests, tmp_path, [(3, 1)], "--quant", "q4")


@pytest.mark.usefixtures("plain_build")
def test_embeddings_and_relevance_scores(qvl, tmp_path):
    model, texts = write_pooler(tmp_path, "vl_reranker"), ["A red cat.", "the light " * 20]
    asked = [envelope("/v1/embeddings", input=texts), envelope("/v1/rerank", query="red", documents=texts)]
    alone, split = qvl.batch(model, asked), qvl.batch(model, asked, "-tp", 3)
    assert (split[0]["data"], split[1]["results"]) == (alone[0]["data"], alone[1]["results"])


@pytest.mark.usefixtures("plain_build")
def test_ranks_send_messages_where_mpi_shares_no_memory(qvl, checkpoint, requests):
    model, text_only = checkpoint("qwen3_vl"), requests[1:2]
    split = qvl.batch(model, text_only, "-tp", 2, env={"OMPI_MCA_osc": "pt2pt"})
    assert bits(split) == bits(qvl.batch(model, text_only))


@pytest.mark.usefixtures("plain_build")
def test_gathers_of_several_megabytes(qvl, checkpoint):
    model = checkpoint("qwen3_vl", text={"intermediate_size": 5000})
    request = [ask(text("Many rows. " * 100), prompt_logprobs=1, max_tokens=1)]
    assert bits(qvl.batch(model, request, "-tp", 3)) == bits(qvl.batch(model, request))


@pytest.mark.usefixtures("plain_build")
def test_float32_and_replaced_modules(qvl, checkpoint, requests, tmp_path):
    saved = ["lm_head", "embed_tokens", "merger"]
    model = checkpoint("qwen3_vl")
    flags = ("--dtype", "float32", "--max-num-batched-tokens", 7, "--lora-modules")
    adapter = write_adapter(tmp_path, model, modules_to_save=saved)
    alone = bits(qvl.batch(model, requests, *SMALL, *flags, f"a={adapter}"))
    assert bits(qvl.batch(model, requests, *SMALL, *flags, f"a={adapter}", "-tp", 2)) == alone


def test_updates_sleep_and_adapters_reach_every_rank(qvl, checkpoint, tmp_path):
    old = write_checkpoint(tmp_path / "old", "qwen3_vl", dtype="f32")
    new = checkpoint("qwen3_vl", dtype="f32", seed=1)
    adapter = write_adapter(tmp_path / "a", new, targets=EVERYTHING, use_dora=True)
    requests = [ask(text(f"Say {i}."), max_tokens=3, model=model) for i, model in enumerate("mamamm")]
    flags = ["--served-model-name", "m"]
    before, after = (
        bits(qvl.batch(model, requests, *flags, "--lora-modules", f"a={adapter}")) for model in (old, new)
    )
    assert before != after

    with serving(qvl, old, *flags, "--admin", "-tp", 2, "-dp", 2) as server:

        def answers():
            return bits([server.chat(request) for request in requests])

        load = {"lora_name": "a", "lora_path": adapter}
        assert server.call("/v1/load_lora_adapter", load).status == 200
        assert answers() == before
        assert post(server, "/sleep?level=1").status == 200
        shutil.rmtree(old)  # the ranks cannot open it again
        assert post(server, "/wake_up").status == 200
        assert answers() == before
        assert put(server, tensors_of(new)).status == 200
        assert post(server, "/reset_prefix_cache").status == 200
        assert answers() == after
        assert post(server, "/sleep?level=2").status == 200
        assert put(server, tensors_of(new)).status == 200
        assert post(server, "/wake_up").status == 200
        assert answers() == after
