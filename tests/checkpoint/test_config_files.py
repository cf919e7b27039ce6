"""config_load: every spelling gives one description, and what that cannot express is refused by name."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from checkpoint_probe import Kind, probe

from support.families import FAMILIES, LLAMA3_ROPE, metadata_files
from support.vocabulary import EMBEDDING_ROWS, TOKEN_IDS

ABSENT = object()
FILES = {
    "config": "config.json",
    "generation": "generation_config.json",
    "image": "preprocessor_config.json",
    "video": "video_preprocessor_config.json",
    "processor": "processor_config.json",
}


def configs(family, spelling=None):
    files = metadata_files(FAMILIES[family], spelling or FAMILIES[family].spellings[0], "bfloat16")
    return json.loads(json.dumps({name: files[name] for name in FILES.values() if name in files}))


@pytest.fixture
def load(build_dir, tmp_path_factory):
    """Load a family's configs, or the given ones, after edits such as {"config.text_config.head_dim": 8}."""

    def write_and_load(source, edits=None):
        files = configs(source) if isinstance(source, str) else source
        for path, value in (edits or {}).items():
            file, *keys = path.split(".")
            *parents, key = FILES[file], *keys
            place = files
            for parent in parents:
                place = place.setdefault(parent, {})
            if value is ABSENT:
                del place[key]
            else:
                place[key] = value
        folder = tmp_path_factory.mktemp("model")
        for name, content in files.items():
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return probe(build_dir, "config", folder)

    return write_and_load


def pick(part, keys):
    return [part[key] for key in keys.split()]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_spelling_reads_the_same(load, family):
    first, *others = (load(configs(family, spelling)).value for spelling in FAMILIES[family].spellings)
    assert others == [first] * len(others)
    text = FAMILIES[family].text
    assert (first["family"], first["decoder"]["tied_head"]) == (family, text["tie_word_embeddings"])
    assert pick(first["decoder"], "vocab_size hidden mlp_hidden heads kv_heads") == pick(
        text,
        "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads",
    )


# What transformers 5's config classes give for a file that sets nothing.
DEFAULT_DECODERS = {
    "qwen2_vl": ([152064, 8192, 29568, 80, 64, 8, 128, 32768, 0], 1e6),
    "qwen2_5_vl": ([152064, 8192, 29568, 80, 64, 8, 128, 32768, 0], 1e6),
    "qwen3_vl": ([151936, 4096, 22016, 32, 32, 32, 128, 128000, 0], 5e5),
    "qwen3_vl_moe": ([151936, 2048, 5632, 24, 16, 16, 128, 128000, 60], 5e5),
    "qwen2": ([151936, 4096, 22016, 32, 32, 32, 128, 32768, 0], 1e4),
    "qwen3": ([151936, 4096, 22016, 32, 32, 32, 128, 32768, 0], 1e4),
    "qwen3_moe": ([151936, 2048, 6144, 24, 32, 4, 64, 32768, 128], 1e4),
    "llama": ([32000, 4096, 11008, 32, 32, 32, 128, 2048, 0], 1e4),
}
DEFAULT_TOWERS = {
    "qwen2_vl": [1280, 5120, 32, 16, 14, 0, 0, []],
    "qwen2_5_vl": [3584, 3420, 32, 16, 14, 4, 0, []],
    "qwen3_vl": [1152, 4304, 27, 16, 16, 0, 48, [8, 16, 24]],
    "qwen3_vl_moe": [1152, 4304, 27, 16, 16, 0, 48, [8, 16, 24]],
}


