"""What SFT and GRPO compute, seen through the program."""

import base64
import io
import math
import re

import numpy as np
import pytest
from PIL import Image
from run_support import (
    GROUPS,
    GRPO,
    SMALL,
    Run,
    aggregate,
    padded,
    picture_rows,
    request_of,
    row,
    scripted_reward,
    text_rows,
)

from support import media
from support.adapters import read_safetensors
from support.checksum_reward import reward
from support.jsonl import write_lines
from support.vocabulary import TOKEN_IDS, TOKENS

SHALLOW = {"text": {"num_hidden_layers": 2}, "vision": {"depth": 2}}  # the stand-in is slow
END = TOKEN_IDS["<|im_end|>"]
BANNED = [TOKEN_IDS["<|image_pad|>"], TOKEN_IDS["<|video_pad|>"], len(TOKENS), len(TOKENS) + 9]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return picture_rows(tmp_path_factory.mktemp("rows"))


def favouring(tokens, strength):
    """An edit that adds about `strength` to these tokens' logits, through a channel that is always large."""

    def edit(draft):
        tensors = draft.tensors
        [embedding] = [name for name in tensors if name.endswith("embed_tokens.weight")]
        norm = embedding.replace("embed_tokens", "norm")
        head = tensors["lm_head.weight"] = tensors.get("lm_head.weight", tensors[embedding]).copy()
        tensors[embedding][:, 0], tensors[norm][0] = 256, head.shape[1] ** -0.5
        head[:, 0] = 0
        head[tokens, 0] = strength
        for config in (draft.config, draft.config.get("text_config", {})):
            config["tie_word_embeddings"] = False

    return edit


ENDS_OFTEN = favouring([END], 5)


def assert_on_policy(run):
    for line in run.metrics:
        assert line["training/rollout_probs_diff_max"] == line["training/rollout_probs_diff_mean"] == 0
        assert line["actor/ppo_kl"] == line["actor/pg_clipfrac"] == 0
        assert line["actor/grad_norm"] > 0


def test_sft_loss_is_the_mean_over_the_batch_of_what_scoring_gives(qvl, checkpoint, rows, tmp_path):
    model = checkpoint("qwen3_vl")
    run = Run(qvl, "sft", model, rows, tmp_path / "run", *SMALL, "--batch-size", 3, "--epochs", 3)
    run("--val-data", run.data, "--val-every", 2, "--val-before-train")

    def loss(*flags):
        scored = {"prompt_logprobs": 0, "max_tokens": 1, "return_token_ids": True}
        requests = [one | scored | {"add_generation_prompt": False} for one in rows]
        values = []
        for reply in qvl.batch(model, requests, "--min-pixels", 1024, *flags):
            ids = reply["prompt_token_ids"]
            start = ids.index(ord("\n"), len(ids) - ids[::-1].index(TOKEN_IDS["<|im_start|>"])) + 1
            targets = range(start, ids.index(END, start) + 1)
            values += [reply["prompt_logprobs"][i][str(ids[i])]["logprob"] for i in targets]
        return pytest.approx(-np.mean(values), rel=1e-7)

    assert run.column("step") == [0, 1, 2, 3]
    before, skipped, _, after = run.column("val_loss")
    assert [before, run.column("loss")[1]] == [loss()] * 2
    assert skipped is None
    assert after == loss("--adapter", run.out / "final")
    assert after < before
    assert run.stderr.startswith("Memory plan\n")
    assert run.names() == ["final", "metrics.jsonl", "report.html", "run.json"]


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("linear", lambda x: 1 - x), ("cosine", lambda x: (1 + math.cos(math.pi * x)) / 2)],
    ids=["linear", "cosine"],
)
def test_the_rate_warms_up_and_decays(qvl, checkpoint, tmp_path, schedule, decay):
    run = Run(qvl, "sft", checkpoint("qwen2"), text_rows(1), tmp_path / "run", *SMALL)
    run("--steps", 6, "--warmup-ratio", 0.2, "--lr-schedule", schedule)
    assert run.column("lr") == pytest.approx([0, 0.005, *(0.01 * decay(i / 4) for i in range(4))])
    first, second, third, *_ = run.column("loss")
    assert first == second > third


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_vl_moe", ("--lora-target", "qkv", "linear_fc1", "q_proj,o_proj")),
        ("qwen2_5_vl", ("--lora-rank", 0, "--lr", 1e-3)),
        ("qwen3_vl_moe", ("--lora-target", "qkv", "q_proj", "--quant", "q4")),
    ],
    ids=["tower adapter and experts", "every weight", "quantised"],
)
def test_the_ratio_is_exactly_one_after_updates(qvl, checkpoint, rows, tmp_path, family, flags):
    """Each step meets the same pictures and prefixes, so a cache that outlived an update would show."""
    run = Run(qvl, "grpo", checkpoint(family), rows[:2], tmp_path / "run", *GRPO, *flags)
    run("--steps", 3, "--temperature", 0.6, "--kl-coef", 0.1, "--max-num-batched-tokens", 40)
    assert_on_policy(run)
    first, *later = run.column("actor/kl_loss")
    assert first == 0
    assert min(later) > 0


