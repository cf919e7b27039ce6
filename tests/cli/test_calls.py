"""Flags, wrong calls, models that do not load, and qvl inspect."""

import json
import re
import shutil
import socket

import pytest
from cli_support import ask

from support.adapters import EXPERTS, write_adapter
from support.media import write_picture
from support.sources import ROOT

NO_MODEL = ("-m", "/no/model")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("run --colour red", 2, "no flag --colour"),
        ("run --resume", 2, "no flag --resume"),
        ("run hi --threads", 2, "--threads needs a value"),
        ("run hi --threads 0", 2, "--threads must be an integer from 1"),
        ("run hi --temperature=nan", 2, "--temperature must be a number"),
        ("run hi --dtype int4", 2, "--dtype must be one of"),
        ("run hi --pages 3-1", 2, "--pages"),
        ("run two words", 2, "more than one prompt"),
        ("run here.txt", 2, "here.txt is a file, not a prompt"),
        ("run", 2, "there is no prompt"),
        ("run hi --quantization awq", 2, "not supported by this version"),
        ("run hi --quant q5", 2, "--quant must be one of"),
        ("run hi --quant q4 --dtype float32", 1, "cannot go with --dtype float32"),
        ("run hi --device tpu", 2, "--device must be one of"),
        ("run hi --gpu-memory-utilization 0", 2, "--gpu-memory-utilization must be"),
        ("run hi --device cuda", 1, "--device cuda: "),
        ("run hi --device cuda --kernel-tier generic", 1, "cannot go with --device cuda"),
        ("run hi --cpu-offload-gb 2", 1, "would run on the CPU"),
        ("run --lora-modules a=x b=y/z one two", 2, "more than one prompt"),
        ("run --lora-modules a=. x=2? two", 2, "more than one prompt"),
        ("run --lora-modules a=. x=2", 2, "if that is the prompt, put -- before it"),
        ("inspect --adapter /no/adapter", 1, "there is no folder /no/adapter"),
        ("run hi --mm-processor-kwargs 3", 2, "must be a JSON object"),
        ("run hi --mm-processor-kwargs.max_pixels 0", 2, "--mm-processor-kwargs.max_pixels must be"),
        ('run hi --media-io-kwargs {"video":{"num_frames":8}}', 2, "video.num_frames is not supported"),
        ("run hi --kv-cache-dtype fp8", 2, "not supported by this version"),
        ("train", 2, "must be sft or grpo"),
        ("serve other", 2, "takes one model"),
        ("serve --port 65536", 2, "--port must be a whole number from 0"),
        ("serve --api-key=", 2, "--api-key must be"),
        ("run hi --port 1", 2, "no flag --port"),
        ("fly", 2, "fly is not a command"),
        ("batch", 2, "name a file of requests"),
        ("batch here.txt here.txt", 2, "one file of requests"),
        ("batch here.txt --resume", 2, "--resume needs -o"),
        ("batch --prompt hi", 2, "--prompt needs"),
        ("run hi -i gone.png", 1, "gone.png: No such file"),
        ("inspect --video .", 1, ". is a folder"),
        ("batch gone.jsonl", 1, "gone.jsonl: No such file"),
        ("batch --prompt hi here.txt gone.png", 1, "gone.png: No such file"),
        ("batch here.txt -o gone/out.jsonl", 1, "cannot write gone/out.jsonl"),
    ],
)
def test_mistakes_are_reported_before_the_model_is_looked_for(qvl, tmp_path, words, status, message):
    (tmp_path / "here.txt").write_text("text")
    command, *rest = words.split()
    done = qvl(command, *NO_MODEL, *rest, status=status, cwd=tmp_path)
    assert message in done.stderr
    assert done.stdout == ""


def test_the_manual_has_every_flag_that_help_has(qvl):
    helps = "".join(qvl(command, "--help").stdout for command in ("run", "batch", "inspect", "serve"))
    flags = set(re.findall(r"--[a-z-]+", helps))
    assert {"--max-model-len", "--image", "--resume", "--json"} < flags
    manual = (ROOT / "docs/cli.md").read_text() + (ROOT / "docs/server.md").read_text()
    assert flags <= set(re.findall(r"--[a-z-]+", manual))


def test_a_vllm_line_is_accepted(qvl, model):
    line = (
        "--dtype bfloat16 --trust-remote-code --enable-lora --max-lora-rank 64 --gpu-memory-utilization 0.9 "
        "--tensor-parallel-size 1 --max_model_len 4k --kv-cache-memory-bytes 16M --max-num-seqs=3"
    )
    plan = json.loads(qvl("inspect", "-m", model, "--json", *line.split()).stdout)["plan"]
    assert (plan["max_model_len"], plan["max_num_seqs"]) == (4000, 3)
    assert 15 << 20 < plan["kv_bytes"] <= 16 << 20


def test_inspect_shows_what_the_model_sees_and_needs_no_weights(qvl, model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    picture = write_picture(tmp_path / "a.png", 330, 250)
    [reply] = qvl.batch(model, [ask("what?", images=[picture], return_token_ids=True)])

    report = json.loads(qvl("inspect", "-m", bare, "-i", picture, "what?", "--json").stdout)
    assert report["prompt"]["token_ids"] == reply["prompt_token_ids"]
    text = qvl("inspect", "-m", bare, "-i", picture, "what?").stdout
    assert "330 x 250, read at 320 x 256, 80 tokens" in text
    assert "<|image_pad|>×80<|vision_end|>what?" in text
    assert "KV cache" in text


def test_inspect_checks_adapters_as_far_as_the_weights_at_hand_allow(qvl, model, checkpoint, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    adapter = write_adapter(tmp_path / "a", model)
    text = qvl("inspect", "-m", model, "--lora-modules", f"a={adapter}", "x=2?").stdout
    assert "Adapter  a: fits the model" in text
    assert "x=2?<|im_end|>" in text
    assert "needs the model's weights" in qvl("inspect", "-m", bare, "--adapter", adapter).stdout

    foreign = write_adapter(tmp_path / "b", checkpoint("qwen3_vl_moe"), targets=EXPERTS)
    assert "experts" in qvl("inspect", "-m", model, "--adapter", foreign, status=1).stderr
    (adapter / "adapter_model.safetensors").write_bytes(b"torn")
    assert "adapter_model" in qvl("inspect", "-m", bare, "--adapter", adapter, status=1).stderr


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_checkpoint_file_is_named(qvl, model, tmp_path, name):
    folder = shutil.copytree(model, tmp_path / "cut")
    whole = (folder / name).read_bytes()
    (folder / name).write_bytes(whole[: len(whole) // 2])
    done = qvl("run", "-m", folder, "hi", status=1)
    assert f"cut/{name}" in done.stderr
    assert done.stdout == ""


def test_a_hub_failure_says_that_it_is_one(qvl, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "*"}
        done = qvl("run", "-m", "some/model", "hi", status=1, env=env)
    assert "qvl: hub error: " in done.stderr
