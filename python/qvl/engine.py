"""A model in this process."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import TracebackType
from typing import Any, Literal, TypeVar

from qvl import _lib
from qvl._calls import Call, Progress, current_call
from qvl._handles import EngineHandle, UpdateHandle
from qvl._lib import c_string, call, call_json, call_text, library
from qvl._media import file_bytes
from qvl._options import native_options
from qvl._request import Json, Route, encode
from qvl._submitted import Submitted
from qvl._tensors import Block, NamedTensor, NamedTensors, each_tensor
from qvl.errors import InvalidError
from qvl.service import PathLike, PauseMode, Pending, Service, Window

T = TypeVar("T")

# The window of `qvl batch`.
_REQUESTS_PER_SEQUENCE = 4
_LEAST_PROMPT_TOKENS = 1 << 16
_STEPS_OF_PROMPT_TOKENS = 32


class _Lent(threading.local):
    """The media in memory of the request that this thread is submitting. "memory:3" is `items[3]`."""

    items: list[Any] | None = None
    block: Block | None = None  # the last that the library read


_lent = _Lent()


@_lib.MediaReader  # type: ignore[untyped-decorator]
def _read_lent(_user: int, name: bytes, size: Any) -> int | None:
    """Called for one picture or frame at a time, and only for the frames that are used."""
    running, items = current_call(), _lent.items or []
    if not running or running.is_cancelled or not name.isdigit() or int(name) >= len(items):
        return None
    try:
        _lent.block = Block.of(file_bytes(items[int(name)]))
    except BaseException as error:
        running.fail(error)
        return None
    size[0] = _lent.block.size
    return _lent.block.address


@contextmanager
def _lending(request: Json) -> Iterator[bytes]:
    items = _lent.items = []

    def refer(source: Any) -> str:
        if isinstance(source, str | os.PathLike):
            return os.fsdecode(source)
        items.append(source)
        return f"memory:{len(items) - 1}"

    try:
        yield encode(request, refer)
    finally:
        _lent.items = _lent.block = None


class _Opened:
    """Owns a handle from the moment that it opens, so that it closes even if nobody waits for it."""

    def __init__(self, options: Json) -> None:
        with native_options(options) as native:
            call("qvl_join", native)
            pointer = call("qvl_open", native)
        self.handle = EngineHandle(pointer)
        weakref.finalize(self, self.handle.close).atexit = False
        library().qvl_set_media_reader(pointer, _read_lent, None)
        self.description: Json = call_json("qvl_describe", pointer)


class Engine(Service):
    """Loads `model`, a hub id or a folder. `options` are the command's flags, such as `max_pixels=200_000`.

    `progress(task, done, total)` hears of the bytes that are fetched and loaded, on another thread.
    """

    def __init__(
        self, model: PathLike | None = None, *, progress: Progress | None = None, **options: Any
    ) -> None:
        self._opened = Call(lambda: _Opened({"model": model, **options}), progress=progress).run()
        self._handle = self._opened.handle
        plan = self._opened.description["plan"]
        replicas = plan["data_parallel_size"]
        prompt_tokens = max(plan["max_num_batched_tokens"] * _STEPS_OF_PROMPT_TOKENS, _LEAST_PROMPT_TOKENS)
        super().__init__(
            Window(replicas * plan["max_num_seqs"] * _REQUESTS_PER_SEQUENCE, replicas * prompt_tokens)
        )

    def __reduce__(self) -> str:
        raise TypeError(
            "an Engine cannot be copied or pickled; use a Client to reach it from other processes"
        )

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):  # a step may have seconds to go
            Call(self._handle.close).start()
        else:
            self.close()

    def close(self) -> None:
        """Cancel what is running, and give back the memory. Later calls raise StateError."""
        Call(self._handle.close_and_wait).run()

    def _call(self, through: Callable[..., T], name: str, *arguments: object) -> T:
        return self._handle.calling(lambda engine: through(name, engine, *arguments)).run()

    def _call_unfailing(self, name: str) -> Any:
        return self._handle.calling(getattr(library(), name)).run()

    def _sending(self, request: Json, route: Route) -> Call[Pending]:
        def submit(engine: int | None) -> Pending:
            with _lending(request) as text:
                pointer = call(route.function, engine, text)
            return Submitted(self._handle, pointer, bool(request.get("stream")))

        return self._handle.calling(submit)

    def _ask(self, name: Literal["tokenize", "detokenize"], request: Json) -> Json:
        def ask(engine: int | None) -> Json:
            with _lending(request) as text:
                return dict(call_json(f"qvl_{name}", engine, text))

        return self._handle.calling(ask).run()

    def describe(self) -> Json:
        """The model, its device and its memory plan."""
        return dict(self._call(call_json, "qvl_describe"))

    def metrics(self) -> str:
        return self._call(call_text, "qvl_metrics")

    def load_adapter(self, name: str, source: PathLike, *, replace: bool = False) -> None:
        self._call(call, "qvl_load_adapter", c_string(name), c_string(source), replace)

    def unload_adapter(self, name: str) -> None:
        self._call(call, "qvl_unload_adapter", c_string(name))

    def models(self) -> list[Json]:
        return list(self._call(call_json, "qvl_models")["data"])

    def _begin_update(self) -> closing[UpdateHandle]:
        return closing(self._handle.calling(lambda engine: UpdateHandle(self._handle, engine)).run())

    def update_weights(
        self, tensors: NamedTensors, *, version: str | None = None, commit: bool = True
    ) -> str | None:
        with self._begin_update() as update:
            for tensor in each_tensor(tensors):
                _add(update, tensor)
                del tensor
            if commit:
                return _commit(update, version)
            update.run(lambda pointer: call_text("qvl_update_stage", pointer))
            return None

    def update_weights_from_disk(self, model: PathLike, *, version: str | None = None) -> str:
        with self._begin_update() as update:
            update.run(lambda pointer: call("qvl_update_read", pointer, c_string(model)))
            return _commit(update, version)

    def drop_staged(self) -> None:
        self._call_unfailing("qvl_drop_staged")

    def weights(self) -> Json:
        return dict(self._call(call_json, "qvl_weights"))

    def pause(self, mode: PauseMode = "abort") -> None:
        if mode not in _lib.PAUSE_MODES:
            raise InvalidError(f"mode must be abort, wait or keep, not {mode!r}")
        self._call(call, "qvl_pause", _lib.PAUSE_MODES[mode])

    def resume(self) -> None:
        self._call_unfailing("qvl_resume")

    def is_paused(self) -> bool:
        return bool(self._call_unfailing("qvl_is_paused"))

    def sleep(self, level: int = 1) -> None:
        self._call(call, "qvl_sleep", level)

    def wake(self) -> None:
        self._call(call, "qvl_wake")

    def is_sleeping(self) -> bool:
        return bool(self._call_unfailing("qvl_is_sleeping"))

    def reset_caches(self) -> None:
        self._call(call, "qvl_reset_caches")


def _add(update: UpdateHandle, tensor: NamedTensor) -> None:
    if whole := tensor.in_place():
        shape = (ctypes.c_int64 * len(tensor.shape))(*tensor.shape)
        native = _lib.Tensor(c_string(tensor.name), _lib.DTYPES[tensor.dtype], len(shape), shape)
        _hand_over(update, whole, lambda pointer, block: _add_whole(pointer, native, block))
    else:
        for block in tensor.stream():
            _hand_over(update, block, _write)


def _hand_over(update: UpdateHandle, block: Block, work: Callable[[int, Block], object]) -> None:
    """The call holds the block, since Ctrl-C may leave it running."""
    update.run(lambda pointer: work(pointer, block))


def _add_whole(update: int, tensor: _lib.Tensor, block: Block) -> None:
    tensor.data = block.address
    call("qvl_update_add", update, tensor)


def _write(update: int, block: Block) -> None:
    call("qvl_update_write", update, block.address, block.size)


def _commit(update: UpdateHandle, version: str | None) -> str:
    name = None if version is None else c_string(str(version))
    return str(update.run(lambda pointer: call_json("qvl_update_commit", pointer, name))["weight_version"])
