"""qvl's speeds against its targets: the engine alone on random weights, and the program from a checkpoint."""

import json
import string
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product
from pathlib import Path

from bench.shapes import SHAPES, VOCABULARY, write_metadata
from gpu_check.jobs import Context, Job, Row, Verdict
from parity import cases
from support.families import FAMILIES, Family
from support.media import write_picture
from support.program import Json

TIMED_SHAPES = ["Qwen3-VL-8B", "Qwen3-VL-30B-A3B"]
QUANT_SHAPE = "Qwen3-VL-8B"
PROGRAM_SHAPE = "Qwen3-VL-2B"
PUBLISHED_TOKENS = 151669

BANDWIDTH_TARGET, PRODUCT_TARGET, ROLLOUT_TARGET = 0.8, 0.6, 5


@dataclass(frozen=True)
class Rollout:
    pictures: int = 32
    samples: int = 8
    tokens: int = 256
    side: int = 448
    prompt: int = 221

    @classmethod
    def of(cls, context: Context) -> "Rollout":
        return cls(pictures=2, samples=2, tokens=8) if context.is_rehearsal else cls()

    @property
    def streams(self) -> int:
        return self.pictures * self.samples


def timed_family(shape: str, context: Context) -> Family:
    return FAMILIES[SHAPES[shape].model_type] if context.is_rehearsal else SHAPES[shape]


def row_name(shape: str, workload: str) -> str:
    return f"{shape.removeprefix('Qwen3-VL-')} {workload}"


def against(value: float, target: float) -> Verdict:
    return "met" if value >= target else "missed"


def workloads(context: Context) -> list[str]:
    rollout = Rollout.of(context)
    sizes = f"requests={rollout.pictures},choices={rollout.samples},tokens={rollout.tokens}"
    judged = ["decode", "tower", "prefill", f"rollout:{sizes},side={rollout.side},prompt={rollout.prompt}"]
    others = ["decode-long:tokens=64", "decode-32:tokens=64", "tower-448", "tower-2048", "prefill-8"]
    return judged + (["decode-8:tokens=32", "tower-448"] if context.is_rehearsal else others)


def judge(context: Context, shape: str, quant: str, line: Json) -> Row:
    workload = line["workload"].partition(":")[0]
    name = row_name(shape, f"{quant} {workload}".strip())
    is_dense = "num_experts" not in SHAPES[shape].text
    detail, target, share = f"{line['seconds']:.3g} s", None, None
    if workload.startswith("decode"):
        detail = f"{line['tokens_per_s']:.1f} tokens/s"
        if "gb_per_s" in line and (ceiling := context.figure("bandwidth", "gb_per_s")):
            share, target = line["gb_per_s"] / ceiling, BANDWIDTH_TARGET if is_dense else None
            detail += f", {line['gb_per_s']:.0f} GB/s, {share:.1%} of bandwidth"
    elif "tflop_per_s" in line:
        detail = f"{line['seconds'] * 1e3:.1f} ms, {line['tflop_per_s']:.4g} TFLOP/s"
        if ceiling := context.figure("bfloat16 GEMM", "tflop_per_s"):
            share, target = line["tflop_per_s"] / ceiling, PRODUCT_TARGET
            detail += f", {share:.1%} of GEMM"
    elif workload == "rollout":
        detail += f", {line['tokens_per_s']:.0f} tokens/s"
    if "preemptions" in line:
        detail += f", {line['preemptions']:.0f} preemptions"
    if "library_products" in line and workload in ("tower", "prefill"):
        detail += ", with cuBLASLt"
    if share and target and not quant and workload in ("decode", "tower", "prefill"):
        return Row(name, against(share, target), f"{detail} (target {target:.0%})", line)
    return Row(name, "", detail, line)


def time_engine(shape: str, quant: str, context: Context) -> Iterator[Row]:
    folder = write_metadata(context.scratch / "model", timed_family(shape, context))
    work = ["--quant", quant, "decode", "decode-32:tokens=64", "prefill"] if quant else workloads(context)
    command = [context.programs / "engine_bench", "--device", context.device, folder, *work]
    print("$", *command)
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="")
            yield judge(context, shape, quant, json.loads(line))
    if process.returncode != 0:
        said = [line for line in context.log.read_text().splitlines() if line.startswith("engine_bench:")]
        raise RuntimeError(f"status {process.returncode}: {' '.join(said)}")


