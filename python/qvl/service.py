"""The calls that an Engine and a Client share."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from qvl._calls import Call
from qvl._request import (
    CHAT,
    CLASSIFY,
    COMPLETION,
    EMBEDDING,
    RERANK,
    Json,
    Request,
    Route,
    chat_request,
    completion_request,
    either_request,
    is_completion,
    route_of,
    token_ids_of,
)
from qvl._tensors import NamedTensors
from qvl.errors import Error, InvalidError
from qvl.reply import Reply, Score

PathLike = str | os.PathLike[str]
Prompts = Request | Sequence[str] | Sequence[Sequence[int]]
PauseMode = Literal["abort", "wait", "keep"]
S = TypeVar("S", bound="Service")

_NO_FIELDS: Mapping[str, Any] = {}  # for a call with keywords alone, as in chat(messages=...)
# Laid over a request, so that the one that sampled a reply can also score it.
_SCORING = {
    **dict.fromkeys(("n", "max_completion_tokens", "min_tokens", "logprobs", "top_logprobs", "echo")),
    "max_tokens": 0,
    "prompt_logprobs": 0,
}


class Pending(Protocol):
    """A request that has been sent. It gives its reply; or, if it streams, its chunks and then None."""

    prompt_tokens: int

    def next(self) -> Reply | None: ...
    async def anext(self) -> Reply | None: ...
    def close(self) -> None: ...


class Window(NamedTuple):
    """How much may be under way at once. A prompt keeps its pixels until it is answered."""

    requests: int
    prompt_tokens: int


class _Gates:
    """What one event loop's tasks queue at, so that any number of them need bounded memory."""

    def __init__(self, window: Window) -> None:
        import asyncio

        self.answering = asyncio.Semaphore(window.requests)
        self.sending = asyncio.Semaphore(min(32, (os.cpu_count() or 1) + 4))


