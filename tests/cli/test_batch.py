"""qvl batch: its input, its order and its failures."""

import json
import os
from subprocess import PIPE

import pytest
from cli_support import PATIENCE_S, answers, as_lines, ask, parse_lines, read_until, running

from support.adapters import write_adapter
from support.media import draw_frames, write_clip, write_picture


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


def test_replies_keep_the_inputs_order_through_a_small_window(qvl, model):
    requests = [ask(custom_id=i, max_tokens=1 + (i * 7) % 10, ignore_eos=True) for i in range(30)]
    done = qvl("batch", "-m", model, "-", "--max-num-seqs=2", stdin=as_lines(requests))
    got = [(reply["custom_id"], reply["usage"]["completion_tokens"]) for reply in parse_lines(done.stdout)]
    assert got == [(request["custom_id"], request["max_tokens"]) for request in requests]
    assert "30 answered, 0 failed" in done.stderr
    assert "30 truncated" in done.stderr


def test_each_reply_comes_while_the_input_is_still_open(qvl, model):
    with running(qvl, "batch", "-m", model, "-", stdin=PIPE, stdout=PIPE, bufsize=0) as process:
        for name in "abc":
            line = as_lines([ask(custom_id=name)]).encode()
            process.stdin.write(line[:20])
            process.stdin.write(line[20:])
            assert json.loads(read_until(process.stdout.fileno(), b"\n"))["custom_id"] == name
        process.stdin.close()
        assert process.wait(PATIENCE_S) == 0


def test_files_as_people_save_them_give_the_same_replies(qvl, model, tmp_path):
    requests = [ask('a "quoted" ]}, é\\', custom_id="x"), ask("two\nlines " * 3, custom_id="y")]
    clean = as_lines(requests)
    envelopes = [
        {"custom_id": request["custom_id"], "method": "POST", "url": "/v1/chat/completions", "body": body}
        for request in requests
        for body in [{key: value for key, value in request.items() if key != "custom_id"}]
    ]
    forms = [
        clean,
        "\ufeff" + clean.replace("\n", "\r\n"),
        "\n  \n" + clean.replace("\n", "\n\n").rstrip(),
        clean.replace("\n", "\r"),
        json.dumps(requests),
        "\ufeff" + json.dumps(requests, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "".join(json.dumps(request, indent=2) + "\n" for request in requests),
        as_lines(envelopes),
    ]
    results = []
    for form in forms:
        (tmp_path / "é in.json").write_bytes(form.encode())
        results.append(answers(qvl("batch", "-m", model, tmp_path / "é in.json").stdout))
    assert len(results[0]) == 2
    assert results == [results[0]] * len(forms)


def test_an_envelope_may_hold_a_completion(qvl, model, tmp_path):
    chat = ask(return_token_ids=True)
    [expected] = qvl.batch(model, [chat])
    body = {"prompt": expected["prompt_token_ids"], "max_tokens": 3, "seed": 1, "return_token_ids": True}
    lines = as_lines([{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}, chat])
    for summary in ("2 answered,", "2 kept from before"):
        assert (
            summary in qvl("batch", "-m", model, "-", "-o", tmp_path / "out", "--resume", stdin=lines).stderr
        )
    first, second = parse_lines((tmp_path / "out").read_text())
    assert (first["custom_id"], first["object"], second["object"]) == (
        "a",
        "text_completion",
        "chat.completion",
    )
    assert first["choices"][0]["token_ids"] == expected["choices"][0]["token_ids"]


def test_one_flag_takes_several_adapters_and_leaves_the_file(qvl, model, tmp_path):
    modules = [f"{name}={write_adapter(tmp_path / name, model, seed=seed)}" for seed, name in enumerate("ab")]
    lines = as_lines([ask(model=name) for name in "ba"])
    (tmp_path / "lr=3.jsonl").write_text(lines)
    done = qvl("batch", "-m", model, "--lora-modules", *modules, tmp_path / "lr=3.jsonl")
    assert [reply["model"] for reply in parse_lines(done.stdout)] == ["b", "a"]


def test_a_line_longer_than_one_read_is_whole(qvl, model):
    requests = [ask(), ask(metadata={"padding": "é\\" * 200_000}), ask()]
    first, *rest = answers(qvl("batch", "-m", model, "-", stdin=json.dumps(requests)).stdout)
    assert rest == [first, first]


def test_a_bad_line_fails_in_its_place_and_names_its_cause(qvl, model, tmp_path):
    whole = write_picture(tmp_path / "good.jpg", 300, 300).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "fake.mp4").write_text("not a video")
    lines = [
        (b"{", "not valid JSON"),
        (ask(images=["good.jpg"]), None),
        (b'{"messages": "caf\xe9"}', "UTF-8"),
        (b'{"n": 1, "n": 2}', "duplicate"),
        (b"[1, 2]", "must be a JSON object"),
        (b"[" * 5000, "depth"),
        (ask(images=["cut.jpg"], custom_id="cut"), "cut.jpg"),
        (ask(images=["missing.png"]), "missing.png"),
        (ask(videos=["fake.mp4"]), "fake.mp4"),
        ({"url": "/v1/moderations", "body": ask()}, "/v1/moderations"),
        ({"body": ask(), "temperature": 0}, "temperature"),
        (ask(), None),
    ]
    text = b"\r\n\n".join(line if isinstance(line, bytes) else json.dumps(line).encode() for line, _ in lines)
    (tmp_path / "in.jsonl").write_bytes(text)
    done = qvl("batch", "-m", model, tmp_path / "in.jsonl", status=1)

    replies = parse_lines(done.stdout)
    for index, (reply, (_, cause)) in enumerate(zip(replies, lines, strict=True)):
        if cause:
            assert f"in.jsonl: line {2 * index + 1}: " in reply["error"]["message"]
            assert cause in reply["error"]["message"]
        else:
            assert reply["choices"]
    assert replies[6]["custom_id"] == "cut"
    assert "2 answered, 10 failed" in done.stderr


