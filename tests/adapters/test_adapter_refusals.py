"""An adapter is applied whole, or refused with the file and the tensor or option at fault."""

import numpy as np
import pytest
from adapter_support import LAYER, serving

from support import adapters as on
from support.adapters import PREFIX, write_adapter

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = f"{LAYER}.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


@pytest.fixture
def refusal(qvl, checkpoint, tmp_path):
    """The message for an adapter, from `qvl merge`, which reads adapters as serving does."""

    def run(adapter, model=None):
        done = qvl(
            "merge",
            "-m",
            model or checkpoint("qwen3_vl"),
            "--adapter",
            adapter,
            "--out",
            tmp_path / "out",
            status=1,
        )
        assert list(tmp_path.glob("out*")) == []
        return done.stderr

    return run


def put(name, *shape, value=1.0):
    return lambda draft: draft.tensors.update({name: np.full(shape, value, np.float32)})


def drop(name):
    return lambda draft: draft.tensors.pop(name)


def option(**values):
    return lambda draft: draft.config.update(values)


def poison(value):
    return lambda draft: draft.tensors[B].__setitem__((-1, -1), value)


def invented(name, *shape):
    return pytest.param(put(name, *shape), [WEIGHTS, name, "no place"], id=name.removeprefix(PREFIX))


def unsupported(name, value):
    return pytest.param(option(**{name: value}), [CONFIG, name], id=f"{name}={value}")


FAULTS = [
    invented(f"{LAYER}.self_attn.z_proj.lora_A.weight", 4, 104),
    invented(f"{QUERY}.lora_A.default.weight", 4, 104),
    invented(f"{QUERY}.bias", 128),
    invented(f"{QUERY}.lora_magnitude_vector", 128),
    invented(f"{QUERY}.lora_B.bias", 128),
    invented(f"{PREFIX}model.language_model.layers.3.mlp.up_proj.lora_B.weight", 268, 4),
    invented(f"{PREFIX}lm_head.modules_to_save.weight", 3),
    invented(f"{PREFIX}score.weight", 2, 104),
    pytest.param(drop(A), [WEIGHTS, B, "lora_A"], id="no A"),
    pytest.param(drop(B), [WEIGHTS, A, "lora_B"], id="no B"),
    pytest.param(option(use_dora=True), [WEIGHTS, "q_proj", "lora_magnitude_vector"], id="no magnitude"),
    pytest.param(option(lora_bias=True), [WEIGHTS, "q_proj", "lora_B.bias"], id="no bias"),
    pytest.param(put(A, 4, 105), [WEIGHTS, A, "[4, 105]", "[4, 104]"], id="another model's width"),
    pytest.param(put(B, 128, 5), [WEIGHTS, B, "[128, 5]", "[128, 4]"], id="unequal ranks"),
    pytest.param(put(A), [WEIGHTS, A, "[]"], id="scalar"),
    pytest.param(put(A, 0), [WEIGHTS, A, "[0]"], id="a ZeRO-3 placeholder"),
    pytest.param(option(r=8), [WEIGHTS, CONFIG, "[4, 104]", "[8, 104]"], id="another rank"),
    pytest.param(
        put(f"{LAYER}.input_layernorm.weight", 103), [WEIGHTS, "input_layernorm", "[104]"], id="saved norm"
    ),
    pytest.param(put(A.replace("language_model.", ""), 4, 104), [WEIGHTS, A, "twice"], id="old and new path"),
    pytest.param(
        put(f"{PREFIX}lm_head.weight", 9, 104), [WEIGHTS, "lm_head", "resized vocabulary"], id="resized"
    ),
    pytest.param(lambda draft: draft.tensors.clear(), [WEIGHTS, "no tensors"], id="no tensors"),
    pytest.param(option(r=513), [CONFIG, "513", "512"], id="rank past the limit"),
    pytest.param(
        option(rank_pattern={"q_(proj": 4}), [CONFIG, "q_(proj", "regular expression"], id="bad pattern"
    ),
    pytest.param(option(rank_pattern={r"(.|.|..)+\d\d": 4}), [CONFIG, "too many steps"], id="slow pattern"),
    *(
        unsupported("init_lora_weights", name)
        for name in ("pissa", "pissa_niter_4", "OLoRA", "corda", "loftq")
    ),
    unsupported("peft_type", "IA3"),
    unsupported("alora_invocation_tokens", [1]),
    unsupported("layer_replication", [[0, 2]]),
    unsupported("trainable_token_indices", {"embed_tokens": [1]}),
    unsupported("use_qalora", True),
    unsupported("r", 0),
    unsupported("lora_alpha", "16"),
    unsupported("alpha_pattern", {"q_proj": "x"}),
]


