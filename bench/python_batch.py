"""`qvl batch -` through the Python package: python -m bench.python_batch MODEL [FLAG]..."""

import sys
from functools import partial
from typing import Any

from bench.worker import Json, serve
from qvl import Engine, Error


def parse_flags(words: list[str]) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values.setdefault(name, []).extend([value] if equals else [])
        else:
            values[name].append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in values.items()}


def answer(engine: Engine, requests: list[Json]) -> list[Json]:
    first = requests[0]
    if "tokenize" in first:
        return [{"count": len(engine.tokenize(first["tokenize"]))}]
    if len(requests) > 1:
        return [
            {"error": str(reply)} if isinstance(reply, Error) else reply for reply in engine.batch(requests)
        ]
    if not first.get("stream"):
        return [engine.chat(first)]
    chunks = list(engine.stream(first, stream_options={"include_usage": True}))
    endings = [choice for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    return [{**chunks[-1], "choices": endings}]


def main() -> None:
    # As in the command, which keeps no copy of the embedding for updates.
    with Engine(sys.argv[1], fixed_weights=True, **parse_flags(sys.argv[2:])) as engine:
        serve(partial(answer, engine))


if __name__ == "__main__":
    main()