@pytest.mark.parametrize("family", DEFAULT_DECODERS)
def test_omitted_keys_take_the_familys_defaults(load, family):
    (decoder, theta), tower = DEFAULT_DECODERS[family], DEFAULT_TOWERS.get(family)
    files = {"config.json": {"model_type": family, "norm_topk_prob": True}}
    if tower:
        files["config.json"]["vision_config"] = {
            "hidden_size" if family == "qwen2_vl" else "out_hidden_size": decoder[1]
        }
        files["preprocessor_config.json"] = (
            {"patch_size": 16, "image_mean": 0.5, "image_std": 0.5} if "qwen3" in family else {}
        )
    config = load(files).value
    keys = "vocab_size hidden mlp_hidden layers heads kv_heads head_dim max_positions experts"
    assert pick(config["decoder"], keys) == decoder
    assert config["decoder"]["rope_frequency"][decoder[6] // 4] == pytest.approx(theta**-0.5)
    assert config["decoder"]["qkv_bias"] == ("qwen2" in family)
    assert config["decoder"]["qk_norm"] == ("qwen3" in family)
    assert config["generation"]["eos"] == ([2] if family == "llama" else [151645, 151643])
    assert pick(config["generation"], "temperature top_p top_k min_p repetition_penalty") == [1, 1, 0, 0, 1]
    assert config["has_tower"] == bool(tower)
    if tower:
        assert (
            pick(
                config["tower"], "hidden mlp_hidden layers heads patch window_tokens position_side tap_layer"
            )
            == tower
        )
        assert pick(config["processor"], "image_token image_min_pixels image_max_pixels video_fps") == [
            151655,
            3136,
            1003520,
            2,
        ]


def test_null_heads_are_derived(load):
    decoder = load("qwen3", {"config.num_key_value_heads": None, "config.head_dim": None}).value["decoder"]
    assert pick(decoder, "kv_heads head_dim") == [4, 22]


@pytest.mark.parametrize(
    ("family", "biases"),
    [("llama", [True, True, True]), ("qwen3", [True, True, False]), ("qwen2", [True, False, False])],
)
def test_bias_keys_count_where_the_family_has_them(load, family, biases):
    decoder = load(family, {"config.attention_bias": True, "config.mlp_bias": True}).value["decoder"]
    assert pick(decoder, "qkv_bias output_bias mlp_bias") == biases


@pytest.mark.parametrize(
    ("family", "outer", "inner", "tied"),
    [
        ("qwen2_vl", False, True, True),
        ("qwen2_vl", True, False, True),
        ("qwen3_vl", ABSENT, True, True),
        ("qwen3_vl_moe", False, True, False),
    ],
)
def test_tying_at_either_level(load, family, outer, inner, tied):
    edits = {"config.tie_word_embeddings": outer, "config.text_config.tie_word_embeddings": inner}
    assert load(configs(family, "nested"), edits).value["decoder"]["tied_head"] == tied


def test_sparse_layers_follow_the_step_and_the_exceptions(load):
    edits = {
        "num_hidden_layers": 6,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
    }
    decoder = load(
        "qwen3_vl_moe", {f"config.text_config.{key}": value for key, value in edits.items()}
    ).value["decoder"]
    assert decoder["is_sparse"] == [False, True, False, False, False, True]
    assert pick(decoder, "experts experts_per_token expert_hidden") == pick(
        FAMILIES["qwen3_vl_moe"].text, "num_experts num_experts_per_tok moe_intermediate_size"
    )


def test_windows_and_time_scale(load):
    config = load("qwen2_5_vl").value
    assert pick(config["tower"], "window_tokens is_windowed rms_norm") == [4, [True, False, True], True]
    assert config["processor"]["tokens_per_second"] == 2


def test_rope_axes(load):
    assert load("qwen2_vl").value["decoder"]["rope_axis"] == [0] * 4 + [1] * 6 + [2] * 6
    edits = {"config.text_config.rope_scaling.mrope_section": [9, 4, 3]}
    assert load("qwen3_vl", edits).value["decoder"]["rope_axis"] == [0, 1, 2] * 3 + [0, 1] + [0] * 5
    assert load("qwen2").value["decoder"]["rope_axis"] == [0] * 8


# transformers' float32 inv_freq for heads of 16 and a theta of 5e5.
@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (None, "3f800000 3e4693b0 3d1a08c8 3beef74f 3ab95d21 398fc8f8 385f10c4 372d07a7"),
        (
            {"type": "linear", "factor": 3},
            "3eaaaaab 3d846275 3c4d610b 3b1f4f8a 39f726d7 38bfb6a0 3794b5d8 3666b4df",
        ),
        (LLAMA3_ROPE, "3f800000 3e43b6aa 3b9a08c8 3a6ef74f 39395d21 380fc8f8 36df10c4 35ad07a7"),
    ],
)
def test_rope_frequencies_have_the_references_bits(load, scaling, expected):
    decoder = load("llama", {"config.head_dim": 16, "config.rope_scaling": scaling}).value["decoder"]
    assert np.array(decoder["rope_frequency"], ">f4").tobytes().hex(" ", 4) == expected


