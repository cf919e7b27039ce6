"""What qvl_metrics counts."""

import re

from support.library import Library
from support.media import write_picture
from support.vocabulary import TOKEN_IDS

LABELS = r'engine="0",model_name="a \"b\"\\"'


def samples(result):
    """By name and first label, such as "vllm:request_success_total stop"."""
    lines = [line for line in result["text"].splitlines() if not line.startswith("# ")]
    matches = [
        re.fullmatch(rf'(\w+:\w+){{(?:\w+="(.*?)",)?{re.escape(LABELS)}}} (\S+)', line) for line in lines
    ]
    return {" ".join(filter(None, match.group(1, 2))): float(match[3]) for match in matches}


def test_metrics_agree_with_the_replies(build_dir, checkpoint, tmp_path):
    library = Library(build_dir, checkpoint("qwen3_vl"), ("served_model_name", 'a "b"\\'))
    picture = write_picture(tmp_path / "a.png", 256, 256)
    ask = {"messages": [{"role": "user", "content": "what?"}], "images": [picture], "max_tokens": 5}
    *replies, counted, _, busy, _, idle = library(
        ("chat", ask | {"n": 2, "ignore_eos": True}),
        ("chat", ask | {"logit_bias": {str(TOKEN_IDS["<|im_end|>"]): 100}}),
        ("complete", {"prompt": ["a", "b"], "max_tokens": 3, "ignore_eos": True}),
        ["metrics"],
        ("start", {"prompt_token_ids": [5], "n": 8, "ignore_eos": True}),
        ["metrics"],
        ["cancel"],
        ["metrics"],
    )
    usages = [reply["usage"] for reply in replies]
    figures = samples(counted)
    expected = {
        "vllm:prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "vllm:generation_tokens_total": 17,
        "vllm:prefix_cache_hits_total": usages[1]["prompt_tokens_details"]["cached_tokens"],
        "vllm:request_success_total stop": 1,
        "vllm:request_success_total length": 4,
        "vllm:time_to_first_token_seconds_count": 4,
        "vllm:inter_token_latency_seconds_count": 12,
        "vllm:e2e_request_latency_seconds_bucket +Inf": 4,
        "vllm:kv_cache_usage_perc": 0,
        "qvl:tower_runs_total": 1,
    }
    assert {name: figures[name] for name in expected} == expected
    buckets = [value for name, value in figures.items() if "first_token_seconds_bucket" in name]
    assert buckets == sorted(buckets)
    assert figures["vllm:time_to_first_token_seconds_bucket 2560.0"] == 4
    assert (
        0 < figures["vllm:time_to_first_token_seconds_sum"] < figures["vllm:e2e_request_latency_seconds_sum"]
    )

    assert [result["open"] for result in (counted, busy, idle)] == [0, 1, 0]
    assert samples(busy)["vllm:num_requests_running"] + samples(busy)["vllm:num_requests_waiting"] == 1
    assert samples(idle)["vllm:request_success_total abort"] == 8
