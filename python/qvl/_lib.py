"""qvl.h through ctypes, which releases the GIL for every call."""

import ctypes
import functools
import json
import os
from collections.abc import Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from qvl.errors import Error, InvalidError, error_of


class Failure(ctypes.Structure):
    """qvl_error"""

    _fields_ = (("status", c_int), ("message", c_char * 1024))

    def exception(self) -> Error:
        code = library().qvl_status_name(self.status)
        return error_of(code.decode(), self.message.decode(errors="replace"))


class OptionInfo(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p), ("help", c_char_p))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class Event(IntEnum):
    NONE = 0
    PROGRESS = 1
    CHUNK = 2
    REPLY = 3
    ERROR = 4


DTYPES = {"F32": 1, "F16": 2, "BF16": 3}
PAUSE_MODES = {"abort": 1, "wait": 2, "keep": 3}

ProgressCallback = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_int64, c_int64)
NoticeCallback = CFUNCTYPE(None, c_void_p, c_char_p)
MediaReader = CFUNCTYPE(c_void_p, c_void_p, c_char_p, POINTER(c_int64))

HANDLE = c_void_p
TEXT = c_char_p
OWNED = c_void_p  # a `char *` for qvl_free
ERR = POINTER(Failure)

# The result, and then the arguments.
Prototypes = Mapping[str, Sequence[Any]]
PROTOTYPES: Prototypes = {
    "qvl_version": (TEXT,),
    "qvl_free": (None, OWNED),
    "qvl_status_name": (TEXT, c_int),
    "qvl_option_find": (POINTER(OptionInfo), TEXT),
    "qvl_options_create": (HANDLE, ERR),
    "qvl_options_destroy": (None, HANDLE),
    "qvl_options_set": (c_bool, HANDLE, TEXT, TEXT, ERR),
    "qvl_options_read": (c_bool, HANDLE, TEXT, ERR),
    "qvl_options_set_callbacks": (None, HANDLE, ProgressCallback, NoticeCallback, c_void_p),
    "qvl_join": (c_bool, HANDLE, ERR),
    "qvl_open": (HANDLE, HANDLE, ERR),
    "qvl_close": (None, HANDLE),
    "qvl_describe": (OWNED, HANDLE, ERR),
    "qvl_inspect": (OWNED, HANDLE, TEXT, ERR),
    "qvl_tokenize": (OWNED, HANDLE, TEXT, ERR),
    "qvl_detokenize": (OWNED, HANDLE, TEXT, ERR),
    "qvl_metrics": (OWNED, HANDLE, ERR),
    "qvl_load_adapter": (c_bool, HANDLE, TEXT, TEXT, c_bool, ERR),
    "qvl_unload_adapter": (c_bool, HANDLE, TEXT, ERR),
    "qvl_models": (OWNED, HANDLE, ERR),
    "qvl_submit": (HANDLE, HANDLE, TEXT, ERR),
    "qvl_submit_completion": (HANDLE, HANDLE, TEXT, ERR),
    "qvl_submit_embedding": (HANDLE, HANDLE, TEXT, ERR),
    "qvl_submit_rerank": (HANDLE, HANDLE, TEXT, ERR),
    "qvl_submit_classify": (HANDLE, HANDLE, TEXT, ERR),
    "qvl_request_prompt_tokens": (c_int64, HANDLE),
    "qvl_request_next": (c_int, HANDLE, c_int, POINTER(TEXT), ERR),
    "qvl_request_peek": (c_int, HANDLE, POINTER(c_int64)),
    "qvl_request_watch": (None, HANDLE, c_void_p, c_void_p),
    "qvl_request_cancel": (None, HANDLE),
    "qvl_request_close": (None, HANDLE),
    "qvl_set_media_reader": (None, HANDLE, MediaReader, c_void_p),
    "qvl_wake_descriptor": (None, c_void_p),
    "qvl_pause": (c_bool, HANDLE, c_int, ERR),
    "qvl_resume": (None, HANDLE),
    "qvl_is_paused": (c_bool, HANDLE),
    "qvl_sleep": (c_bool, HANDLE, c_int, ERR),
    "qvl_wake": (c_bool, HANDLE, ERR),
    "qvl_is_sleeping": (c_bool, HANDLE),
    "qvl_reset_caches": (c_bool, HANDLE, ERR),
    "qvl_update_begin": (HANDLE, HANDLE, ERR),
    "qvl_update_add": (c_bool, HANDLE, POINTER(Tensor), ERR),
    "qvl_update_write": (c_bool, HANDLE, c_void_p, c_int64, ERR),
    "qvl_update_read": (c_bool, HANDLE, TEXT, ERR),
    "qvl_update_stage": (OWNED, HANDLE, ERR),
    "qvl_update_commit": (OWNED, HANDLE, TEXT, ERR),
    "qvl_update_cancel": (None, HANDLE),
    "qvl_update_close": (None, HANDLE),
    "qvl_drop_staged": (None, HANDLE),
    "qvl_weights": (OWNED, HANDLE, ERR),
    "qvl_training_option_find": (POINTER(OptionInfo), TEXT),
    "qvl_training_options_create": (HANDLE, c_int, ERR),
    "qvl_training_check": (c_bool, HANDLE, ERR),
    "qvl_train": (c_bool, HANDLE, c_void_p, ERR),
}


def _library_path() -> str:
    """QVL_LIBRARY, or the one that pip put in the package, or that of `make` in a checkout."""
    if chosen := os.environ.get("QVL_LIBRARY"):
        return os.path.abspath(chosen)
    package = os.path.dirname(os.path.realpath(__file__))
    packaged, built = f"{package}/libqvl.so", os.path.normpath(f"{package}/../../build/libqvl.so")
    return built if os.path.exists(built) and not os.path.exists(packaged) else packaged


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded at its first use, so that a Client needs none of it."""
    path = _library_path()
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        advice = (
            f"Install the system library that is missing; `ldd {path}` lists all that it needs."
            if os.path.exists(path)
            else "Install qvl with pip, run `make` in its checkout, or set QVL_LIBRARY to a libqvl.so."
        )
        raise ImportError(f"qvl cannot load its library: {error}. {advice}", path=path) from None
    for name, (result, *arguments) in PROTOTYPES.items():
        if not hasattr(loaded, name):
            raise ImportError(f"{path} lacks {name}, so it is older than this package; build it again")
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def call(name: str, *arguments: object) -> Any:
    """Call a function that ends in `qvl_error *`, which is left out here, and raise its failure."""
    failure = Failure()
    result = getattr(library(), name)(*arguments, failure)
    if not result:
        raise failure.exception()
    return result


def call_text(name: str, *arguments: object) -> str:
    """The same for one that returns a `char *`."""
    pointer = call(name, *arguments)
    try:
        return ctypes.string_at(pointer).decode()
    finally:
        library().qvl_free(pointer)


def call_json(name: str, *arguments: object) -> Any:
    return json.loads(call_text(name, *arguments))


def c_string(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:  # C would read only the part before it
        raise InvalidError(f"{text!r} holds a NUL")
    return encoded
