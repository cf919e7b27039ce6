"""What is timed. Every engine gets the same requests, and no two requests share a picture or a prompt."""

import base64
import io
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.engines import BenchError, Engine, Room
from support.media import draw_picture
from support.program import Json

# 15 tokens, which Qwen3-VL's template makes 25.
QUESTION = "What is in this image? Describe the shapes and colours that you see."
DECODE_TOKENS = 64
ROLLOUT_SAMPLES, ROLLOUT_TOKENS = 8, 64
PICTURES = {"photo": (640, 480), "page": (1024, 1024), "rollout": (448, 448)}
# Stated in full, since each engine has defaults of its own.
PLAIN_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Sample:
    value: float
    prompt_tokens: int


def about_picture(width: int, height: int, serial: int) -> list[Json]:
    jpeg = io.BytesIO()
    draw_picture(width, height, variant=serial).save(jpeg, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]


def story(label: str, serial: int) -> str:
    return f"{label}{serial:04}: write a long story about a lighthouse."


def make_request(
    content: str | list[Json], tokens: int, n: int = 1, temperature: float = 0, fields: Json | None = None
) -> Json:
    messages = [{"role": "user", "content": content}]
    request = {"messages": messages, "max_tokens": tokens, "n": n, "temperature": temperature}
    return request | PLAIN_SAMPLING | (fields or {})


def check_reply(request: Json, reply: Json) -> None:
    if "error" in reply:
        raise BenchError(str(reply["error"]))
    n, tokens, usage = request["n"], request["max_tokens"], reply["usage"]
    endings = [choice["finish_reason"] for choice in reply["choices"]]
    # Some servers count one choice's tokens only.
    if endings != ["length"] * n or usage["completion_tokens"] not in (tokens, n * tokens):
        raise BenchError(f"asked for {n} x {tokens} tokens, and got {usage} ending in {endings}")
    if "prompt_logprobs" in request and len(reply.get("prompt_logprobs") or ()) != usage["prompt_tokens"]:
        raise BenchError("it did not score the whole prompt")


def time_requests(engine: Engine, requests: list[Json]) -> Sample:
    """Seconds until all the replies are there, once they are known to be what was asked."""
    began = time.perf_counter()
    replies = engine.ask_all(requests)
    seconds = time.perf_counter() - began
    for request, reply in zip(requests, replies, strict=True):
        check_reply(request, reply)
    return Sample(seconds, sum(reply["usage"]["prompt_tokens"] for reply in replies))


def time_request(
    engine: Engine,
    content: str | list[Json],
    tokens: int,
    n: int = 1,
    temperature: float = 0,
    fields: Json | None = None,
) -> Sample:
    return time_requests(engine, [make_request(content, tokens, n, temperature, fields)])


def warm_up(engine: Engine, serial: int) -> None:
    time_request(engine, about_picture(256, 256, serial), 4)


def photo(engine: Engine, serial: int) -> Sample:
    return time_request(engine, about_picture(*PICTURES["photo"], serial), 1)


def page(engine: Engine, serial: int) -> Sample:
    return time_request(engine, about_picture(*PICTURES["page"], serial), 1)


def decode(engine: Engine, serial: int, fields: Json | None = None) -> Sample:
    """The time for a prompt of the same length and its first token is taken off."""
    first = time_request(engine, story("1", serial), 1, fields=fields)
    whole = time_request(engine, story("2", serial), 1 + DECODE_TOKENS, fields=fields)
    return Sample(DECODE_TOKENS / (whole.value - first.value), whole.prompt_tokens)


def rollout(engine: Engine, serial: int) -> Sample:
    return time_request(
        engine, about_picture(*PICTURES["rollout"], serial), ROLLOUT_TOKENS, ROLLOUT_SAMPLES, temperature=1
    )


def start(engine: Engine, serial: int) -> Sample:
    """Takes an engine that is not running."""
    began = time.perf_counter()
    with engine:
        first = time_request(engine, story("3", serial), 1)
        return Sample(time.perf_counter() - began, first.prompt_tokens)


@dataclass(frozen=True)
class Workload:
    run: Callable[[Engine, int], Sample]
    unit: str = "s"
    room: Room = field(default_factory=Room)
    shallow: str | None = None  # the published model that it takes two layers of, or else the whole model
    is_large: bool = False  # and so is timed once


WORKLOADS = {
    "photo": Workload(photo),
    "page": Workload(page),
    "decode": Workload(decode, "tok/s"),
    "rollout": Workload(rollout, room=Room(ROLLOUT_SAMPLES, 4096, shares_prompt=True)),
    "start": Workload(start),
}
