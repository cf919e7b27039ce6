"""The other end of a LineEngine. It imports no package, as peers have environments of their own."""

import base64
import json
import os
import sys
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def serve(answer: Callable[[list[Json]], list[Json]]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for libraries that print
    for line in sys.stdin:
        for reply in answer(json.loads(line)):
            print(json.dumps(reply), file=replies, flush=True)


def parts_of(request: Json) -> list[Json]:
    [message] = request["messages"]
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def media_bytes(part: Json) -> bytes:
    return base64.b64decode(part[part["type"]]["url"].partition(",")[2])


def make_reply(texts: list[str], prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "choices": [{"message": {"content": text}, "finish_reason": "length"} for text in texts],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
    }
