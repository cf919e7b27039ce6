"""Random weights for a family, under transformers 5's names, with one tensor an expert's matrix.

Norms and biases are random too, and matrices keep activations near unit size, so a dropped bias or a
wrong position moves the log-probabilities. Every value is exact in both bfloat16 and float16.
"""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from support.families import Family
from support.program import Json

Tensors = dict[str, NDArray[np.float32]]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

DECODER = "model.language_model."
TOWER = "model.visual."
OUTLIER_GAIN = 64
# float16's smallest step, which a weight must still be a multiple of once divided by the gain.
WEIGHT_STEP = 2.0**-24 * OUTLIER_GAIN


def noise(label: str, *shape: int) -> NDArray[np.float64]:
    """Roughly normal values that depend on the label alone, whatever numpy's generators do."""
    stream = hashlib.shake_128(label.encode()).digest(6 * math.prod(shape))
    uniform = np.frombuffer(stream, "<i2").reshape(3, *shape)
    return np.asarray(uniform.sum(axis=0, dtype=np.int32) / 32768, np.float64)


def linear(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def norm(name: str, width: int, bias: bool = False) -> Shapes:
    yield f"{name}.weight", (width,)
    if bias:
        yield f"{name}.bias", (width,)


def gated_mlp(name: str, hidden: int, inner: int, bias: bool = False) -> Shapes:
    yield from linear(f"{name}.gate_proj", inner, hidden, bias)
    yield from linear(f"{name}.up_proj", inner, hidden, bias)
    yield from linear(f"{name}.down_proj", hidden, inner, bias)


def attention_shapes(name: str, family: Family) -> Shapes:
    text = family.text
    hidden, heads, kv_heads = text["hidden_size"], text["num_attention_heads"], text["num_key_value_heads"]
    head = text.get("head_dim", hidden // heads)
    bias = text.get("attention_bias", False)
    for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
        yield from linear(f"{name}.{part}_proj", count * head, hidden, bias or "qwen2" in family.model_type)
    yield from linear(f"{name}.o_proj", hidden, heads * head, bias)
    if family.is_qwen3:
        yield from norm(f"{name}.q_norm", head)
        yield from norm(f"{name}.k_norm", head)


def is_sparse(text: Json, layer: int) -> bool:
    if "num_experts" not in text or layer in text["mlp_only_layers"]:
        return False
    return bool((layer + 1) % text["decoder_sparse_step"] == 0)


def decoder_shapes(family: Family) -> Shapes:
    text = family.text
    hidden = text["hidden_size"]
    yield f"{DECODER}embed_tokens.weight", (text["vocab_size"], hidden)
    for layer in range(text["num_hidden_layers"]):
        name = f"{DECODER}layers.{layer}"
        yield from norm(f"{name}.input_layernorm", hidden)
        yield from attention_shapes(f"{name}.self_attn", family)
        yield from norm(f"{name}.post_attention_layernorm", hidden)
        if is_sparse(text, layer):
            yield from linear(f"{name}.mlp.gate", text["num_experts"], hidden, False)
            for expert in range(text["num_experts"]):
                yield from gated_mlp(f"{name}.mlp.experts.{expert}", hidden, text["moe_intermediate_size"])
        else:
            yield from gated_mlp(
                f"{name}.mlp", hidden, text["intermediate_size"], text.get("mlp_bias", False)
            )
    yield from norm(f"{DECODER}norm", hidden)
    if not text["tie_word_embeddings"]:
        yield "lm_head.weight", (text["vocab_size"], hidden)


def tower_shapes(family: Family) -> Shapes:
    vision = family.vision
    hidden = vision.get("embed_dim") or vision["hidden_size"]
    inner = vision.get("intermediate_size") or hidden * vision["mlp_ratio"]
    merged = hidden * vision["spatial_merge_size"] ** 2
    is_gated = family.model_type == "qwen2_5_vl"  # it also has RMSNorm, so no bias there

    def merger(name: str, norm_width: int) -> Shapes:
        parts = ("norm", "linear_fc1", "linear_fc2") if family.is_qwen3 else ("ln_q", "mlp.0", "mlp.2")
        yield from norm(f"{name}.{parts[0]}", norm_width, not is_gated)
        yield from linear(f"{name}.{parts[1]}", merged, merged, True)
        yield from linear(f"{name}.{parts[2]}", family.text["hidden_size"], merged, True)

    patch = vision["patch_size"]
    yield f"{TOWER}patch_embed.proj.weight", (hidden, 3, vision["temporal_patch_size"], patch, patch)
    if family.is_qwen3:
        yield f"{TOWER}patch_embed.proj.bias", (hidden,)
        yield f"{TOWER}pos_embed.weight", (vision["num_position_embeddings"], hidden)
    for block in range(vision["depth"]):
        name = f"{TOWER}blocks.{block}"
        yield from norm(f"{name}.norm1", hidden, not is_gated)
        yield from linear(f"{name}.attn.qkv", 3 * hidden, hidden, True)
        yield from linear(f"{name}.attn.proj", hidden, hidden, True)
        yield from norm(f"{name}.norm2", hidden, not is_gated)
        if is_gated:
            yield from gated_mlp(f"{name}.mlp", hidden, inner, True)
        else:
            stem = f"{name}.mlp.linear_fc" if family.is_qwen3 else f"{name}.mlp.fc"
            yield from linear(f"{stem}1", inner, hidden, True)
            yield from linear(f"{stem}2", hidden, inner, True)
    yield from merger(f"{TOWER}merger", hidden)
    for tap in range(len(vision.get("deepstack_visual_indexes", []))):
        yield from merger(f"{TOWER}deepstack_merger_list.{tap}", merged)


def round_to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    bits = values.view(np.uint32)
    return ((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)).view(np.float32)


def random_tensor(name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    values = noise(f"{seed} {name}", *shape)
    if len(shape) == 1:
        values = values * 0.1 + name.endswith("weight")
    elif "pos_embed" in name:
        values *= 0.5
    else:
        gain = 3 if "embed_tokens" in name or "lm_head" in name else 1
        values *= gain / math.sqrt(math.prod(shape[1:]))
    return round_to_bfloat16((np.rint(values / WEIGHT_STEP) * WEIGHT_STEP).astype(np.float32))


# In a block, the module that makes an activation and the matrices that read it.
FEEDS = (
    ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
    ("up_proj", ["down_proj"]),
    ("norm1", ["attn.qkv"]),
    ("norm2", ["mlp.fc1"]),
    ("norm2", ["mlp.linear_fc1"]),
    ("norm2", ["mlp.gate_proj", "mlp.up_proj"]),
)


def add_outliers(tensors: Tensors) -> None:
    """Make 1 in 200 inputs of most matrices 64 times larger, leaving the function unchanged."""
    for source, readers in FEEDS:
        for name in [name for name in tensors if name.endswith(f".{source}.weight")]:
            block = name.removesuffix(f"{source}.weight")
            if not all(f"{block}{reader}.weight" in tensors for reader in readers):
                continue
            width = len(tensors[name])
            channels = np.argsort(noise(f"outliers {name}", width), kind="stable")[: max(1, width // 200)]
            for scaled in {name, f"{block}{source}.bias"} & tensors.keys():
                tensors[scaled][channels] *= OUTLIER_GAIN
            for reader in readers:
                tensors[f"{block}{reader}.weight"][:, channels] /= OUTLIER_GAIN


def random_tensors(family: Family, seed: int) -> Tensors:
    shapes = [*decoder_shapes(family), *(tower_shapes(family) if family.vision else ())]
    return {name: random_tensor(name, shape, seed) for name, shape in shapes}