def test_grpo_goes_on_from_an_adapter_at_its_pixel_limits(qvl, checkpoint, rows, tmp_path):
    model, limits = checkpoint("qwen3_vl"), ("--min-pixels", 1024, "--max-pixels", 2048)
    start = Run(qvl, "sft", model, rows[1:2], tmp_path / "sft", *SMALL, *limits)().out / "final"
    run = Run(qvl, "grpo", model, rows[1:2], tmp_path / "grpo", *GROUPS, "--adapter", start)
    assert_on_policy(run("--kl-coef", 1, "--steps", 2, "--lr", 0.01))
    first, second = run.column("actor/kl_loss")
    assert first == 0 < second
    [reply] = qvl.batch(model, [request_of(rows[1], max_tokens=1)], *limits)
    assert run.metrics[0]["prompt_length/max"] == reply["usage"]["prompt_tokens"]


def test_replies_score_alike_in_the_trainer_and_in_batches_of_any_size(qvl, checkpoint, rows, tmp_path):
    model = checkpoint("qwen3_vl_moe")
    runs = [
        Run(qvl, "grpo", model, rows[:1], tmp_path / str(size), *GRPO, "--max-num-seqs", size)(
            "--group-size", 8, "--temperature", 0.6
        )
        for size in (1, 3, 8)
    ]
    assert_on_policy(runs[0])
    assert runs[0].bits() == runs[1].bits() == runs[2].bits()


def test_rollouts_vary_though_the_checkpoint_is_greedy(qvl, checkpoint, tmp_path):
    def make_greedy(draft):
        draft.files["generation_config.json"] |= {"top_k": 1, "top_p": 0.01, "repetition_penalty": 1.5}

    greedy, plain = (
        Run(qvl, "grpo", checkpoint("qwen2", **options), text_rows(1) * 2, tmp_path / name, *GRPO)(
            "--steps", 2, "--temperature", 3
        )
        for name, options in (("greedy", {"edit": make_greedy}), ("plain", {}))
    )
    assert len({tuple(rollout["token_ids"]) for rollout in greedy.rollouts}) == 2 * 2 * 3
    assert greedy.bits() == plain.bits()


def test_pads_and_ids_past_the_tokenizer_are_masked_on_both_sides(qvl, checkpoint, rows, tmp_path):
    model = checkpoint("qwen3_vl", edit=favouring(BANNED, 30))
    [raw] = qvl.batch(model, [request_of(rows[2], max_tokens=1, logprobs=True)])
    assert raw["choices"][0]["logprobs"]["content"][0]["logprob"] < -20, "the head is biased"

    run = Run(qvl, "grpo", model, rows[::2], tmp_path / "run", *GRPO)("--lora-target", "lm_head")
    assert_on_policy(run)
    assert not {token for rollout in run.rollouts for token in rollout["token_ids"]} & set(BANNED)
    assert min(min(rollout["logprobs"]) for rollout in run.rollouts) > -20
    assert run.metrics[0]["actor/entropy"] > math.log(len(BANNED)) + 1
    saved = read_safetensors(run.out / "final/adapter_model.safetensors")
    [change] = [values for name, values in saved.items() if "lora_B" in name]
    assert change.any()
    assert not change[BANNED].any()