class Service(ABC):
    """A model that answers, here or behind a server. Any number of threads and tasks may share one.

    A request is a dict as in docs/requests.md, or just a user's text, a list of messages or token ids.
    Keyword arguments are more of its fields.
    """

    def __init__(self, window: Window) -> None:
        self._window = window
        self._gates: dict[Any, _Gates] = {}  # by event loop

    def __enter__(self: S) -> S:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Cancel what is running. Later calls raise StateError."""

    @abstractmethod
    def _sending(self, request: Json, route: Route) -> Call[Pending]: ...

    @abstractmethod
    def _ask(self, name: Literal["tokenize", "detokenize"], request: Json) -> Json: ...

    # ---- Answers

    def chat(self, request: Request = _NO_FIELDS, /, **fields: Any) -> Reply:
        return self._answer(chat_request(request, fields), CHAT)

    def complete(self, prompt: Prompts = _NO_FIELDS, /, **fields: Any) -> Reply:
        """Continue text or token ids, with no template."""
        return self._answer(completion_request(prompt, fields), COMPLETION)

    def stream(self, request: Request = _NO_FIELDS, /, **fields: Any) -> Generator[Reply, None, None]:
        """Yield chunks. The request starts with the iteration, and is cancelled if that is left early."""
        body = either_request(request, {**fields, "stream": True})
        with closing(self._sending(body, route_of(body)).run()) as pending:
            yield from iter(pending.next, None)

    def batch(self, requests: Iterable[Request], /, **fields: Any) -> list[Reply | Error]:
        """Answer requests together, in their order. One that fails leaves its Error in its place.

        `fields` go to each request that lacks them. One with a `prompt`, or of token ids, is a completion.
        """
        return list(self.iter_batch(requests, **fields))

    def iter_batch(
        self, requests: Iterable[Request], /, **fields: Any
    ) -> Generator[Reply | Error, None, None]:
        """As `batch`, for inputs of any length: it reads only a window ahead of what it has yielded."""
        if isinstance(requests, str | Mapping):
            raise InvalidError("a batch is a list of requests; for one request, call chat or complete")
        window: deque[Pending | Error] = deque()
        tokens = 0
        try:
            for request in requests:
                window.append(self._admit({**fields, **either_request(request, {})}))
                tokens += getattr(window[-1], "prompt_tokens", 0)
                while len(window) >= self._window.requests or tokens >= self._window.prompt_tokens:
                    tokens -= getattr(window[0], "prompt_tokens", 0)
                    yield _outcome(window.popleft())
            while window:
                yield _outcome(window.popleft())
        finally:
            for pending in window:
                if not isinstance(pending, Error):
                    pending.close()

    def _admit(self, request: Json) -> Pending | Error:
        sending = self._sending(_unstreamed(request), route_of(request))
        try:
            return sending.run()
        except Error as error:
            return error.with_traceback(None)  # whose frames hold the request's pictures

    def _answer(self, request: Json, route: Route) -> Reply:
        return _reply_of(self._sending(_unstreamed(request), route).run())

    # ---- The same for asyncio. Cancelling the task cancels the request.

    async def achat(self, request: Request = _NO_FIELDS, /, **fields: Any) -> Reply:
        return await self._aanswer(chat_request(request, fields), CHAT)

    async def acomplete(self, prompt: Prompts = _NO_FIELDS, /, **fields: Any) -> Reply:
        return await self._aanswer(completion_request(prompt, fields), COMPLETION)

    async def astream(self, request: Request = _NO_FIELDS, /, **fields: Any) -> AsyncGenerator[Reply, None]:
        body = either_request(request, {**fields, "stream": True})
        with closing(await self._asend(body, route_of(body))) as pending:
            while (chunk := await pending.anext()) is not None:
                yield chunk

    def _own_gates(self) -> _Gates:
        import asyncio

        loop = asyncio.get_running_loop()
        if loop not in self._gates:
            for known in list(self._gates):
                if known.is_closed():
                    self._gates.pop(known, None)
            self._gates[loop] = _Gates(self._window)
        return self._gates[loop]

    async def _asend(self, request: Json, route: Route) -> Pending:
        async with self._own_gates().sending:
            return await self._sending(request, route).arun()

    async def _aanswer(self, request: Json, route: Route) -> Reply:
        async with self._own_gates().answering:
            with closing(await self._asend(_unstreamed(request), route)) as pending:
                reply = await pending.anext()
        assert reply is not None
        return reply

    # ---- Pooling (docs/pooling.md). An item is a text, a picture, or a dict with text, image or video.

    def embed(self, items: Any = None, /, **fields: Any) -> Reply:
        """Of one item or a list of them; see Reply.embeddings."""
        return self._answer({"input": items, **fields}, EMBEDDING)

    def rerank(self, query: Any, documents: Any, /, **fields: Any) -> Reply:
        """The reply's `results` hold each document's `index` and `relevance_score`, best first."""
        return self._answer({"query": query, "documents": documents, **fields}, RERANK)

    def classify(self, items: Any = None, /, **fields: Any) -> Reply:
        """The reply's `data` hold each item's `label`, `probs` and `logits`."""
        return self._answer({"input": items, **fields}, CLASSIFY)

    async def aembed(self, items: Any = None, /, **fields: Any) -> Reply:
        return await self._aanswer({"input": items, **fields}, EMBEDDING)

    async def arerank(self, query: Any, documents: Any, /, **fields: Any) -> Reply:
        return await self._aanswer({"query": query, "documents": documents, **fields}, RERANK)

    async def aclassify(self, items: Any = None, /, **fields: Any) -> Reply:
        return await self._aanswer({"input": items, **fields}, CLASSIFY)

    # ---- Tokens and scores

    def tokenize(self, request: Request = _NO_FIELDS, /, **fields: Any) -> list[int]:
        """The ids of a text; or of messages, under the template and with their media's pads expanded."""
        build = completion_request if isinstance(request, str) else chat_request
        tokens: list[int] = self._ask("tokenize", build(request, fields))["tokens"]
        return tokens

    def detokenize(self, token_ids: Sequence[int], /) -> str:
        text: str = self._ask("detokenize", {"tokens": token_ids})["prompt"]
        return text

    def score(
        self, request: Request, replies: Iterable[str | Sequence[int]], /, **fields: Any
    ) -> list[Score]:
        """The log-probability of each token of each reply, had the model written it to this request."""
        if isinstance(replies, str):
            raise InvalidError("replies must be a list, even of one")
        body = {**either_request(request, fields), **_SCORING}
        prompt = body.pop("prompt") if is_completion(body) else body.get("prompt_token_ids")
        if isinstance(prompt, str):
            prompt = self.tokenize(prompt, add_special_tokens=body.pop("add_special_tokens", None))
        endings = [
            self.tokenize(reply, add_special_tokens=False) if isinstance(reply, str) else token_ids_of(reply)
            for reply in replies
        ]
        field, start = (
            ("append_token_ids", []) if prompt is None else ("prompt_token_ids", token_ids_of(prompt))
        )
        requests = (
            {**body, field: start + ending, "prompt_logprobs_last": len(ending) or 1} for ending in endings
        )
        with closing(self.iter_batch(requests)) as outcomes:
            return [_score_of(outcome, ending) for outcome, ending in zip(outcomes, endings, strict=True)]

    # ---- Adapters. A request's `model` picks one by name.

    @abstractmethod
    def load_adapter(self, name: str, source: PathLike, *, replace: bool = False) -> None:
        """Read a PEFT folder or a hub id."""

    @abstractmethod
    def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    def models(self) -> list[Json]:
        """The base model, and then each adapter."""

    # ---- Live weights

    @abstractmethod
    def update_weights(
        self, tensors: NamedTensors, *, version: str | None = None, commit: bool = True
    ) -> str | None:
        """Apply any subset of the tensors, whole or not at all, and return the new weight version.

        They are taken one at a time, on the calling thread. With `commit=False` they are only staged, for the
        next call that commits, and the result is None.
        """

    @abstractmethod
    def update_weights_from_disk(self, model: PathLike, *, version: str | None = None) -> str:
        """The same from a checkpoint folder or a hub id."""

    @abstractmethod
    def drop_staged(self) -> None: ...

    @abstractmethod
    def weights(self) -> Json:
        """`weight_version`, and `tensors` with each one's dtype, shape and digest. It reads every weight."""

    @property
    def weight_version(self) -> str:
        version: str = self.models()[0]["weight_version"]
        return version

    @abstractmethod
    def pause(self, mode: PauseMode = "abort") -> None:
        """Open requests end with what they have, finish, or stop where they are. Later ones wait."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def is_paused(self) -> bool: ...

    @abstractmethod
    def sleep(self, level: int = 1) -> None:
        """Give back the memory. After level 2, updates must bring every tensor back."""

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def is_sleeping(self) -> bool: ...

    @abstractmethod
    def reset_caches(self) -> None:
        """For timing. No answer depends on it."""

    @abstractmethod
    def metrics(self) -> str:
        """Prometheus text."""


def _unstreamed(request: Json) -> Json:
    return {key: value for key, value in request.items() if key not in ("stream", "stream_options")}


def _reply_of(pending: Pending) -> Reply:
    with closing(pending):
        reply = pending.next()
    assert reply is not None
    return reply


def _outcome(pending: Pending | Error) -> Reply | Error:
    try:
        return pending if isinstance(pending, Error) else _reply_of(pending)
    except Error as error:
        return error.with_traceback(None)


def _score_of(outcome: Reply | Error, ids: list[int]) -> Score:
    if isinstance(outcome, Error):
        raise outcome
    positions = outcome["prompt_logprobs"][len(outcome["prompt_logprobs"]) - len(ids) :]
    logprobs = [position[str(token)]["logprob"] for position, token in zip(positions, ids, strict=True)]
    return Score(ids, logprobs, outcome["weight_version"])
