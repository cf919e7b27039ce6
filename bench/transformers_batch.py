"""transformers behind the line protocol of `qvl batch -`: transformers_batch CHECKPOINT DTYPE."""

import json
import sys
from pathlib import Path
from typing import Any

import transformers

from support.program import Json
from support.transformers_model import load_model


def answer(model: Any, processor: Any, request: Json) -> Json:
    for message in request["messages"]:
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    inputs = processor.apply_chat_template(
        request["messages"], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    sampling = {key: request[key] for key in ("temperature", "top_k", "top_p")}
    sequences = model.generate(
        **inputs,
        min_new_tokens=request["max_tokens"],
        max_new_tokens=request["max_tokens"],
        num_return_sequences=request["n"],
        do_sample=request["temperature"] > 0,
        **(sampling if request["temperature"] > 0 else {}),
    )
    prompt_tokens = inputs["input_ids"].shape[1]
    completions = sequences[:, prompt_tokens:]
    return {
        "choices": [
            {"message": {"role": "assistant", "content": text}, "finish_reason": "length"}
            for text in processor.batch_decode(completions)
        ],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completions.numel()},
    }


def main() -> None:
    checkpoint, dtype = sys.argv[1:]
    model = load_model(Path(checkpoint), dtype)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    for line in sys.stdin:
        print(json.dumps(answer(model, processor, json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
