"""Several GPUs: NCCL's collectives, and a model split over them against one GPU."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gpu_check.faithful import wide_family
from gpu_check.jobs import SMALL_CACHE, Context, Job, Row, Verdict, describe_failure, last_line
from gpu_check.programs import run
from gpu_check.same_bits import COMPARED_CHOICES, PLAIN, ask, first_difference, write_requests
from support import checksum_reward
from support.checkpoints import write_checkpoint
from support.jsonl import read_lines, write_lines
from support.media import write_picture
from support.program import Json

MOST_RANKS = 8
SHAPE = "Qwen3-VL-30B-A3B"
GRADIENT_TOLERANCE = 1e-3  # in float32, as in the training tier of `make parity`


def count_gpus(context: Context) -> int:
    """A rehearsal has two ranks on the CPU."""
    if context.is_rehearsal:
        return 2
    import torch

    return min(int(torch.cuda.device_count()), MOST_RANKS)


def offer_torchs_nccl() -> None:
    """For this job's children. It is there wherever torch runs on CUDA."""
    folders = [str(folder) for path in sys.path if (folder := Path(path, "nvidia/nccl/lib")).is_dir()]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))


def find_lack(context: Context) -> str:
    program = context.programs / "qvl-rank"
    if count_gpus(context) < 2:
        return "it needs two GPUs"
    if not program.exists():
        return "the bundle was built without Open MPI, and has no qvl-rank"
    if not shutil.which("mpirun"):
        return "it needs Open MPI's mpirun"
    missing = re.findall(r"(\S+) => not found", subprocess.check_output(["ldd", program], text=True))
    return f"qvl-rank needs {', '.join(missing)}" if missing else ""


def collectives(context: Context) -> Iterator[Row]:
    """One GPU still runs NCCL's calls and their capture, on a communicator of one."""
    if context.is_rehearsal:
        yield Row("ranks nccl", "skipped", "it needs a GPU")
        return
    offer_torchs_nccl()
    for count in sorted({1, count_gpus(context)} - {0}):
        status, output = run(context, [context.programs / "check_ops", "--ranks", count])
        faults = re.findall(r"^FAILED\W*(.*)", output, re.MULTILINE)
        detail = faults[0] if faults else last_line(output)
        verdict: Verdict = (
            "ok" if status == 0 else "skipped" if count == 1 and "need NCCL" in detail else "FAIL"
        )
        yield Row(f"ranks nccl on {count}", verdict, detail)


def same_bits(context: Context) -> Iterator[Row]:
    if lack := find_lack(context):
        yield Row("ranks bits", "skipped", lack)
        return
    from gpu_check.checkpoints import write_large_checkpoint

    offer_torchs_nccl()
    checkpoint = write_large_checkpoint(
        context.scratch / "model", wide_family(SHAPE, context), context.device
    )
    requests = [request | {"n": COMPARED_CHOICES} for request in write_requests(context.scratch)]
    one, gpus = ask(context, checkpoint, PLAIN, requests), count_gpus(context)
    for count in sorted({2, min(3, gpus), gpus}):
        name = f"ranks bits on {count}"
        try:
            fault = first_difference(
                one, ask(context, checkpoint, PLAIN, requests, "--tensor-parallel-size", count)
            )
            yield Row(name, "FAIL" if fault else "ok", fault or f"wide {SHAPE}, against one device")
        except Exception as error:
            yield describe_failure(name, error)


def training(context: Context) -> Iterator[Row]:
    if lack := find_lack(context):
        yield Row("ranks training", "skipped", lack)
        return
    offer_torchs_nccl()
    checkpoint = write_checkpoint(context.scratch / "model", "qwen3_vl_moe")
    picture = str(write_picture(context.scratch / "a.png", 96, 64))
    rows = [
        {"messages": [{"role": "user", "content": f"<image>Name {i}."}], "images": [picture]}
        for i in range(2)
    ]
    flags: list[object] = ["-m", checkpoint, "--data", write_lines(context.scratch / "rows.jsonl", rows)]
    flags += ["--reward-cmd", checksum_reward.COMMAND, "--lora-rank", 0, "--steps", 1, "--batch-size", 2]
    flags += ["--group-size", 4, "--max-tokens", 8, "--dtype", "float32", "--device", context.device]

    def step(name: str, *more: object) -> Json:
        context.qvl("train", "grpo", *flags, *SMALL_CACHE, "--out", context.scratch / name, *more)
        metrics: Json = read_lines(context.scratch / name / "metrics.jsonl")[0]
        return metrics

    wanted = step("one")["actor/grad_norm"]
    for way in ("tensor", "data"):
        metrics = step(way, f"--{way}-parallel-size", 2)
        error, gap = abs(metrics["actor/grad_norm"] / wanted - 1), metrics["training/rollout_probs_diff_max"]
        passes = error < GRADIENT_TOLERANCE and gap == 0
        detail = f"gradient norm off by {error:.0e}, rollout_probs_diff_max {gap}"
        yield Row(f"ranks training {way}", "ok" if passes else "FAIL", detail)


JOBS = [
    Job("ranks bits", same_bits, 240),
    Job("ranks training", training, 180),
    Job("ranks nccl", collectives, 120),
]
