"""Random requests under tight limits; engine_probe.c says what must hold."""

import json

from support.program import Program


def test_requests_match_their_lone_runs_and_every_page_returns(build_dir, checkpoint):
    probe = Program(build_dir / "tests" / "engine_probe")
    outputs = [probe(checkpoint("qwen3_vl_moe"), seed).stdout for seed in range(0, 24, 3)]
    runs = [json.loads(line) for output in outputs for line in output.splitlines()]
    assert all(run["compared"] >= 20 for run in runs)
    assert any(run["preempted"] for run in runs)