# Likewise, with transformers' attention factor.
@pytest.mark.parametrize(
    ("settings", "expected", "gain"),
    [
        (
            {"factor": 4, "original_max_position_embeddings": 4096},
            "3f800000 3e4693b0 3ce70d2c 3b6ef74e 39b95d21 388fc8f8 375f10c4 362d07a7",
            1.138629436,
        ),
        (
            {
                "factor": 2.5,
                "original_max_position_embeddings": 1000,
                "beta_fast": 16,
                "beta_slow": 2,
                "truncate": False,
                "mscale": 1,
                "mscale_all_dim": 0.5,
            },
            "3f800000 3e4693b0 3cdca9c3 3b3f2c3f 3a144a81 38e60e59 37b273d0 368a6c85",
            1.043807516,
        ),
        (
            {"factor": None, "original_max_position_embeddings": 4096, "attention_factor": 1.5},
            "3f800000 3e4693b0 3cda371b 3b47236c 39395d21 380fc8f8 36df10c4 35ad07a7",
            1.5,
        ),
    ],
)
def test_yarn_has_the_references_bits(load, settings, expected, gain):
    scaling = {"rope_type": "yarn", **settings}
    decoder = load("llama", {"config.head_dim": 16, "config.rope_scaling": scaling}).value["decoder"]
    assert np.array(decoder["rope_frequency"], ">f4").tobytes().hex(" ", 4) == expected
    assert decoder["rope_gain"] == pytest.approx(gain)


def test_yarn_as_qwens_cards_add_it_lengthens_the_context(load):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert load("qwen2", {"config.rope_scaling": scaling}).value["decoder"]["max_positions"] == 131072


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"size": {"min_pixels": 10, "max_pixels": 20}}, [10, 20]),
        ({"size": {"shortest_edge": 10, "longest_edge": 20}, "min_pixels": None}, [10, 20]),
        ({"size": {"shortest_edge": 10, "longest_edge": 20}, "max_pixels": 30.0}, [10, 30]),
    ],
)
def test_pixel_limit_spellings(load, limits, expected):
    processor = load("qwen2_vl", {"image": limits}).value["processor"]
    assert pick(processor, "image_min_pixels image_max_pixels") == expected
    assert pick(processor, "video_min_pixels video_max_pixels") == expected


def test_nested_processors_win_and_a_frame_limit_is_no_video_budget(load):
    files = configs("qwen3_vl") | configs("qwen3_vl", "v5")
    edits = {"image.max_pixels": 1, "video.size.longest_edge": 1, "processor.video_processor.max_pixels": 1}
    edits |= {"processor.video_processor.fps": 0.5, "processor.video_processor.max_frames": 32}
    processor = load(files, edits).value["processor"]
    assert pick(processor, "image_max_pixels video_max_pixels video_fps video_max_frames") == [
        16777216,
        25165824,
        0.5,
        32,
    ]


@pytest.mark.parametrize(
    ("in_generation", "in_config", "expected"),
    [(151645, None, [151645, 151643]), ([7, 151643], 9, [7, 151643, 9, 151645]), (None, [7, 7], [7])],
)
def test_end_tokens_are_gathered(load, in_generation, in_config, expected):
    edits = {
        "config.vocab_size": 151936,
        "generation.eos_token_id": in_generation,
        "config.eos_token_id": in_config,
    }
    assert load("qwen2", edits).value["generation"]["eos"] == expected


def test_sampling_defaults(load):
    sampling = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "min_p": 0.125, "repetition_penalty": 1.5}
    generation = load("llama", {"generation": sampling | {"num_beams": 1, "suppress_tokens": []}}).value[
        "generation"
    ]
    assert generation == sampling | {"eos": [TOKEN_IDS["<|im_end|>"]]}
    generation = load("llama", {"generation.do_sample": False, "generation.top_k": -1}).value["generation"]
    assert pick(generation, "temperature top_k") == [0, 0]


@pytest.mark.parametrize(
    "unused", [{"max_window_layers": 3}, {"sliding_window": None}, {"sliding_window": 32768}]
)
def test_a_sliding_window_that_never_applies_is_accepted(load, unused):
    files = configs("qwen2")
    files["config.json"] |= {"use_sliding_window": True, "max_window_layers": 1} | unused
    assert load(files).value == load("qwen2").value


