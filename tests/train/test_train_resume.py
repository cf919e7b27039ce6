"""Runs that are stopped, killed or refused."""

import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from run_support import GRPO, SMALL, Run, picture_rows, scripted_reward, text_rows

from support.checkpoints import write_checkpoint
from support.jsonl import write_lines
from support.program import Program

FLAGS = (*GRPO, "--steps", 4, "--mini-batch-size", 1, "--kl-coef", 0.1, "--lr-schedule", "cosine")
STEP_REPLIES = 2 * 3


@pytest.fixture(scope="module")
def new_run(qvl, checkpoint, tmp_path_factory):
    data = write_lines(tmp_path_factory.mktemp("data") / "rows.jsonl", text_rows(4))
    validation = ("--val-data", data, "--val-every", 2)
    return lambda out: Run(qvl, "grpo", checkpoint("qwen2"), data, out, *FLAGS, *validation)


@pytest.fixture(scope="module")
def whole(new_run, tmp_path_factory):
    return new_run(tmp_path_factory.mktemp("whole") / "run")("--save-every", 1, "--keep-last", 2)


def wait_for(process, folder, pattern):
    while process.poll() is None and not any(folder.glob(pattern)):
        time.sleep(0.0002)


def stall_at(count, marker):
    return scripted_reward(f"count == {count} and (open({str(marker)!r}, 'w'), time.sleep(600))")


def test_only_the_last_checkpoints_are_kept(whole):
    logs = ["metrics.jsonl", "report.html", "rollouts.jsonl", "run.json"]
    assert whole.names() == ["checkpoint-3", "checkpoint-4", "final", *logs]
    assert "nothing is being learnt" not in whole.stderr


def test_a_run_that_is_killed_again_and_again_ends_on_the_same_bits(new_run, whole, tmp_path):
    run = new_run(tmp_path / "run")
    flags = ("--resume", "--save-every", 1, "--keep-last", 2)
    for moment in ("run", "run/run.json", "run/checkpoint-1*", "run/checkpoint-3*", "run/final*"):
        with run.start(*flags) as process:
            wait_for(process, tmp_path, moment)
            process.kill()
    assert run(*flags).bits() == whole.bits()
    assert run.names() == whole.names()


def test_a_run_that_asks_for_no_checkpoints_keeps_a_recent_one(new_run, whole, tmp_path):
    run = new_run(tmp_path / "run")
    with run.start("--save-every", 1) as process:
        wait_for(process, run.out, "checkpoint-1")
        process.kill()
    asked_for = {name for name in run.names() if name.removeprefix("checkpoint-").isdigit()}
    assert run("--resume", "--save-minutes", 1e-9).bits() == whole.bits()
    assert {name for name in run.names() if name.startswith("checkpoint")} == {*asked_for, "checkpoint-3"}


def test_torn_logs_and_drafts_are_cleared_away(new_run, whole, tmp_path):
    run = new_run(shutil.copytree(whole.out, tmp_path / "run"))
    shutil.rmtree(run.out / "final")
    (run.out / "checkpoint-4").rename(run.out / "checkpoint-4.partial-1")
    for log in run.out.glob("*.jsonl"):
        log.write_bytes(log.read_bytes()[:-9])
    assert "resuming from" in run("--resume", "--save-every", 1).stderr
    assert run.bits() == whole.bits()
    assert run.names() == whole.names()


