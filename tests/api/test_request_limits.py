"""What a request may reach, and how large it may be."""

import base64
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from support.library import Library
from support.media import write_picture

USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def library(build_dir, checkpoint):
    return Library(build_dir, checkpoint("qwen3_vl"))


@pytest.fixture
def site(tmp_path):
    """The URL of a loopback server for tmp_path."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_an_untrusted_request_reaches_only_what_the_options_allow(library, tmp_path, site):
    (tmp_path / "open").mkdir()
    inside, outside = (write_picture(tmp_path / name, 64, 64) for name in ("open/a.png", "b.png"))
    sources = [
        inside,
        outside,
        f"{site}/b.png",
        f"data:image/png;base64,{base64.b64encode(inside.read_bytes()).decode()}",
    ]

    def reached(*options):
        results = library.using(*options).each(
            "tokenize", *({"messages": [USER], "images": [s]} for s in sources)
        )
        return ["error" not in result for result in results]

    untrusted, private = ("untrusted", "true"), ("allow_private_media_urls", "true")
    assert reached() == [True, True, True, True]
    assert reached(*untrusted) == [False, False, False, True]
    assert reached(*untrusted, "allowed_local_media_path", inside.parent) == [True, False, False, True]
    assert reached(*untrusted, *private) == [False, False, True, True]
    listed = ("allowed_media_domains", "a.invalid")
    assert reached(*untrusted, *private, *listed) == [False, False, False, True]
    assert reached(*untrusted, *listed, "allowed_media_domains", "127.0.0.1") == [False, False, True, True]


def test_each_limit_is_stated_when_it_is_passed(library, tmp_path):
    def nested(levels):
        return {"messages": [USER], "metadata": json.loads("[" * levels + "]" * levels)}

    def showing(count, pixels, picture):
        kwargs = {"min_pixels": pixels, "max_pixels": pixels}
        return {"messages": [USER], "images": [picture] * count, "mm_processor_kwargs": kwargs}

    dot = write_picture(tmp_path / "dot.png", 32, 32)
    cases = [
        (nested(255), None),
        (nested(256), "metadata is nested past the limit of 256"),
        ({"messages": [USER] * 16384}, None),
        ({"messages": [USER] * 16385}, "limit of 16384"),
        (showing(4096, 1024, dot), None),
        (showing(4097, 1024, dot), "limit of 4096 pictures"),
        (showing(0, 1 << 20, dot) | {"videos": [[dot] * 2048]}, "media past the limit of 524288 tokens"),
    ]
    for result, (_, words) in zip(library.each("tokenize", *(case for case, _ in cases)), cases, strict=True):
        assert words in result["error"] if words else "error" not in result, result.get("error")


def test_pixels_to_decode_are_counted_before_a_video_is_decoded(library, tmp_path):
    frame = write_picture(tmp_path / "frame.png", 2048, 2048)
    video = {"video": [frame] * 4096, "max_pixels": 1024}
    [result] = library.each("tokenize", {"messages": [USER], "videos": [video]})
    assert "limit of 16384 megapixels" in result["error"]
