"""Times steps of `qvl train`, and of PEFT on transformers, by the metrics.jsonl that each writes."""

import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.engines import POLL_S, BenchError, Child, python_with
from bench.workloads import PICTURES, QUESTION, ROLLOUT_SAMPLES, ROLLOUT_TOKENS, Sample, about_picture
from support import checksum_reward
from support.jsonl import read_lines, write_lines
from support.program import Json

LEARNING_RATE = 1e-5
SFT_EXAMPLES = 4
SFT_REPLY = " ".join([QUESTION] * 4) + " That is"  # 64 tokens with its <|im_end|>
QVL_FLAGS = {
    "grpo": [
        *("--batch-size", 1, "--group-size", ROLLOUT_SAMPLES, "--max-tokens", ROLLOUT_TOKENS, "--ignore-eos"),
        *("--reward-cmd", checksum_reward.COMMAND),
    ],
    "sft": ["--batch-size", SFT_EXAMPLES],
}
PEERS = {"grpo": "TRL-f32", "sft": "PEFT-f32"}
PEER_ENGINE = "transformers-f32"  # which both of those run on


@dataclass(frozen=True)
class Timing:
    steps: list[Sample]  # with all of a step's tokens
    peak_bytes: int


def rows(method: str, serials: range) -> list[Json]:
    each = SFT_EXAMPLES if method == "sft" else 1
    reply = [{"role": "assistant", "content": [{"type": "text", "text": SFT_REPLY}]}] * (method == "sft")
    return [
        {"messages": [{"role": "user", "content": about_picture(*PICTURES["rollout"], serial)}, *reply]}
        for serial in range(serials.start, serials.start + each * len(serials))
    ]


def time_steps(command: Sequence[object], out: Path) -> Timing:
    child = Child([*map(str, command)], piped=False)
    try:
        while not child.has_exited():
            time.sleep(10 * POLL_S)
        if child.process.returncode != 0:
            raise child.failure(f"it ended with {child.process.returncode}")
    finally:
        peak_bytes = child.stop()
    steps = read_lines(out / "metrics.jsonl")
    if not all(step.get("grad_norm", step.get("actor/grad_norm")) for step in steps):
        raise BenchError("a step had no gradient, so it may have skipped the backward pass")
    return Timing(
        [Sample(step["timing_s/step"], int(step["perf/total_num_tokens"])) for step in steps], peak_bytes
    )


def measure(
    method: str, engine: str, qvl: Path, checkpoint: Path, flags: Sequence[str], serials: range
) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        data, out = write_lines(Path(scratch, "rows.jsonl"), rows(method, serials)), Path(scratch, "out")
        if engine == PEER_ENGINE:
            return time_steps(
                [sys.executable, "-m", "bench.peer_trainer", method, checkpoint, data, out], out
            )
        through_python = [*python_with(qvl), "-m", "bench.python_trainer"]
        program = through_python if engine == "qvl-python" else [str(qvl.resolve()), "train"]
        run = ["--model", checkpoint, "--data", data, "--out", out, "--lr", LEARNING_RATE]
        return time_steps([*program, method, *run, *QVL_FLAGS[method], *flags], out)
