"""What transformers gives for pooling_set's prompts, in float32 and in bfloat16."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from parity import pooling_set
from parity.reference import load_processor, products_for, video_arguments
from support.poolers import POOLERS, write_pooler
from support.transformers_model import load_model


def inputs_of(processor: Any, prompt: pooling_set.Prompt) -> Any:
    arguments = video_arguments(processor, prompt.video) if prompt.video else {}
    if prompt.images:
        arguments["images"] = [Image.open(path) for path in prompt.images]
    return processor(text=[prompt.text], return_tensors="pt", **arguments)


def load(name: str, checkpoint: Path, dtype: str) -> Any:
    if name.endswith("reranker"):
        return load_model(checkpoint, dtype)
    has_head = not name.endswith("embedder") and name != "vl_classifier"  # transformers has none for that
    loader = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    model, report = loader.from_pretrained(checkpoint, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"], report
    return model.eval()


def pool(name: str, checkpoint: Path, model: Any, processor: Any, prompt: pooling_set.Prompt) -> Any:
    output = model(**inputs_of(processor, prompt), use_cache=False)
    if name.endswith("embedder"):
        return torch.nn.functional.normalize(output.last_hidden_state[0, -1].double(), dim=0)
    if name.endswith("reranker"):
        answers = getattr(processor, "tokenizer", processor).convert_tokens_to_ids(["yes", "no"])
        return output.logits[0, -1, answers].double().softmax(0)[:1]
    if name == "vl_classifier":
        head = load_file(checkpoint / "model.safetensors")["score.weight"].to(model.dtype)
        logits = (output.last_hidden_state[:, -1] @ head.T)[0].double()
        return torch.cat([logits, logits.sigmoid()])
    logits = output.logits[0].double()
    return torch.cat([logits, logits if name == "reward_model" else logits.softmax(0)])


def write_goldens() -> None:
    arrays = {}
    for name in POOLERS:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = write_pooler(Path(folder, "model"), name)
            prompts = [
                one for _, own in pooling_set.write_cases(name, checkpoint, Path(folder)) for one in own
            ]
            processor = load_processor(checkpoint)
            for dtype in ("float32", "bfloat16"):
                model = load(name, checkpoint, dtype)
                with torch.no_grad(), products_for(model):
                    rows = [pool(name, checkpoint, model, processor, prompt) for prompt in prompts]
                arrays[f"{name}.{dtype}"] = torch.stack(rows).float().numpy()
    np.savez_compressed(pooling_set.GOLDEN, **arrays)
