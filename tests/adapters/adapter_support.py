"""What the adapter tests share."""

from pathlib import Path

from support.adapters import PREFIX
from support.program import Json

LAYER = f"{PREFIX}model.language_model.layers.0"
SCORING = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 3, "ignore_eos": True}


def serving(**adapters: Path) -> list[str]:
    return [word for name, folder in adapters.items() for word in ("--lora-modules", f"{name}={folder}")]


def ask(content: str | list[Json], model: str | None = None, **more: object) -> Json:
    named = {"model": model} if model else {}
    return {"messages": [{"role": "user", "content": content}], **SCORING, **named, **more}


def bits(reply: Json) -> Json:
    """The sampled tokens with their log-probabilities, whose digits round-trip a float32."""
    return reply["choices"][0]["logprobs"]["content"]