UNSUPPORTED = [
    ("qwen3_vl", "config.model_type", "qwen3_5"),
    ("qwen3_vl", "config.quantization_config", {"quant_method": "fp8"}),
    ("qwen3_vl", "config.text_config.quantization_config", {"quant_method": "awq"}),
    ("qwen3_vl", "config.text_config.rope_scaling.rope_type", "longrope"),
    ("qwen3_vl", "config.text_config.rope_scaling.partial_rotary_factor", 0.25),
    ("qwen3_vl", "config.text_config.rope_scaling.mrope_interleaved", False),
    ("qwen3_vl", "config.text_config.layer_types", ["full_attention", "linear_attention", "full_attention"]),
    ("qwen3_vl", "config.vision_config.hidden_act", "silu"),
    ("qwen3_vl", "image.do_normalize", False),
    ("qwen3_vl", "image.do_resize", False),
    ("qwen3_vl", "image.rescale_factor", 1),
    ("qwen3_vl", "image.resample", 2),
    ("qwen3_vl", "image.image_processor_type", "CLIPImageProcessor"),
    ("qwen3_vl", "video.do_rescale", False),
    ("qwen3_vl", "video.image_mean", [0.4, 0.5, 0.5]),
    ("qwen3_vl", "video.image_std", [0.5, 0.5, 0.2]),
    ("qwen3_vl", "video.num_frames", 8),
    ("qwen3_vl", "video.do_sample_frames", False),
    ("qwen3_vl", "video.cap_pixels_per_frame", True),
    ("qwen3_vl", "video.video_processor_type", "Qwen2VLVideoProcessor"),
    ("qwen2_vl", "config.rope_scaling.type", "dynamic"),
    ("qwen2_vl", "config.vision_config.in_chans", 1),
    ("qwen2_5_vl", "config.vision_config.hidden_act", "gelu"),
    ("llama", "config.hidden_act", "gelu"),
    ("llama", "config.partial_rotary_factor", 0.5),
    ("llama", "config.is_causal", False),
    ("llama", "generation.num_beams", 4),
    ("llama", "generation.suppress_tokens", [1]),
]
INVALID = [
    ("llama", "config.hidden_size", 0),
    ("llama", "config.hidden_size", "192"),
    ("llama", "config.hidden_size", 192.5),
    ("llama", "config.vocab_size", 2**24),
    ("llama", "config.intermediate_size", -1),
    ("llama", "config.num_hidden_layers", 257),
    ("llama", "config.num_attention_heads", 2**20),
    ("llama", "config.num_key_value_heads", 2),
    ("llama", "config.head_dim", 33),
    ("llama", "config.head_dim", 258),
    ("llama", "config.rms_norm_eps", 0),
    ("llama", "config.rope_theta", 1e300),
    ("llama", "config.rope_scaling", "llama3"),
    ("llama", "config.rope_scaling.factor", ABSENT),
    ("llama", "config.rope_scaling.high_freq_factor", 1),
    ("llama", "config.tie_word_embeddings", "false"),
    ("llama", "generation.eos_token_id", EMBEDDING_ROWS),
    ("llama", "generation.eos_token_id", list(range(17))),
    ("llama", "generation.top_p", 1.5),
    ("qwen2_vl", "config.rope_scaling.mrope_section", [16, 24, 24]),
    ("qwen2_vl", "config.rope_scaling.mrope_section", [8, 8]),
    ("qwen2_vl", "config.rope_scaling.mrope_section", ABSENT),
    ("qwen2_vl", "config.image_token_id", EMBEDDING_ROWS),
    ("qwen2_vl", "config.image_token_id", ABSENT),
    ("qwen2_vl", "config.video_token_id", TOKEN_IDS["<|image_pad|>"]),
    ("qwen2_vl", "config.vision_config.hidden_size", 64),
    ("qwen2_vl", "config.vision_config.num_heads", 16),
    ("qwen2_5_vl", "config.vision_config.window_size", 14),
    ("qwen2_5_vl", "config.vision_config.fullatt_block_indexes", [-1]),
    ("qwen3_vl", "config.vision_config.out_hidden_size", ABSENT),
    ("qwen3_vl", "config.vision_config.deepstack_visual_indexes", [0, 3]),
    ("qwen3_vl", "config.vision_config.deepstack_visual_indexes", [2, 0]),
    ("qwen3_vl", "config.vision_config.num_position_embeddings", 50),
    ("qwen3_vl", "config.vision_config.spatial_merge_size", 2**20),
    ("qwen3_vl", "image.patch_size", 14),
    ("qwen3_vl", "image.merge_size", 1),
    ("qwen3_vl", "image.image_std", [0.5, 0, 0.5]),
    ("qwen3_vl", "image.size.longest_edge", 0),
    ("qwen3_vl", "video.temporal_patch_size", 1),
    ("qwen3_vl", "video.fps", 0),
    ("qwen3_vl_moe", "config.text_config.num_experts_per_tok", 7),
    ("qwen3_vl_moe", "config.text_config.decoder_sparse_step", 0),
]