def test_packed_prompts_score_as_they_do_alone(qvl, checkpoint, rows, tmp_path):
    """At a rate of 0, every step meets the same weights."""
    model = checkpoint("qwen3_vl")

    def losses(name, data, size):
        run = Run(qvl, "sft", model, data, tmp_path / name, *SMALL, "--lr", 0, "--no-shuffle")
        return [(line["loss"], line["target_tokens"]) for line in run("--batch-size", size).metrics]

    (short, short_count), (long, long_count) = losses("alone", rows[:2], 1)
    [(mean, count)] = losses("packed", rows[:2], 2)
    assert losses("turned", rows[1::-1], 2) == [(mean, count)]
    assert mean * count == pytest.approx(short * short_count + long * long_count, rel=1e-8)
    assert_on_policy(Run(qvl, "grpo", model, rows[1::-1], tmp_path / "grpo", *GRPO)("--no-shuffle"))


def test_an_adapter_on_the_tower_alone_learns(qvl, checkpoint, rows, tmp_path):
    run = Run(qvl, "sft", checkpoint("qwen2_vl"), rows[:1], tmp_path / "run", *SMALL)
    first, second = run("--lora-target", "qkv", "--steps", 2, "--lr", 1e-3).column("loss")
    assert second < first
    saved = read_safetensors(run.out / "final/adapter_model.safetensors")
    assert all("visual.blocks" in name and values.any() for name, values in saved.items())


def test_a_larger_group_plans_no_more_for_its_picture(qvl, checkpoint, tmp_path):
    """The KV cache is too large, so each run ends once its plan is printed."""
    Image.new("L", (3840, 2176)).save(picture := tmp_path / "4k.jpg")

    def plan(size):
        run = Run(qvl, "grpo", checkpoint("qwen3_vl"), [row("What?", picture)], tmp_path / str(size), *GRPO)
        run("--group-size", size, "--kv-cache-memory-bytes", "900000G", status=1)
        return re.findall(r"^  (?:pictures|backward) .*", run.stderr, re.MULTILINE)

    assert len(alone := plan(1)) == 2
    assert plan(16) == alone


def test_a_group_of_16_encodes_its_picture_once_to_sample_and_once_to_learn(
    standin, checkpoint, rows, tmp_path
):
    """The third and last encoding is the trial of the run's final weights."""
    model = checkpoint("qwen3_vl_moe", **SHALLOW)
    for failing, status in ((3, 1), (4, 0)):
        device = standin.with_env({"STANDIN_FAILING_KERNEL": "patch", "STANDIN_FAILING_LAUNCH": failing})
        run = Run(
            device, "grpo", model, rows[:1], tmp_path / str(failing), *GRPO, "--reward-cmd", "sed -u s/.*/0/"
        )
        run("--group-size", 16, "--max-tokens", 1, status=status)


