"""Tiny embedders, rerankers and classifiers, in the forms that they are published in."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from support.checkpoints import Draft, write_checkpoint
from support.program import Json
from support.vocabulary import TOKEN_IDS
from support.weights import round_to_bfloat16

END = "<|endoftext|>"
MODULES = [
    {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
    for index, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling"), ("2", "Normalize")])
]


def as_embedder(draft: Draft) -> None:
    """No head, and a tokenizer that ends every text with END."""
    draft.tensors.pop("lm_head.weight", None)
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": END, "type_id": 0}}
    draft.files["tokenizer.json"]["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [text, end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}, end],
        "special_tokens": {END: {"id": END, "ids": [TOKEN_IDS[END]], "tokens": [END]}},
    }
    draft.files["modules.json"] = MODULES
    draft.files["1_Pooling/config.json"] = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def as_reranker(draft: Draft) -> None:
    """The words "yes" and "no" take the ids of two bytes that no UTF-8 holds."""
    vocabulary = draft.files["tokenizer.json"]["model"]["vocab"]
    vocabulary["yes"], vocabulary["no"] = vocabulary.pop("þ"), vocabulary.pop("ÿ")


def as_classifier(labels: list[str], settings: Json, draft: Draft) -> None:
    draft.tensors.pop("lm_head.weight", None)
    width = draft.config.get("text_config", draft.config)["hidden_size"]
    head = np.random.default_rng(0).normal(0, width**-0.5, (len(labels), width)).astype(np.float32)
    draft.tensors["score.weight"] = round_to_bfloat16(head)
    name = draft.config["architectures"][0].partition("For")[0]
    draft.config["architectures"] = [f"{name}ForSequenceClassification"]
    draft.config.update(id2label=dict(enumerate(labels)), pad_token_id=TOKEN_IDS[END], **settings)


POOLERS: dict[str, tuple[str, Callable[[Draft], None]]] = {
    "vl_embedder": ("qwen3_vl_moe", as_embedder),
    "text_embedder": ("qwen3", as_embedder),
    "vl_reranker": ("qwen3_vl", as_reranker),
    "text_reranker": ("qwen3", as_reranker),
    "classifier": ("qwen2", partial(as_classifier, ["cat", "dog", "überall"], {})),
    "reward_model": ("llama", partial(as_classifier, ["reward"], {"problem_type": "regression"})),
    "vl_classifier": (
        "qwen2_5_vl",
        partial(as_classifier, ["red", "round"], {"problem_type": "multi_label_classification"}),
    ),
}


def write_pooler(folder: Path, name: str) -> Path:
    family, edit = POOLERS[name]
    return write_checkpoint(folder, family, edit=edit)


def envelope(url: str, **body: object) -> Json:
    """A line for `qvl batch`."""
    return {"method": "POST", "url": url, "body": body}
