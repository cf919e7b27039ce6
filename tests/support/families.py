"""Each family's JSON files at a tiny size, in every spelling that transformers has saved."""

from copy import deepcopy
from dataclasses import dataclass, field

from support import vocabulary
from support.program import Json
from support.vocabulary import TOKEN_IDS


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str  # of transformers' class names
    text: Json  # the decoder's config, in the oldest spelling
    vision: Json = field(default_factory=dict)

    @property
    def is_qwen3(self) -> bool:
        return self.model_type.startswith("qwen3")

    @property
    def factor(self) -> int:
        """Pixels on the side of one image token."""
        return int(self.vision["patch_size"] * self.vision["spatial_merge_size"])

    @property
    def spellings(self) -> list[str]:
        """The published one first. "flat" is transformers 4.41's, "both" 4.52's and "nested" 4.57's."""
        if not self.vision:
            return ["flat", "v5"]
        return ["nested", "v5"] if self.is_qwen3 else ["flat", "both", "nested", "v5"]


def decoder(
    hidden: int, mlp: int, heads: int, kv_heads: int, theta: float, tied: bool, **more: object
) -> Json:
    return {
        "vocab_size": vocabulary.EMBEDDING_ROWS,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 3,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": theta,
        "tie_word_embeddings": tied,
        "bos_token_id": TOKEN_IDS["<|endoftext|>"],
        "eos_token_id": TOKEN_IDS["<|im_end|>"],
        **more,
    }


def tower(patch: int, **more: object) -> Json:
    shared = {"depth": 3, "num_heads": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}
    return {**shared, "patch_size": patch, **more}


def qwen3_tower(hidden: int, mlp: int, taps: list[int], position_side: int) -> Json:
    return tower(
        16,
        in_channels=3,
        hidden_size=hidden,
        intermediate_size=mlp,
        hidden_act="gelu_pytorch_tanh",
        deepstack_visual_indexes=taps,
        num_position_embeddings=position_side**2,
    )


def sectioned(*section: int) -> Json:
    return {"type": "mrope", "mrope_section": list(section)}


def interleaved(*section: int) -> Json:
    return {"rope_type": "default", "mrope_interleaved": True, "mrope_section": list(section)}


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 56,  # torch's grouped product needs a multiple of 8
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [1],
}
WINDOWS = {"window_size": 112, "fullatt_block_indexes": [1], "tokens_per_second": 2}

# Few sizes are multiples of a vector or a tile. Tower heads are 80, 80, 72 and 64 wide.
FAMILIES = {
    family.model_type: family
    for family in (
        Family(
            "qwen2_vl",
            "Qwen2VL",
            decoder(128, 212, 4, 2, 1e6, True, rope_scaling=sectioned(4, 6, 6)),
            tower(14, in_chans=3, embed_dim=160, mlp_ratio=2),
        ),
        Family(
            "qwen2_5_vl",
            "Qwen2_5_VL",
            decoder(144, 301, 3, 1, 1e6, False, rope_scaling=sectioned(6, 9, 9)),
            tower(14, in_chans=3, hidden_size=160, intermediate_size=171, hidden_act="silu", **WINDOWS),
        ),
        Family(
            "qwen3_vl",
            "Qwen3VL",
            decoder(104, 268, 4, 2, 5e6, True, head_dim=32, rope_scaling=interleaved(6, 5, 5)),
            qwen3_tower(144, 269, taps=[0, 2], position_side=48),
        ),
        Family(
            "qwen3_vl_moe",
            "Qwen3VLMoe",
            decoder(96, 140, 6, 1, 5e6, False, head_dim=32, rope_scaling=interleaved(6, 5, 5), **EXPERTS),
            qwen3_tower(128, 172, taps=[1], position_side=7),
        ),
        Family("qwen2", "Qwen2", decoder(112, 187, 7, 1, 1e6, True)),
        Family("qwen3", "Qwen3", decoder(88, 260, 4, 2, 1e6, False, head_dim=128)),
        Family("llama", "Llama", decoder(192, 333, 3, 3, 5e5, False, rope_scaling=LLAMA3_ROPE)),
    )
}
VISION_FAMILIES = [name for name, family in FAMILIES.items() if family.vision]
TEXT_FAMILIES = [name for name, family in FAMILIES.items() if not family.vision]

VISION_TOKEN_IDS = {
    "image_token_id": TOKEN_IDS["<|image_pad|>"],
    "video_token_id": TOKEN_IDS["<|video_pad|>"],
    "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
    "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
}