def test_metrics_follow_from_the_rollouts(qvl, checkpoint, tmp_path):
    """The second row's rewards are all 0, so only its overlong penalties tell its replies apart."""
    data = [row(f"What is {i}?", weight=i != 1, data_source="sums") for i in range(4)]
    run = Run(qvl, "grpo", checkpoint("qwen2", edit=ENDS_OFTEN), data, tmp_path / "run", *GRPO)
    run("--batch-size", 4, "--group-size", 5, "--overlong-buffer", 3, "--val-data", run.data)
    [line], rollouts = run.metrics, run.rollouts

    advantages, mask = padded(rollouts, "advantage")
    lengths = mask.sum(1)
    assert len(set(lengths)) > 2
    assert [r["finish_reason"] == "stop" for r in rollouts] == [r["token_ids"][-1] == END for r in rollouts]
    scores = np.array([reward(r["completion"], r["row"] != 1) for r in rollouts])
    rewards = scores - np.maximum(lengths - 2, 0) / 3
    groups = rewards.reshape(4, 5)
    expected = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, ddof=1, keepdims=True) + 1e-6)
    assert [r["reward"] for r in rollouts] == pytest.approx(rewards, abs=1e-7)
    assert advantages[:, 0] == pytest.approx(expected.ravel(), abs=1e-7)
    assert line == line | {
        name: pytest.approx(value, abs=1e-7)
        for name, value in {
            "actor/pg_loss": -advantages[mask].mean(),
            "critic/score/mean": rewards.mean(),
            "critic/rewards/min": rewards.min(),
            "critic/advantages/mean": advantages[mask].mean(),
            "critic/returns/max": advantages[mask].max(),
            "reward/command": scores.mean(),
            "response_length/mean": lengths.mean(),
            "response_length/clip_ratio": (lengths == 5).mean(),
            "perf/total_num_tokens": lengths.sum() + 20 * line["prompt_length/mean"],
            "training/global_step": 1,
        }.items()
    }

    requests = [{"messages": one["messages"][:1], "temperature": 0, "max_tokens": 5} for one in data]
    model = checkpoint("qwen2", edit=ENDS_OFTEN)
    replies = qvl.batch(model, requests, "--adapter", run.out / "final", "--generation-config", "vllm")
    greedy = [reward(reply["choices"][0]["message"]["content"], i != 1) for i, reply in enumerate(replies)]
    assert line["val-core/sums/reward/mean@1"] == pytest.approx(np.mean(greedy))


def test_a_group_without_advantages_stays_in_the_denominator_and_the_entropy(qvl, checkpoint, tmp_path):
    def step(name, *weights):
        data = [row(f"What is {i}?", weight=weight) for i, weight in enumerate(weights)]
        run = Run(qvl, "grpo", checkpoint("qwen2"), data, tmp_path / name, *GRPO, "--dtype", "float32")
        return run("--no-shuffle", "--ignore-eos").metrics[0]

    alone, beside_flat, beside_live = step("alone", 1), step("flat", 1, 0), step("live", 1, 1)
    assert beside_flat["actor/grad_norm"] == pytest.approx(alone["actor/grad_norm"] / 2, rel=1e-5)
    assert beside_flat["training/zero_advantage_ratio"] == 0.5
    assert beside_flat["actor/entropy"] == beside_live["actor/entropy"] != alone["actor/entropy"]


@pytest.mark.parametrize(
    ("preset", "mode"), [("dr_grpo", "seq-mean-token-sum-norm"), ("gspo", "seq-mean-token-mean")]
)
def test_presets_and_mini_batches(qvl, checkpoint, tmp_path, preset, mode):
    run = Run(qvl, "grpo", checkpoint("qwen2", edit=ENDS_OFTEN), text_rows(3), tmp_path / "run", *GRPO)
    run("--preset", preset, "--batch-size", 3, "--mini-batch-size", 2, "--ppo-epochs", 2, "--lr", 0)
    advantages, mask = padded(run.rollouts, "advantage")
    parts = [aggregate(-advantages[part], mask[part], mode, 5) for part in (slice(6), slice(6, 9))]
    assert run.metrics[0]["actor/pg_loss"] == pytest.approx(np.mean(parts), abs=1e-8)
    rewards = np.array([rollout["reward"] for rollout in run.rollouts[:3]])
    assert np.allclose(advantages[:3, 0], rewards - rewards.mean()) == (preset == "dr_grpo")


def test_later_mini_batches_are_off_policy(qvl, checkpoint, tmp_path):
    run = Run(qvl, "grpo", checkpoint("qwen2"), text_rows(2), tmp_path / "run", *GRPO)
    [line] = run("--mini-batch-size", 1, "--ppo-epochs", 2, "--lr", 0.05).metrics
    assert line["training/rollout_probs_diff_max"] == 0
    assert line["actor/ppo_kl"] != 0
    assert 0 < line["actor/pg_clipfrac"] < 1