def enlarge_tokenizer(path: Path) -> None:
    """Adds words in capitals up to the published size, which loading and sampling both feel."""
    tokenizer = json.loads(path.read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words = chain.from_iterable(product(string.ascii_uppercase, repeat=length) for length in (2, 3, 4))
    for word in map("".join, islice(words, PUBLISHED_TOKENS - len(vocabulary))):
        vocabulary[word] = len(vocabulary)
        merges.append([word[:-1], word[-1]])
    path.write_text(json.dumps(tokenizer))


def rollout_requests(folder: Path, rollout: Rollout, first: int) -> list[Json]:
    shared = {"n": rollout.samples, "max_tokens": rollout.tokens, "ignore_eos": True, "temperature": 1}
    shared |= {"logprobs": True, "return_token_ids": True}
    requests = []
    for serial in range(first, first + rollout.pictures):
        picture = write_picture(folder / f"{serial}.jpg", rollout.side, rollout.side, serial)
        content = [
            cases.image(picture),
            cases.text("describe the colour of the light in this picture!!"),
        ]
        requests.append({"messages": [{"role": "user", "content": content}], **shared})
    return requests


def exchange(process: subprocess.Popen[str], requests: list[Json]) -> tuple[float, list[Json]]:
    """The seconds until every reply has been read, and the replies, which must be of full length."""
    assert process.stdin
    assert process.stdout
    began = time.perf_counter()
    print(*map(json.dumps, requests), sep="\n", file=process.stdin, flush=True)
    lines = list(islice(process.stdout, len(requests)))
    seconds = time.perf_counter() - began
    if len(lines) < len(requests):
        raise RuntimeError(f"qvl ended with status {process.wait()}; see the log")
    replies = [json.loads(line) for line in lines]
    for request, reply in zip(requests, replies, strict=True):
        if reply.get("usage", {}).get("completion_tokens") != request["n"] * request["max_tokens"]:
            raise RuntimeError(reply.get("error") or reply["usage"])
    return seconds, replies


def time_program(context: Context) -> Iterator[Row]:
    from gpu_check.checkpoints import write_large_checkpoint

    rollout, family = Rollout.of(context), timed_family(PROGRAM_SHAPE, context)
    family = replace(family, text=family.text | {"vocab_size": VOCABULARY})
    checkpoint = write_large_checkpoint(context.scratch / "model", family, context.device)
    enlarge_tokenizer(checkpoint / "tokenizer.json")
    cold, warm = (rollout_requests(context.scratch, rollout, first) for first in (0, rollout.pictures))
    greeting = {"messages": [{"role": "user", "content": "Hello."}], "n": 1, "max_tokens": 1}
    command = [str(context.qvl.path), "batch", "-m", str(checkpoint), "--device", context.device, "-"]

    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        exchange(process, [greeting])
        start = time.perf_counter() - began
        name = row_name(PROGRAM_SHAPE, "qvl batch")
        yield Row(f"{name} start", "", f"{start:.2f} s to the first token", {"seconds": start})
        first, _ = exchange(process, cold)
        seconds, replies = exchange(process, warm)
    prompt = replies[0]["usage"]["prompt_tokens"]
    detail = f"{seconds:.2f} s from JPEG files to JSON ({first:.2f} s the first time), prompts of {prompt}"
    yield Row(f"{name} rollout", "", detail, {"seconds": seconds, "first_seconds": first})


def time_ceilings(context: Context) -> Iterator[Row]:
    from gpu_check.ceilings import measure

    return measure(context)


def time_peer(shape: str, context: Context) -> Iterator[Row]:
    from gpu_check.peer import measure

    return measure(shape, context)


ENGINE_JOBS = [
    Job("ceilings", time_ceilings, 40, "cut", "skipped"),
    *(Job(row_name(shape, "speed"), partial(time_engine, shape, ""), 100, "cut") for shape in TIMED_SHAPES),
    *(
        Job(row_name(QUANT_SHAPE, f"{quant} speed"), partial(time_engine, QUANT_SHAPE, quant), 30, "cut")
        for quant in ("q8", "q4")
    ),
]
PEER_JOBS = [
    Job(row_name(shape, "transformers"), partial(time_peer, shape), 120, "cut", "skipped")
    for shape in TIMED_SHAPES
]
PROGRAM_JOBS = [Job(row_name(PROGRAM_SHAPE, "qvl batch"), time_program, 60, "cut")]
