"""Replies are the JSON of docs/requests.md, as dicts with shortcuts to their first choice."""

import math
from typing import Any, NamedTuple

from qvl.errors import InvalidError


class Reply(dict[str, Any]):
    """A chat completion, a text completion, a chunk of either, or what a pooling request gives."""

    @property
    def _choice(self) -> dict[str, Any]:
        return self["choices"][0] if self["choices"] else {}  # a stream's usage has none

    @property
    def text(self) -> str:
        choice = self._choice
        message = choice.get("message") or choice.get("delta") or {}
        return message.get("content") or choice.get("text") or ""

    @property
    def finish_reason(self) -> str | None:
        return self._choice.get("finish_reason")

    @property
    def token_ids(self) -> list[int]:
        return self._require(self._choice.get("token_ids"), "return_token_ids=True")

    @property
    def prompt_token_ids(self) -> list[int]:
        ids = self.get("prompt_token_ids") or self._choice.get("prompt_token_ids")
        return self._require(ids, "return_token_ids=True")

    @property
    def logprobs(self) -> list[float]:
        """Of each sampled token."""
        given = self._choice.get("logprobs") or {}
        if "content" in given:
            return [token["logprob"] for token in given["content"]]
        return self._require(given.get("token_logprobs"), "logprobs")

    @property
    def embeddings(self) -> list[Any]:
        """A list of floats for each item, or its base64 if that was asked for."""
        return [entry["embedding"] for entry in self["data"]]

    def _require(self, values: list[Any] | None, field: str) -> list[Any]:
        if values is None and self["object"] != "chat.completion.chunk" and self.finish_reason:
            raise InvalidError(f"the reply does not hold that; ask for it with {field}")
        return values or []


class Score(NamedTuple):
    """How likely the model finds a given reply."""

    token_ids: list[int]
    logprobs: list[float]
    weight_version: str

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)
