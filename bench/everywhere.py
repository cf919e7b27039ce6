"""Inputs far from the headline ones, on two layers of true width, where each shows its own costs."""

import base64
import sysconfig
import tempfile
import time
from functools import cache
from pathlib import Path

from PIL import ImageChops

from bench.engines import Engine, Room
from bench.workloads import (
    DECODE_TOKENS,
    PICTURES,
    QUESTION,
    Sample,
    Workload,
    about_picture,
    make_request,
    story,
    time_request,
    time_requests,
)
from parity.subjects import QWEN3, QWEN3_MOE, QWEN25
from support.media import H264, draw_picture, write_clip

STREAMS, REPLY_TOKENS = 64, 32
LONG_PROMPT_TOKENS = 16000


@cache
def source_code() -> str:
    """10 MB that every machine with Python has."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    return b"".join(path.read_bytes() for path in paths)[:10_000_000].decode(errors="ignore")


def words(tokens: int, serial: int) -> str:
    """Each word is a token of Qwen's, and the serial takes four."""
    known = [word for word in QUESTION.split() if word.islower() and word.isalpha()]
    return f"{serial:04} " + " ".join(known[index * index // 7 % len(known)] for index in range(tokens - 4))


@cache
def clip_url(serial: int) -> str:
    """A minute of 640 x 360 at 30 frames a second, panning over a picture."""
    picture = draw_picture(640, 360, serial)
    frames = [ImageChops.offset(picture, step, step // 3) for step in range(60 * 30)]
    with tempfile.TemporaryDirectory() as folder:
        clip = write_clip(Path(folder, "clip.mp4"), frames, 30, [*H264, "-preset", "veryfast"])
        return "data:video/mp4;base64," + base64.b64encode(clip.read_bytes()).decode()


def icon(engine: Engine, serial: int) -> Sample:
    return time_request(engine, about_picture(64, 64, serial + 100), 1)


def large_photo(engine: Engine, serial: int) -> Sample:
    return time_request(engine, about_picture(4000, 3000, serial), 1)


def album(engine: Engine, serial: int) -> Sample:
    pictures = [about_picture(*PICTURES["photo"], 8 * serial + index)[0] for index in range(8)]
    return time_request(engine, [*pictures, {"type": "text", "text": QUESTION}], 1)


def video(engine: Engine, serial: int) -> Sample:
    clip = {"type": "video_url", "video_url": {"url": clip_url(serial)}}
    return time_request(engine, [clip, {"type": "text", "text": QUESTION}], 1)


def long_prompt(engine: Engine, serial: int) -> Sample:
    return time_request(engine, words(LONG_PROMPT_TOKENS, serial), 1)


def long_decode(engine: Engine, serial: int) -> Sample:
    """The prompt comes from the engine's cache, where `long_prompt` may have left it already."""
    long_prompt(engine, serial)
    first = long_prompt(engine, serial)
    whole = time_request(engine, words(LONG_PROMPT_TOKENS, serial), 1 + DECODE_TOKENS)
    return Sample(DECODE_TOKENS / (whole.value - first.value), whole.prompt_tokens)


def streams(engine: Engine, serial: int) -> Sample:
    prompts = [story(f"{index:02}", serial) for index in range(STREAMS)]
    return time_requests(engine, [make_request(prompt, REPLY_TOKENS) for prompt in prompts])


def photo_and_reply(engine: Engine, serial: int) -> Sample:
    return time_request(engine, about_picture(*PICTURES["photo"], serial), REPLY_TOKENS)


def score(engine: Engine, serial: int) -> Sample:
    return time_request(engine, words(512, serial + 1), 1, fields={"prompt_logprobs": 0})


def top_p(engine: Engine, serial: int) -> Sample:
    return time_request(engine, story("9", serial), DECODE_TOKENS, temperature=1, fields={"top_p": 0.95})


def tokenize(engine: Engine, serial: int) -> Sample:
    text, began = source_code(), time.perf_counter()
    count = engine.count_tokens(text)
    return Sample(time.perf_counter() - began, count)


LONG = Room(tokens=16384)
WORKLOADS = {
    "icon": Workload(icon, shallow=QWEN3),
    "top-p": Workload(top_p, shallow=QWEN3),
    "score": Workload(score, shallow=QWEN3),
    "tokenize": Workload(tokenize, shallow=QWEN3, is_large=True),
    "12-megapixels": Workload(large_photo, "s", Room(tokens=8192), QWEN3, is_large=True),
    "8-images": Workload(album, "s", LONG, QWEN3, is_large=True),
    "video": Workload(video, "s", LONG, QWEN3, is_large=True),
    "long-prompt": Workload(long_prompt, "s", LONG, QWEN3, is_large=True),
    "long-decode": Workload(long_decode, "tok/s", LONG, QWEN3, is_large=True),
    "64-streams": Workload(streams, "s", Room(STREAMS, 8192), QWEN3, is_large=True),
    "qwen2.5-vl": Workload(photo_and_reply, shallow=QWEN25),
    "experts": Workload(photo_and_reply, shallow=QWEN3_MOE),
}
