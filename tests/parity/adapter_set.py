"""The adapters, and the request, behind goldens/adapters.npz. Each covers one kind of change."""

from pathlib import Path

from parity import cases
from parity.golden_set import golden_path
from support import adapters as on
from support import media
from support.program import Json

GOLDEN = golden_path("adapters")
TOP = 2

# Name: (family, options of write_adapter). qwen2_vl, qwen3_vl and qwen2 have tied heads.
KINDS: dict[str, tuple[str, Json]] = {
    "decoder": ("qwen3_vl", {}),
    "one_of_qkv": ("qwen3_vl", {"targets": r".*\.1\.(self_attn\.k|mlp\.up)_proj", "rank": 1}),
    "vision_block": ("qwen3_vl", {"targets": r".*blocks\.1\..*"}),
    "merger": ("qwen3_vl", {"targets": on.MERGER}),
    "deepstack_merger": ("qwen3_vl", {"targets": on.DEEPSTACK}),
    "patch_embedding": ("qwen3_vl", {"targets": on.PATCH}),
    "positions": ("qwen3_vl", {"targets": on.POSITIONS}),
    "tied_embedding": ("qwen3_vl", {"targets": on.EMBEDDING}),
    "tied_head": ("qwen3_vl", {"targets": on.HEAD}),
    "dora_tied": ("qwen3_vl", {"targets": on.EVERYTHING, "use_dora": True}),
    "saved_modules": (
        "qwen3_vl",
        {"modules_to_save": ["merger", "input_layernorm", "embed_tokens", "pos_embed"]},
    ),
    "experts": ("qwen3_vl_moe", {"targets": on.EXPERTS}),
    "experts_gate_up": ("qwen3_vl_moe", {"targets": r".*experts\.gate_up_proj"}),
    "router": ("qwen3_vl_moe", {"targets": on.ROUTER, "alpha_pattern": {"2.mlp.gate.weight": 3}}),
    "moe_everything": (
        "qwen3_vl_moe",
        {
            "targets": on.EVERYTHING,
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"gate_up_proj": 5},
        },
    ),
    "saved_experts": ("qwen3_vl_moe", {"targets": r".*q_proj", "modules_to_save": ["experts", "lm_head"]}),
    "dora": ("qwen2_5_vl", {"targets": on.EVERYTHING, "use_dora": True}),
    "patterns": (
        "qwen2_5_vl",
        {
            "targets": on.EVERYTHING,
            "use_rslora": True,
            "lora_alpha": 4,
            "rank_pattern": {r"0\.self_attn\.[qk]_proj": 7, "q_proj": 2, "proj": 3},
            "alpha_pattern": {"^lm_head": 1.5, r"blocks\..*": 2, "_proj": 100},
        },
    ),
    "all_biases": ("qwen2_vl", {"targets": on.TOWER_BLOCKS, "bias": "all"}),
    "lora_bias": (
        "qwen2_vl",
        {"targets": rf"{on.TOWER_BLOCKS}|.*[qv]_proj", "lora_bias": True, "bias": "lora_only"},
    ),
    "lora_bias_alone": ("llama", {"lora_bias": True}),
    "text_model": ("qwen2", {"targets": on.EVERYTHING, "rank": 19}),
}


def request(checkpoint: Path, folder: Path) -> Json:
    if cases.resize_factor(checkpoint) is None:
        return cases.conversation("Describe a photo.")
    picture = media.write_picture(folder / "picture.png", 150, 100)
    content = [cases.image(picture), cases.text("Describe the picture.")]
    return cases.conversation(content, min_pixels=4096, max_pixels=20000)