@pytest.mark.parametrize(
    ("kind", "family", "path", "value"),
    [(Kind.UNSUPPORTED, *case) for case in UNSUPPORTED] + [(Kind.INVALID, *case) for case in INVALID],
)
def test_a_refusal_names_the_file_and_the_key(load, kind, family, path, value):
    file, key = path.split(".", 1)
    load(family, {path: value}).assert_refused(kind, f"/{FILES[file]}: {key} is ")


def test_refusals_that_take_two_keys(load):
    sliding = {"config.use_sliding_window": True, "config.max_window_layers": 2}
    load("qwen2", sliding).assert_refused(Kind.UNSUPPORTED, "use_sliding_window")
    load({"config.json": {"model_type": "qwen3_moe"}}).assert_refused(Kind.UNSUPPORTED, "norm_topk_prob")
    shallow = {"config.text_config.num_hidden_layers": 1}
    load("qwen3_vl", shallow).assert_refused(Kind.INVALID, "deepstack_visual_indexes", "only 1 layers")
    added_by_hand = {"config.rope_scaling": {"rope_type": "linear", "factor": 2}}
    load(configs("qwen3", "v5"), added_by_hand).assert_refused(Kind.INVALID, "hides the rope_theta")


@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        ({}, Kind.NOT_FOUND, "has no config.json"),
        ({"config.json": '{"model_type": "lla'}, Kind.INVALID, "config.json is not valid JSON"),
        ({"model-Q4_K_M.gguf": ""}, Kind.UNSUPPORTED, "GGUF"),
        ({"checkpoint-500": ""}, Kind.NOT_FOUND, "checkpoint-500"),
        (
            {"adapter_config.json": {"base_model_name_or_path": "a/b"}},
            Kind.UNSUPPORTED,
            "PEFT adapter for a/b",
        ),
        (
            {"config.json": configs("qwen2_vl")["config.json"]},
            Kind.NOT_FOUND,
            "preprocessor_config.json is missing",
        ),
    ],
)
def test_a_folder_that_is_no_model_says_what_it_is(load, files, kind, words):
    load(files).assert_refused(kind, words)


def test_an_unreadable_optional_file_is_not_taken_for_absent(build_dir, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', encoding="utf-8-sig")
    assert probe(build_dir, "config", tmp_path).value["family"] == "llama"
    optional = tmp_path / "generation_config.json"
    optional.symlink_to("../../blobs/gone")
    probe(build_dir, "config", tmp_path).assert_refused(Kind.NOT_FOUND, str(optional), "broken link")
    optional.unlink()
    os.mkfifo(optional)
    probe(build_dir, "config", tmp_path).assert_refused(Kind.INVALID, str(optional), "not a regular file")


def test_published_configs(build_dir, shared_dir: Path):
    for path in sorted(shared_dir.glob("checkpoints/*/config.json")):
        published, outcome = json.loads(path.read_text()), probe(build_dir, "config", path.parent)
        if published["model_type"] == "qwen3_5":
            outcome.assert_refused(Kind.UNSUPPORTED, "qwen3_5")
            continue
        assert outcome.value["decoder"]["hidden"] == published.get("text_config", published)["hidden_size"]
        assert outcome.value["tower"]["layers"] == published["vision_config"]["depth"]
        assert outcome.value["generation"]["eos"] == [151645, 151643]