def test_dapo_draws_until_the_batch_is_full(qvl, checkpoint, tmp_path):
    data = [row(f"What is {i}?", weight=i % 2) for i in range(6)]
    run = Run(qvl, "grpo", checkpoint("qwen2"), data, tmp_path / "run", *GRPO, "--preset", "dapo")
    run("--no-shuffle", "--steps", 2)
    assert [(r["step"], r["row"]) for r in run.rollouts[::3]] == [(1, 1), (1, 3), (2, 5), (2, 1)]
    assert run.column("train/num_gen_batches") == [2, 2]

    flat = Run(qvl, "grpo", checkpoint("qwen2"), data[:1], tmp_path / "flat", *GRPO, "--preset", "dapo")
    assert "nothing to learn from: in 2 batches" in flat("--max-num-gen-batches", 2, status=1).stderr


def test_each_epoch_takes_every_row_in_an_order_of_its_own(qvl, checkpoint, tmp_path):
    def epochs(seed):
        run = Run(qvl, "grpo", checkpoint("qwen2"), text_rows(7), tmp_path / str(seed), *GRPO, "--seed", seed)
        run("--epochs", 2, "--batch-size", 4, "--group-size", 1, "--max-tokens", 1)
        assert run.column("training/epoch") == [0, 0, 1, 1]
        taken = [rollout["row"] for rollout in run.rollouts]
        return tuple(taken[:7]), tuple(taken[7:])

    orders = {*epochs(1), *epochs(2)}
    assert [sorted(order) for order in orders] == [list(range(7))] * 4


def test_the_report_shows_pictures_and_escapes_text(qvl, checkpoint, rows, tmp_path):
    hostile = "<script>alert('&')</script>\x1b"
    data = [row(hostile, rows[0]["images"][0], hostile, data_source=hostile)]
    run = Run(
        qvl, "grpo", checkpoint("qwen3_vl"), write_lines(tmp_path / "<script>.jsonl", data), tmp_path / "run"
    )
    run(*GRPO, "--val-data", run.data, "--reward-cmd", scripted_reward("pass"))
    page = (run.out / "report.html").read_text()
    assert "<script" not in page
    assert page.count("&#60;script&#62;alert") == 3  # the prompt, its answer and a chart's title
    assert not re.search(r"https?:|href=|url\(", page)
    [encoded] = re.findall(r"src='data:image/png;base64,([^']*)'", page)
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).tobytes() == media.draw_picture(64, 32).tobytes()


def test_offloading_the_actor_and_the_reference_changes_no_bit(standin, checkpoint, rows, tmp_path):
    def run(name, *flags):
        run = Run(
            standin, "grpo", checkpoint("qwen3_vl_moe", **SHALLOW), rows[:1], tmp_path / name, *GRPO, *flags
        )
        run.arguments += ("--lora-rank", 0, "--lr", 1e-3, "--kl-coef", 0.1)
        return run("--steps", 2, "--group-size", 2, "--max-tokens", 3)

    resident = run("resident")
    offloaded = run("offloaded", "--cpu-offload-gb", 1, "--offload-reference", "--offload-optimizer")
    assert_on_policy(resident)
    assert resident.column("actor/kl_loss")[1] > 0
    assert offloaded.bits() == resident.bits()
    hosts = [float(re.search(r"on the host +([\d.]+) MB", one.stderr)[1]) for one in (resident, offloaded)]
    assert hosts[0] < 1 < hosts[1]


def test_an_adapter_trains_on_a_gpus_quantised_weights(standin, checkpoint, rows, tmp_path):
    model, targets = checkpoint("qwen3_vl_moe", **SHALLOW), ("--lora-target", "qkv", "q_proj")

    def norm(name, *flags):
        run = Run(standin, "sft", model, rows[:1], tmp_path / name, *SMALL, *targets, *flags)
        return run("--steps", 1, "--batch-size", 1).column("grad_norm")[0]

    assert norm("q8", "--quant", "q8") == pytest.approx(norm("plain"), rel=0.05)
    run = Run(standin, "grpo", model, rows[:1], tmp_path / "q4", *GRPO, *targets, "--quant", "q4")
    assert_on_policy(run("--steps", 2, "--group-size", 2, "--max-tokens", 3))
