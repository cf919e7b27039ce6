"""Pooling requests, each with the prompts that its model's card spells out for it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from parity import cases
from support import media
from support.poolers import envelope
from support.program import Json

GOLDEN = Path(__file__).with_name("goldens") / "pooling.npz"
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
REPLY = "<|im_start|>assistant\n"


@dataclass(frozen=True)
class Prompt:
    text: str
    images: list[Path] = field(default_factory=list)
    video: Json | None = None


def turn(role: str, content: str) -> str:
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def asked(system: str, content: str, *images: Path, video: Json | None = None) -> Prompt:
    return Prompt(turn("system", system) + turn("user", content) + REPLY, list(images), video)


def write_cases(name: str, checkpoint: Path, folder: Path) -> list[tuple[Json, list[Prompt]]]:
    first, second, _ = cases.drawn_pictures(folder)
    frames = media.write_frames(folder / "frames", cases.pan(first, cases.resize_factor(checkpoint) or 32, 4))
    video: Json = {"type": "video", "video": [str(path) for path in frames], "fps": cases.FRAME_LIST_FPS}
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    about_picture = [{"role": "user", "content": [cases.text("See "), cases.image(second)]}]
    usual = "Represent the user's input."
    search = "<Instruct>: Given a search query, retrieve relevant candidates that answer the query.<Query>:"
    web = "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: "
    own: dict[str, list[tuple[Json, list[Prompt]]]] = {
        "vl_embedder": [
            (
                envelope(
                    "/v1/embeddings",
                    input=[
                        "A red cat.",
                        {"text": "Who?", "image": first, "instruction": " Find the owner "},
                        {"content": [video], "instruction": "找到它。"},
                    ],
                ),
                [
                    asked(usual, "A red cat."),
                    asked("Find the owner.", f"{IMAGE}Who?", first),
                    asked("找到它。", VIDEO, video=video),
                ],
            ),
            (envelope("/v1/embeddings", messages=about_picture), [asked(usual, f"See {IMAGE}", second)]),
        ],
        "text_embedder": [
            (envelope("/v1/embeddings", input="A red cat."), [Prompt("A red cat.")]),
            (
                envelope("/v1/embeddings", input=["Who?"], instruction="Find it"),
                [Prompt("Instruct: Find it\nQuery:Who?")],
            ),
        ],
        "vl_reranker": [
            (
                envelope(
                    "/v1/rerank",
                    query={"text": "A cat", "image": first},
                    documents=["It is red.", {"image": second}, {"content": [video]}],
                ),
                [
                    asked(JUDGE, f"{search}{IMAGE}A cat\n<Document>:It is red.", first),
                    asked(JUDGE, f"{search}{IMAGE}A cat\n<Document>:{IMAGE}", first, second),
                    asked(JUDGE, f"{search}{IMAGE}A cat\n<Document>:{VIDEO}", first, video=video),
                ],
            )
        ],
        "text_reranker": [
            (
                envelope("/v1/rerank", query="A cat", documents=["It is red.", "the light"]),
                [
                    Prompt(asked(JUDGE, f"{web}A cat\n<Document>: {text}").text + "<think>\n\n</think>\n\n")
                    for text in ("It is red.", "the light")
                ],
            )
        ],
        "classifier": [
            (
                envelope("/classify", input=["A red cat.", "Padded<|endoftext|>"]),
                [Prompt("A red cat."), Prompt("Padded<|endoftext|>")],
            )
        ],
        "reward_model": [
            (
                envelope("/classify", messages=chat),
                [Prompt(turn("user", "Why?") + turn("assistant", "Because."))],
            )
        ],
        "vl_classifier": [
            (envelope("/classify", messages=about_picture), [Prompt(turn("user", f"See {IMAGE}"), [second])])
        ],
    }
    return own[name]


def values_of(replies: list[Json]) -> NDArray[np.float64]:
    """A row for each prompt: its embedding, its relevance, or its logits and then its probabilities."""
    entries = [
        entry
        for reply in replies
        for entry in sorted(reply.get("data") or reply["results"], key=lambda entry: entry["index"])
    ]
    return np.array(
        [
            [entry["relevance_score"]]
            if "relevance_score" in entry
            else entry.get("embedding") or entry["logits"] + entry["probs"]
            for entry in entries
        ]
    )
