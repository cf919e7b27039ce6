"""A checkpoint is used whole or refused, naming the tensor at fault."""

import numpy as np
import pytest

from support.checkpoints import write_checkpoint

DECODER = "model.language_model."
REQUEST = {"prompt_token_ids": [40, 41, 42], "max_tokens": 0, "prompt_logprobs": 3}


def drop(name):
    return lambda draft: draft.tensors.pop(name)


def replace(name, change):
    return lambda draft: draft.tensors.update({name: np.ascontiguousarray(change(draft.tensors[name]))})


def copy(name, new_name):
    return lambda draft: draft.tensors.update({new_name: draft.tensors[name]})


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (drop(DECODER + "layers.2.self_attn.k_norm.weight"), ["lack", "layers.2.self_attn.k_norm.weight"]),
        (drop("model.visual.merger.linear_fc2.bias"), ["lack", "visual.merger.linear_fc2.bias"]),
        (drop("lm_head.weight"), ["lack", "lm_head.weight"]),
        (drop(DECODER + "layers.0.mlp.experts.down_proj"), ["lack", "layers.0.mlp.experts.down_proj"]),
        (
            replace(DECODER + "layers.1.mlp.up_proj.weight", np.transpose),
            ["model.safetensors", DECODER + "layers.1.mlp.up_proj.weight", "[96, 140]", "[140, 96]"],
        ),
        (
            replace(DECODER + "layers.0.mlp.experts.down_proj", lambda values: values.transpose(0, 2, 1)),
            ["layers.0.mlp.experts.down_proj", "[6, 96, 56]", "[6, 56, 96]"],
        ),
        (
            copy(DECODER + "norm.weight", DECODER + "layers.3.input_layernorm.weight"),
            ["model.safetensors", "layers.3.input_layernorm.weight", "no place"],
        ),
    ],
)
def test_a_missing_misshapen_or_stray_tensor_is_refused(qvl, tmp_path, edit, words):
    done = qvl("run", "-m", write_checkpoint(tmp_path, "qwen3_vl_moe", edit=edit), "Hello", status=1)
    assert done.stdout == ""
    for word in [str(tmp_path), *words]:
        assert word in done.stderr


@pytest.mark.parametrize("width", [48, 96])
def test_square_expert_tensors_are_told_apart_by_their_partner(qvl, checkpoint, width):
    scores = [
        qvl.batch(
            checkpoint("qwen3_vl_moe", experts=layout, text={"moe_intermediate_size": width}), [REQUEST]
        )
        for layout in ("published", "v5", "separate")
    ]
    assert (
        scores[0][0]["prompt_logprobs"] == scores[1][0]["prompt_logprobs"] == scores[2][0]["prompt_logprobs"]
    )


def test_a_tied_head_may_be_stored_under_either_name_or_both(qvl, checkpoint):
    both = copy("model.embed_tokens.weight", "lm_head.weight")

    def head_only(draft):
        draft.tensors["lm_head.weight"] = draft.tensors.pop("model.embed_tokens.weight")

    scores = [qvl.batch(checkpoint("qwen2", edit=edit), [REQUEST])[0] for edit in (None, both, head_only)]
    assert scores[0]["prompt_logprobs"] == scores[1]["prompt_logprobs"] == scores[2]["prompt_logprobs"]


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_activations_past_float16_change_nothing(qvl, checkpoint, dtype):
    def inflate(draft):
        for source, reader in (("mlp.up_proj", "mlp.down_proj"), ("self_attn.v_proj", "self_attn.o_proj")):
            for name, factor in ((source, 2.0**20), (reader, 2.0**-20)):
                key = f"model.layers.1.{name}.weight"
                draft.tensors[key] = draft.tensors[key] * factor

    plain, inflated = (
        qvl.batch(checkpoint("llama", edit=edit), [REQUEST], "--dtype", dtype)[0] for edit in (None, inflate)
    )
    assert inflated["prompt_logprobs"] == plain["prompt_logprobs"]


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_request_that_meets_nan_fails_alone(qvl, checkpoint, dtype):
    def damage(draft):
        draft.tensors[DECODER + "embed_tokens.weight"][77, 5] = np.nan

    bad = {"prompt_token_ids": [40, 77, 42], "max_tokens": 3}
    [clean] = qvl.batch(checkpoint("qwen3_vl_moe"), [REQUEST], "--dtype", dtype)
    replies = qvl.batch(
        checkpoint("qwen3_vl_moe", edit=damage), [bad, REQUEST] * 3, "--dtype", dtype, status=1
    )
    assert all("NaN" in reply["error"]["message"] for reply in replies[::2])
    assert all(reply["prompt_logprobs"] == clean["prompt_logprobs"] for reply in replies[1::2])
