"""The best that this machine allows each workload, from the program speed_limits."""

import json
import subprocess
from pathlib import Path

from bench.workloads import DECODE_TOKENS, PICTURES, ROLLOUT_SAMPLES, ROLLOUT_TOKENS
from support.program import Json

BOUNDED = ("decode", *PICTURES)


class Limits:
    def __init__(self, program: Path) -> None:
        self.program = program
        self.peaks = self.ask()

    def ask(self, *arguments: object) -> Json:
        answer: Json = json.loads(subprocess.check_output([self.program, *map(str, arguments)]))
        return answer

    def __str__(self) -> str:
        rates = [f"{self.peaks[key] / 1e9:.3g}" for key in ("bytes", "int16", "int8")]
        return "{} threads read {} GB/s, and multiply at {} GOP/s in int16 and {} in int8".format(
            self.peaks["threads"], *rates
        )

    def best_value(self, workload: str, checkpoint: Path, bits: int, prompt_tokens: int) -> float | None:
        """Counting only products and attention, all at the peak, and only a decoding step's reads."""
        peak = float(self.peaks["int16" if bits == 16 else "int8"])
        if workload not in BOUNDED or not peak:
            return None
        work = self.ask(checkpoint, *PICTURES.get(workload, (0, 0)), prompt_tokens)

        def step_seconds(streams: int, tokens: int) -> float:
            keys = prompt_tokens + streams * tokens / 2
            reading = (work["weight_bytes"][str(bits)] + keys * work["kv_bytes"]) / self.peaks["bytes"]
            return float(max(reading, streams * work["token_operations"] / peak))

        if workload == "decode":
            return 1 / step_seconds(1, DECODE_TOKENS)
        steps = ROLLOUT_TOKENS - 1 if workload == "rollout" else 0
        return float(work["prompt_operations"]) / peak + steps * step_seconds(ROLLOUT_SAMPLES, ROLLOUT_TOKENS)