@pytest.mark.parametrize(("edit", "words"), FAULTS)
def test_a_faulty_adapter_is_refused_by_name(refusal, checkpoint, tmp_path, edit, words):
    message = refusal(write_adapter(tmp_path / "adapter", checkpoint("qwen3_vl"), edit=edit))
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_values_must_be_finite(refusal, checkpoint, tmp_path, dtype, value):
    adapter = write_adapter(tmp_path / "adapter", checkpoint("qwen3_vl"), dtype=dtype, edit=poison(value))
    assert f"{WEIGHTS}: the tensor {B} holds NaN or infinity" in refusal(adapter)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda file: file.rename(file.with_suffix(".bin")),
            "adapter_model.bin but no adapter_model.safetensors",
        ),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), f"{WEIGHTS}: the file is truncated"),
        (lambda file: file.write_bytes(b""), f"{WEIGHTS}: the file is truncated"),
        (lambda file: file.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda file: file.with_name(CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda file: file.with_name(CONFIG).write_text("{"), f"{CONFIG} is not valid JSON"),
    ],
)
def test_damaged_folders_are_explained(refusal, checkpoint, tmp_path, damage, words):
    adapter = write_adapter(tmp_path / "adapter", checkpoint("qwen3_vl"))
    damage(adapter / WEIGHTS)
    assert words in refusal(adapter)


def test_a_model_is_no_adapter(refusal, checkpoint):
    assert "holds a whole model" in refusal(checkpoint("qwen3_vl"))


def test_square_experts_are_not_guessed_at(refusal, checkpoint, tmp_path):
    model = checkpoint("qwen3_vl_moe", text={"moe_intermediate_size": 48})
    adapter = write_adapter(tmp_path / "adapter", model, targets=".*gate_up_proj")
    assert "experts.lora_A.weight is for square experts" in refusal(adapter, model)


@pytest.mark.parametrize(
    "edit",
    [
        drop(f"{LAYER}.mlp.experts.lora_B.weight"),
        put(f"{LAYER}.mlp.experts.lora_A.weight", 20, 56),
        option(use_dora=True),
    ],
)
def test_faults_in_fused_experts_are_named(refusal, checkpoint, tmp_path, edit):
    model = checkpoint("qwen3_vl_moe")
    adapter = write_adapter(tmp_path / "adapter", model, targets=on.EXPERTS, edit=edit)
    assert f"the tensor {LAYER}.mlp.experts." in refusal(adapter, model)


def test_serving_refuses_an_invented_key_before_any_reply(qvl, checkpoint, tmp_path):
    model, name = checkpoint("qwen3_vl"), f"{LAYER}.self_attn.z_proj.lora_A.weight"
    adapters = serving(
        good=write_adapter(tmp_path / "a", model),
        bad=write_adapter(tmp_path / "b", model, edit=put(name, 4, 104)),
    )
    request = '{"messages": [{"role": "user", "content": "Hello"}], "model": "good"}'
    done = qvl("batch", "-m", model, "-", *adapters, stdin=request, status=1)
    assert (done.stdout, name in done.stderr) == ("", True)