def test_every_weight_resumes_and_a_constant_run_can_be_extended(qvl, checkpoint, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", picture_rows(tmp_path))
    flags = (*SMALL, "--lora-rank", 0, "--lr", 1e-3)
    long, short = (Run(qvl, "sft", checkpoint("qwen3_vl"), data, tmp_path / name, *flags) for name in "ab")
    assert "checkpoint-2" in short("--steps", 2, "--save-every", 100).names()
    assert "has taken 2 steps, and would now end at 1" in short("--resume", "--steps", 1, status=1).stderr
    assert short("--resume", "--steps", 3).bits() == long("--steps", 3).bits()
    assert "finished at step 3 with no checkpoint" in long("--resume", "--steps", 4, status=1).stderr
    assert long.bits() == short.bits()


@pytest.mark.parametrize(
    ("number", "count", "step"),
    [(signal.SIGINT, STEP_REPLIES + 1, 1), (signal.SIGTERM, 2 * STEP_REPLIES + 1, 2)],
    ids=["in a rollout", "in validation"],
)
def test_a_signal_saves_and_a_live_run_holds_its_folder(new_run, whole, tmp_path, number, count, step):
    run = new_run(tmp_path / "run")
    with run.start("--reward-cmd", stall_at(count, tmp_path / "stalled")) as process:
        try:
            wait_for(process, tmp_path, "stalled")
            assert "locked by a run that is still going" in run("--resume", status=1).stderr
        finally:
            process.send_signal(number)
        assert f"after step {step} of 4; --resume carries on from" in process.communicate()[1]
    assert process.returncode == -number
    assert {f"checkpoint-{step}", "report.html"} < set(run.names())
    assert run("--resume").bits() == whole.bits()


def test_a_reward_that_fails_leaves_a_checkpoint_that_serves(qvl, checkpoint, new_run, whole, tmp_path):
    run = new_run(tmp_path / "run")
    run("--reward-cmd", scripted_reward(f"score = 'NaN' if count > {STEP_REPLIES} else score"), status=1)
    assert "error: step 2: " in run.stderr
    assert run.stderr.endswith(f"--resume carries on from {run.out}/checkpoint-1\n")
    ask = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    assert qvl.batch(checkpoint("qwen2"), [ask], "--adapter", run.out / "checkpoint-1")[0]["choices"]
    assert run("--resume").bits() == whole.bits()


def test_weights_that_blow_up_replace_no_checkpoint(qvl, checkpoint, tmp_path):
    run = Run(qvl, "sft", checkpoint("qwen2"), text_rows(1), tmp_path / "run", *SMALL, "--lora-rank", 0)
    flags = (
        "--lr",
        1000,
        "--weight-decay",
        1000,
        "--steps",
        20,
        "--warmup-ratio",
        0.05,
    )  # step 1's rate is 0
    for _ in range(2):
        run(*flags, "--save-every", 1, "--keep-last", 1, "--resume", status=1)
        assert "step 3: the model computed NaN or infinity" in run.stderr
        assert "--resume would only repeat this" in run.stderr
        assert run.names() == ["checkpoint-1", "checkpoint-2", "metrics.jsonl", "report.html", "run.json"]


def test_a_last_step_that_blows_up_replaces_no_checkpoint(qvl, checkpoint, tmp_path):
    run = Run(qvl, "sft", checkpoint("qwen2"), text_rows(1), tmp_path / "run", *SMALL, "--lora-rank", 0)
    wild = ("--lr", 1000, "--weight-decay", 1000, "--steps", 2, "--warmup-steps", 1)
    run(*wild, "--save-every", 1, "--keep-last", 1, status=1)
    assert "step 2: the model computed NaN or infinity" in run.stderr
    assert run.names() == ["checkpoint-1", "checkpoint-2", "metrics.jsonl", "report.html", "run.json"]


def test_a_run_that_stops_early_keeps_the_checkpoint_before_its_untried_weights(new_run, tmp_path):
    run = new_run(tmp_path / "run")
    fails_in_validation = scripted_reward(f"score = 'NaN' if count >= {2 * STEP_REPLIES} else score")
    run("--reward-cmd", fails_in_validation, "--save-every", 1, "--keep-last", 1, status=1)
    assert {"checkpoint-1", "checkpoint-2"} < set(run.names())


def test_a_run_that_ends_in_its_first_step_leaves_its_folder_free(qvl, checkpoint, new_run, tmp_path):
    run = new_run(tmp_path / "run")
    fails = scripted_reward("score = 'NaN' if count >= 4 else score")
    assert (
        "a new run may use the same folder"
        in run("--reward-cmd", fails, "--val-before-train", status=1).stderr
    )
    assert run.column("step") == [0]
    with run.start("--lr", 0.5, "--reward-cmd", stall_at(0, tmp_path / "stalled")) as process:
        wait_for(process, tmp_path, "stalled")
        process.kill()
    assert process.returncode == -signal.SIGKILL
    other = Run(qvl, "sft", checkpoint("qwen2"), run.data, run.out, *SMALL, "--steps", 1)()
    assert other.column("step") == [1]
    assert other.names() == ["final", "metrics.jsonl", "report.html", "run.json"]

    shutil.rmtree(other.out / "final")  # one step's metrics are still worth keeping
    (other.out / "run.json").write_text('{"qvl": "0"}')
    assert "holds another run" in other(status=1).stderr


def test_a_run_that_the_filter_stops_resumes_with_more_draws(qvl, checkpoint, tmp_path):
    reward = ("--reward-cmd", scripted_reward(f"score *= count >= {STEP_REPLIES}"))
    run = Run(qvl, "grpo", checkpoint("qwen2"), text_rows(2), tmp_path / "run", *GRPO, *reward)
    assert (
        "raise --max-num-gen-batches" in run("--filter-groups", "--max-num-gen-batches", 1, status=1).stderr
    )
    assert run("--filter-groups", "--resume").column("train/num_gen_batches") == [2]


def test_what_has_no_effect_is_pointed_out(qvl, checkpoint, whole, tmp_path):
    run = Run(qvl, "grpo", checkpoint("qwen2"), text_rows(1), tmp_path / "run", *GRPO)
    assert f"look for the model under {whole.out}/final" in run("--adapter", whole.out, status=1).stderr
    run("--adapter", whole.out / "final", "--reward-cmd", scripted_reward("score = 1"))
    assert "--lora-rank and --lora-alpha have no effect" in run.stderr
    assert "--lora-rank" not in (run.out / "run.json").read_text()
    assert "nothing is being learnt" in run.stderr


def test_a_folder_that_holds_a_run_is_left_as_it_is(whole, tmp_path):
    before = whole.bits()
    other_rows = write_lines(tmp_path / "other.jsonl", text_rows(5))
    for flags, message in [
        ((), "holds another run: add --resume"),
        (("--resume", "--lr", 0.02), "--lr was 0.01, and is now 0.02"),
        (("--resume", "--steps", 5), "--steps was 4, and is now 5"),
        (("--resume", "--dtype", "float32"), '--dtype was "auto", and is now "float32"'),
        (("--resume", "--quant", "q8"), '--quant was not set, and is now "q8"'),
        (("--resume", "--data", other_rows), "the content of --data has changed"),
        (("--resume", "--adapter", whole.out / "final"), "the content of --adapter has changed"),
        (("--resume", "-m", write_checkpoint(tmp_path / "m", "qwen2", seed=1)), "of --model has changed"),
    ]:
        assert message in whole(*flags, status=1).stderr
    moved = ("--data", shutil.copy(whole.data, tmp_path), "-m", write_checkpoint(tmp_path / "same", "qwen2"))
    assert "already finished" in whole("--resume", *moved, "--temperature", 1, "--threads", 2).stderr
    assert whole.bits() == before


def test_a_run_that_cannot_start_leaves_nothing(new_run, tmp_path):
    run = new_run(tmp_path / "run")
    assert "line 1" in run("--max-prompt-length", 3, status=1).stderr
    run("--kv-cache-memory-bytes", "900000G", status=1)
    assert run.stderr.startswith("Memory plan\n")
    assert "does not fit" in run.stderr
    assert "lower --kv-cache-memory-bytes" in run.stderr
    assert "needs a callback" in run("--reward", "function", status=1).stderr
    assert "4 rows to train on, too few" in run("--drop-last", "--batch-size", 5, status=1).stderr
    assert not run.out.exists()

    (tmp_path / "notes.txt").touch()
    assert "is not empty (it holds notes.txt)" in new_run(tmp_path)("--resume", status=1).stderr


def test_a_run_that_its_disk_cannot_hold_is_refused(qvl, checkpoint, tmp_path):
    mount = 'mount -t tmpfs -o size=200k none "$0" && exec "$@"'
    on_small_disk = ("--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "disk")
    (tmp_path / "disk").mkdir()
    if subprocess.run(["unshare", *on_small_disk, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a mount namespace")
    data = write_lines(tmp_path / "rows.jsonl", text_rows(1))
    call = (
        qvl.path,
        "train",
        "sft",
        "-m",
        checkpoint("qwen2"),
        "--data",
        data,
        "--out",
        tmp_path / "disk/run",
    )
    unshare = Program(Path("unshare"))
    assert "0.2 MB free" in unshare(*on_small_disk, *call, *SMALL, "--save-every", 1, status=1).stderr
    unshare(*on_small_disk, *call, *SMALL)


def test_a_run_that_does_not_fit_the_gpu_is_refused(standin, checkpoint, tmp_path):
    small = standin.with_env({"STANDIN_MEMORY_MB": 16})
    run = Run(small, "sft", checkpoint("qwen2"), text_rows(1), tmp_path / "run", "--lora-rank", 0)(status=1)
    assert "that qvl may use on the GPU" in run.stderr
    assert "train an adapter (--lora-rank 16), add --offload-optimizer" in run.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("sft --out o", "--data FILE"),
        ("sft --data d --out o --group-size 4", "--group-size is an option of grpo, not of sft"),
        ("sft --data d --out o --temperature 1", "--temperature is an option of grpo"),
        ("sft --data d --out o --lora-modules a=b", "an option of serving"),
        ("sft --data d --out o --val-every 2", "need --val-data"),
        ("sft --data d --out o extra", "extra is none"),
        ("sft --data d --out o --warmup-ratio 0.1 --warmup-steps 2", "not both"),
        ("sft --data d --out o --lora-rank 0 --lora-exclude q_proj", "is for a new adapter"),
        ("sft --data d --out o --lora-rank 0 --quant q8", "train an adapter, or leave --quant out"),
        ("grpo --data d --out o --reward exact --filter-metric acc", "needs --filter-groups"),
        ("grpo --data d --out o", "needs a reward"),
        ("grpo --data d --out o --reward accuracy", "the rewards are exact, math"),
        ("grpo --data d --out o --reward exact --temperature 0", "from 0.01 to 100"),
        ("grpo --data d --out o --reward exact --top-p 0.9", "--top-p 0.9 is not supported"),
        ("grpo --data d --out o --reward exact --mini-batch-size 9", "at most --batch-size"),
    ],
)
def test_wrong_calls(qvl, tmp_path, call, message):
    assert message in qvl("train", *call.split(), status=2, cwd=tmp_path).stderr
    assert not any(tmp_path.iterdir())


def test_the_command_line_overrides_the_config_which_overrides_the_preset(qvl, checkpoint, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "\ufeff# Run\r\npreset: gspo\r\nclip-ratio-low: 1e-3\r\nlr: 0.5\r\nno_shuffle: yes\r\nadapter: ~\r\n"
        "lora_target: [q_proj, v_proj]\r\nreward:\r\n  - exact=2\r\n  - format\r\n"
    )
    run = Run(qvl, "grpo", checkpoint("qwen2"), text_rows(1), tmp_path / "run", "--config", config, *GRPO)()
    options = json.loads((run.out / "run.json").read_text())["options"]
    assert options == options | {
        "--lr": 0.01,
        "--clip-ratio-low": 1e-3,
        "--clip-ratio-high": 4e-4,
        "--no-shuffle": True,
        "--lora-target": ["q_proj", "v_proj"],
        "--reward": ["exact=2", "format"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlearning_rate: 1", "line 2: learning_rate is not an option"),
        ("lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("lr: 0,001", "line 1: lr must be a number"),
        ("lr: [1, 2]", "line 1: lr takes one plain value"),
        ("kl_coef: 0.1", "line 1: kl_coef is an option of grpo"),
        ("lr: 1\n\tseed: 2", "line 2: this is not valid YAML"),
        ("- lr", 'line 1: it must hold lines of the form "name: value"'),
    ],
)
def test_a_bad_config_is_refused_by_its_line(qvl, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert f"c.yaml: {message}" in qvl("train", "sft", "--config", "c.yaml", status=2, cwd=tmp_path).stderr
