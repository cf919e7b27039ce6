"""Loads a checkpoint in transformers. Only `make parity`, `make bench` and `make goldens` import this."""

from pathlib import Path
from typing import Any

import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_model(checkpoint: Path, dtype: str) -> Any:
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(checkpoint), "vision_config")
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(checkpoint, dtype=dtype, output_loading_info=True)
    if any(report.values()):  # transformers would carry on with random weights
        raise ValueError(f"transformers did not load {checkpoint} whole: {report}")
    return model.eval()