def rename(config: Json, old: str, new: str) -> None:
    if old in config:
        config[new] = config.pop(old)


def respell(text: Json, vision: Json, spelling: str) -> None:
    """Bring the two parts of a config from the oldest spelling to a later one."""
    if spelling == "flat":
        return
    if text.get("rope_scaling", {}).get("type") == "mrope":
        text["rope_scaling"] |= {"type": "default", "rope_type": "default"}
    rename(vision, "in_chans", "in_channels")
    if spelling == "both":
        return
    rename(text, "torch_dtype", "dtype")
    if spelling == "v5":
        rope = text.pop("rope_scaling", {"rope_type": "default"})
        text["rope_parameters"] = {**rope, "rope_theta": text.pop("rope_theta")}
        rename(text, "num_experts", "num_local_experts")


def model_config(family: Family, spelling: str, torch_dtype: str) -> Json:
    text, vision = deepcopy(family.text) | {"torch_dtype": torch_dtype}, deepcopy(family.vision)
    respell(text, vision, spelling)
    kind = "ForConditionalGeneration" if vision else "ForCausalLM"
    config: Json = {"architectures": [family.prefix + kind], "model_type": family.model_type}
    if not vision:
        return config | text

    vision["hidden_size" if "embed_dim" in vision else "out_hidden_size"] = text["hidden_size"]
    config |= {**VISION_TOKEN_IDS, "vision_config": vision}
    nested = {**text, "model_type": family.model_type + "_text"}
    if spelling == "flat":
        return config | text
    if spelling == "both":
        return config | text | {"text_config": nested | {"image_token_id": None, "video_token_id": None}}
    return config | {"text_config": nested, "tie_word_embeddings": text["tie_word_embeddings"]}


def processor_files(family: Family, spelling: str) -> dict[str, Json]:
    """The published pixel limits and normalisation."""

    def size(low: int, high: int) -> Json:
        return {"size": {"shortest_edge": low, "longest_edge": high}}

    shared: Json = {"patch_size": family.vision["patch_size"], "temporal_patch_size": 2, "merge_size": 2}
    if family.is_qwen3:
        shared |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        image = shared | size(65536, 16777216)
        video = shared | size(4096, 25165824) | {"video_processor_type": "Qwen3VLVideoProcessor"}
    else:
        shared["image_mean"] = [0.48145466, 0.4578275, 0.40821073]
        shared["image_std"] = [0.26862954, 0.26130258, 0.27577711]
        old_limits = {"min_pixels": 3136, "max_pixels": 12845056}
        image = shared | (old_limits if spelling in ("flat", "both") else size(*old_limits.values()))
        video = image | {"video_processor_type": "Qwen2VLVideoProcessor"}
    image |= {"image_processor_type": "Qwen2VLImageProcessor"}

    named = {"processor_class": family.prefix.removesuffix("Moe") + "Processor"}
    if spelling == "v5":
        return {"processor_config.json": {**named, "image_processor": image, "video_processor": video}}
    if spelling == "flat":
        return {"preprocessor_config.json": image | named}
    return {"preprocessor_config.json": image | named, "video_preprocessor_config.json": video | named}


def metadata_files(family: Family, spelling: str, torch_dtype: str) -> dict[str, Json | str]:
    """Every file but the weights, by name."""
    if spelling not in family.spellings:
        raise ValueError(f"{family.model_type} is spelled {family.spellings}, not {spelling!r}")
    stops = [TOKEN_IDS["<|im_end|>"], TOKEN_IDS["<|endoftext|>"]]
    tokenizer: Json = {
        "tokenizer_class": "PreTrainedTokenizerFast" if family.model_type == "llama" else "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    files: dict[str, Json | str] = {
        "config.json": model_config(family, spelling, torch_dtype),
        "generation_config.json": {"do_sample": True, "temperature": 0.7, "eos_token_id": stops},
        "tokenizer.json": vocabulary.tokenizer_json(),
        "tokenizer_config.json": tokenizer,
    }
    if family.vision:
        files |= processor_files(family, spelling)
    if spelling == "v5":
        return files | {"chat_template.jinja": vocabulary.CHAT_TEMPLATE}

    tokenizer["added_tokens_decoder"] = vocabulary.added_tokens()
    if family.vision:
        return files | {"chat_template.json": {"chat_template": vocabulary.CHAT_TEMPLATE}}
    tokenizer["chat_template"] = vocabulary.CHAT_TEMPLATE
    return files