def test_a_file_that_is_not_text_gets_one_message(qvl, tmp_path):
    (tmp_path / "wide.jsonl").write_text(as_lines([ask()] * 3), encoding="utf-16")
    for path in (tmp_path / "wide.jsonl", write_picture(tmp_path / "a.png", 64, 64)):
        done = qvl("batch", "-m", tmp_path / "never loaded", path, status=1)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1)
        assert f"{path.name}: this is not UTF-8 text" in done.stderr


def test_input_that_is_empty_or_cut_short_is_an_error(qvl, model):
    assert "holds no requests" in qvl("batch", "-m", model, "-", stdin="\n", status=1).stderr
    text = json.dumps([ask(), ask()])
    *good, last = parse_lines(qvl("batch", "-m", model, "-", stdin=text[:-1], status=1).stdout)
    assert len(good) == 2
    assert "no closing ]" in last["error"]["message"]
    _, last = parse_lines(qvl("batch", "-m", model, "-", stdin=text[:-9], status=1).stdout)
    assert "not valid JSON" in last["error"]["message"]


def test_a_prompt_is_asked_of_each_picture_video_and_page(qvl, model, tmp_path):
    first, *rest = draw_frames(96, 64, 4)
    first.save(tmp_path / "doc.pdf", save_all=True, append_images=rest, resolution=72)
    write_clip(tmp_path / "clip.mkv", [first, *rest], fps=2)
    odd_name = os.fsdecode(b"caf\xe9 %41.png")
    write_picture(tmp_path / odd_name, 64, 64)
    (tmp_path / "notes.png").write_text("no picture")
    flags = ["--prompt", "what?", "--pages=2,4", "--dpi=144", "--max-tokens=2", "--max-pixels=9000"]
    files = [odd_name, "doc.pdf", "notes.png", "clip.mkv"]

    replies = parse_lines(qvl("batch", "-m", model, *flags, *files, cwd=tmp_path, status=1).stdout)

    ids = ["caf? %41.png", "doc.pdf#page=2", "doc.pdf#page=4", "notes.png", "clip.mkv"]
    assert [reply["custom_id"] for reply in replies] == ids
    picture, page, _, broken, video = replies
    assert [item["type"] for item in picture["media"] + video["media"]] == ["image", "video"]
    assert (page["file"], page["page"], page["media"][0]["page"]) == ("doc.pdf", 2, 2)
    assert page["media"][0]["original_size"] == {"width": 192, "height": 128}
    assert "notes.png" in broken["error"]["message"]


def test_a_write_error_is_a_failure(qvl, model):
    done = qvl("batch", "-m", model, "-", "-o", "/dev/full", stdin=as_lines([ask()]), status=1)
    assert "cannot write /dev/full: No space left on device" in done.stderr

    with running(qvl, "batch", "-m", model, "-", stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdout.close()
        process.stdin.write(as_lines([ask()]).encode())
        assert process.wait(PATIENCE_S) == 1
        assert b"cannot write standard output" in process.stderr.read()
