"""Same bits through the program, at true width: however a request is run, it gives what it gives alone."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gpu_check.faithful import wide_family
from gpu_check.jobs import SMALL_CACHE, Context, Job, Row, describe_failure
from gpu_check.programs import PROBE_JOB
from parity import cases
from support.media import write_picture
from support.program import Json

PLAIN = "--dtype=auto"
# Name: shape and mode.
SUBJECTS = {
    "bits wide 30B-A3B": ("Qwen3-VL-30B-A3B", PLAIN),
    "bits wide 30B-A3B q8": ("Qwen3-VL-30B-A3B", "--quant=q8"),
    "bits wide 8B": ("Qwen3-VL-8B", PLAIN),
    "bits wide 8B q4": ("Qwen3-VL-8B", "--quant=q4"),
}
WIDEST = 256
COMPARED_CHOICES = 2  # a choice's noise does not depend on `n`
TOKENS = 40

ALONE = ["--max-num-seqs", 1, "--no-enable-prefix-caching"]
# Name: each request's choices, and flags. One request that forks fills the batch whenever the others arrive.
WAYS: dict[str, tuple[list[int], list[object]]] = {
    f"{WIDEST} wide": ([WIDEST, 64, 64, 64, 64], ["--max-num-seqs", WIDEST]),
    "chunked": ([5, 4, 3, 2, 7], ["--max-num-batched-tokens", 53]),
    "offloaded": ([8] * 5, ["--cpu-offload-gb", 16]),
}


def write_requests(folder: Path) -> list[Json]:
    """Prompts from tens of tokens to thousands, under each kind of sampling."""
    small, large = write_picture(folder / "a.png", 448, 448), write_picture(folder / "b.png", 1000, 700, 1)
    prompts: list[tuple[list[Json], Json]] = [
        ([cases.image(small), cases.text("Describe it.")], {"temperature": 1}),
        ([cases.text("Hello.")], {"temperature": 0.7, "top_k": 20, "top_p": 0.8}),
        ([cases.text(cases.REPLY * 10)], {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}),
        ([cases.text("Compare "), cases.image(large), cases.image(small)], {"temperature": 1, "min_p": 0.02}),
        ([cases.image(small), cases.text(cases.REPLY)], {"temperature": 0}),
    ]
    shared = {"max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True}
    shared |= {"logprobs": True, "top_logprobs": 2}
    return [
        {"messages": [{"role": "user", "content": content}], "seed": seed, **shared, **sampling}
        for seed, (content, sampling) in enumerate(prompts)
    ]


def ask(context: Context, checkpoint: Path, mode: str, requests: list[Json], *flags: object) -> list[Json]:
    replies = context.qvl.batch(
        checkpoint, requests, "--device", context.device, mode, *SMALL_CACHE, *flags, status=None
    )
    for reply in replies:
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
    return replies


def draws(choice: Json) -> list[tuple[int, Json]]:
    return list(zip(choice["token_ids"], choice["logprobs"]["content"], strict=True))


def first_difference(alone: list[Json], other: list[Json]) -> str:
    for request, (ours, theirs) in enumerate(zip(alone, other, strict=True)):
        for choice in range(COMPARED_CHOICES):
            pairs = zip(draws(ours["choices"][choice]), draws(theirs["choices"][choice]), strict=True)
            for at, (a, b) in enumerate(pairs):
                if a != b:
                    return f"request {request} token {at}, {a[1]['logprob']} against {b[1]['logprob']}"
    return ""


def score_difference(run: Callable[..., list[Json]], requests: list[Json], alone: list[Json]) -> str:
    scoring = [
        {
            "prompt_token_ids": reply["prompt_token_ids"] + reply["choices"][0]["token_ids"],
            "images": [part["image"] for part in request["messages"][0]["content"] if "image" in part],
            "max_tokens": 0,
            "prompt_logprobs": 0,
        }
        for request, reply in zip(requests, alone, strict=True)
    ]
    for request, (reply, scored) in enumerate(zip(alone, run(scoring), strict=True)):
        rows = zip(draws(reply["choices"][0]), scored["prompt_logprobs"][-TOKENS:], strict=True)
        for at, ((token, drawn), row) in enumerate(rows):
            if drawn["logprob"] != row[str(token)]["logprob"]:
                return (
                    f"request {request} token {at}, {drawn['logprob']} against {row[str(token)]['logprob']}"
                )
    return ""


def check(name: str, shape: str, mode: str, context: Context) -> Iterator[Row]:
    from gpu_check.checkpoints import write_large_checkpoint

    checkpoint = write_large_checkpoint(
        context.scratch / "model", wide_family(shape, context), context.device
    )
    requests, run = write_requests(context.scratch), partial(ask, context, checkpoint, mode)

    def sample(choices: list[int], flags: list[object]) -> list[Json]:
        counted = [request | {"n": n} for request, n in zip(requests, choices, strict=True)]
        return run(counted, *flags)

    def difference(way: str) -> str:
        try:
            if way == "scored":
                return score_difference(run, requests, alone)
            return first_difference(alone, sample(*WAYS[way]))
        except Exception as error:
            return describe_failure(way, error).detail

    alone = sample([COMPARED_CHOICES] * len(requests), ALONE)
    ways = [way for way in [*WAYS, "scored"] if way != "offloaded" or not context.is_rehearsal]
    differences = {way: difference(way) for way in ways}
    faults = [f"{way}: {fault}" for way, fault in differences.items() if fault]
    print(*faults, sep="\n")
    summary = " = ".join(["alone", *ways])
    yield Row(name, "FAIL" if faults else "ok", "; ".join(faults) or summary)


JOBS = [*(Job(name, partial(check, name, *subject), 200) for name, subject in SUBJECTS.items()), PROBE_JOB]
