"""A request, as Python users write it, to the JSON of docs/requests.md."""

import json
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from qvl._media import is_array, is_in_memory
from qvl.errors import Error, InvalidError

Json = dict[str, Any]
# A whole request; or a user's text, a list of messages, or token ids.
Request = Mapping[str, Any] | str | Sequence[Mapping[str, Any]] | Sequence[int]
# Gives the reference that stands for a path, a URL or media in memory.
Refer = Callable[[Any], str]


class Route(NamedTuple):
    """Where one kind of request goes: on a server, and in the library."""

    path: str
    function: str


CHAT = Route("/v1/chat/completions", "qvl_submit")
COMPLETION = Route("/v1/completions", "qvl_submit_completion")
EMBEDDING = Route("/v1/embeddings", "qvl_submit_embedding")
RERANK = Route("/v1/rerank", "qvl_submit_rerank")
CLASSIFY = Route("/classify", "qvl_submit_classify")

_ITEM_FIELDS = ("input", "query", "documents")
MEDIA_FIELDS = ("images", "image", "videos", "video")
_SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path")


def plain(value: Any) -> Any:
    """json's `default`: paths, NumPy's and torch's numbers, and the openai package's messages."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, range):
        return list(value)
    raise InvalidError(f"a {type(value).__name__} has no place here, as it has no form in JSON")


def chat_request(request: Any, fields: Mapping[str, Any]) -> Json:
    """`fields` override the request's own."""
    if isinstance(request, Mapping):
        return {**request, **fields}
    if isinstance(request, str):
        return {"messages": [{"role": "user", "content": request}], **fields}
    return {"prompt_token_ids" if _is_ids(request) else "messages": request, **fields}


def completion_request(request: Any, fields: Mapping[str, Any]) -> Json:
    return {**(request if isinstance(request, Mapping) else {"prompt": request}), **fields}


def either_request(request: Any, fields: Mapping[str, Any]) -> Json:
    """Token ids are a completion's prompt, and text is a user's message."""
    return (completion_request if _is_ids(request) else chat_request)(request, fields)


def is_completion(request: Json) -> bool:
    return request.get("prompt") is not None and request.get("messages") is None


def route_of(request: Json) -> Route:
    return COMPLETION if is_completion(request) else CHAT


def _is_list(value: Any) -> bool:
    """pandas gives Parquet's lists as arrays of objects."""
    return isinstance(value, list | tuple) or (is_array(value) and value.ndim == 1 and value.dtype == object)


def _is_ids(value: Any) -> bool:
    if is_array(value):
        return not _is_list(value)
    return isinstance(value, list | tuple | range) and len(value) > 0 and hasattr(value[0], "__index__")


def token_ids_of(values: Any) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise InvalidError("expected a text or a list of token ids") from None


def _with_references(value: Any, refer: Refer) -> Any:
    """`value` stands where a request takes media: a source, a list of them, or an object around one."""
    if isinstance(value, Mapping):
        if value.keys() <= {"bytes", "path"} and value.get("bytes") is not None:  # a data set's image
            return refer(value["bytes"])
        return {
            key: _with_references(item, refer) if key in _SOURCE_KEYS else item
            for key, item in value.items()
            if key != "bytes" or item is not None
        }
    if _is_list(value) or (is_array(value) and value.ndim > 3):
        return [_with_references(item, refer) for item in value]
    return refer(value) if isinstance(value, str | os.PathLike) or is_in_memory(value) else value


def _message_with_references(message: Any, refer: Refer) -> Any:
    content: Any = message.get("content") if isinstance(message, Mapping) else None
    if not _is_list(content):
        return message
    parts = [_with_references(part, refer) if isinstance(part, Mapping) else part for part in content]
    return {**message, "content": parts}


def _items_with_references(items: Any, refer: Refer) -> Any:
    """Of a pooling request. A picture in memory, or its path, is an item by itself."""
    if _is_list(items):
        return [_items_with_references(item, refer) for item in items]
    if isinstance(items, Mapping):
        return _message_with_references(_with_references(items, refer), refer)
    is_picture = items.ndim >= 3 if is_array(items) else is_in_memory(items) or isinstance(items, os.PathLike)
    return {"image": refer(items)} if is_picture else items


def _request_with_references(request: Json, refer: Refer) -> Json:
    body = dict(request)
    if is_array(body.get("videos")) and body["videos"].ndim == 4:  # one clip, not a list of pictures
        body["videos"] = [body["videos"]]
    for field in MEDIA_FIELDS:
        if field in body:
            body[field] = _with_references(body[field], refer)
    for field in _ITEM_FIELDS:
        if field in body:
            body[field] = _items_with_references(body[field], refer)
    if _is_list(body.get("messages")):
        body["messages"] = [_message_with_references(message, refer) for message in body["messages"]]
    return body


def encode(request: Json, refer: Refer) -> bytes:
    """What is malformed passes as it is, for the library to name."""
    try:
        body = _request_with_references(request, refer)
        return json.dumps(body, default=plain, allow_nan=False, separators=(",", ":")).encode()
    except Error:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"the request cannot be written as JSON: {error}") from None
