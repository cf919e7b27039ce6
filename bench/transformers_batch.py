"""transformers behind the line protocol of `qvl batch -`: transformers_batch CHECKPOINT DTYPE."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.video_utils import load_video

from bench.worker import Json, make_reply, media_bytes, parts_of, serve
from support.transformers_model import load_model


def prepare(processor: Any, requests: list[Json]) -> Any:
    options: Json = {}

    def decoded(part: Json) -> Json:
        if part["type"] != "video_url":
            return part
        with tempfile.NamedTemporaryFile(suffix=".mp4") as clip:
            Path(clip.name).write_bytes(media_bytes(part))
            frames, metadata = load_video(clip.name, fps=processor.video_processor.fps, backend="pyav")
        options.update(video_metadata=[metadata], do_sample_frames=False)
        return {"type": "video", "video": frames}

    chats = [[{"role": "user", "content": [*map(decoded, parts_of(request))]}] for request in requests]
    return processor.apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def score(model: Any, processor: Any, inputs: Any) -> Json:
    ids = inputs["input_ids"][0]
    with torch.inference_mode():
        logits = model(**inputs, use_cache=False).logits[0].float()
        losses = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
    reply = make_reply([processor.decode(logits[-1].argmax())], len(ids), 1)
    return reply | {"prompt_logprobs": [None, *(-losses).tolist()]}


def answer(model: Any, processor: Any, requests: list[Json]) -> list[Json]:
    """The requests differ only in their messages, which are of one length."""
    first = requests[0]
    if "tokenize" in first:
        [encoding] = processor.tokenizer.backend_tokenizer.encode_batch_fast([first["tokenize"]])
        return [{"count": len(encoding.ids)}]
    inputs = prepare(processor, requests)
    if "prompt_logprobs" in first:
        return [score(model, processor, inputs)]
    sampling = {key: first[key] for key in ("temperature", "top_k", "top_p")}
    sequences = model.generate(
        **inputs,
        min_new_tokens=first["max_tokens"],
        max_new_tokens=first["max_tokens"],
        num_return_sequences=first["n"],
        do_sample=first["temperature"] > 0,
        **(sampling if first["temperature"] > 0 else {}),
    )
    prompt_tokens = inputs["input_ids"].shape[1]
    return [
        make_reply(processor.batch_decode(completions), prompt_tokens, completions.numel())
        for completions in sequences[:, prompt_tokens:].split(first["n"])
    ]


def main() -> None:
    checkpoint, dtype = sys.argv[1:]
    model = load_model(Path(checkpoint), dtype)
    serve(partial(answer, model, transformers.AutoProcessor.from_pretrained(checkpoint)))


if __name__ == "__main__":
    main()
