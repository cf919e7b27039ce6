"""qvl run: one prompt, and a chat at a terminal."""

import os
import re
import signal
from contextlib import contextmanager
from subprocess import PIPE

import pytest
from cli_support import PATIENCE_S, ask, read_until, running

from support.media import draw_frames, write_clip, write_picture
from support.vocabulary import TOKEN_IDS

GREEDY = ("--temperature=0", "--max-tokens=8")


def never_stop(draft):
    """The model's end token is one that is never sampled."""
    draft.files["generation_config.json"]["eos_token_id"] = TOKEN_IDS["<|image_pad|>"]
    draft.files["tokenizer_config.json"]["eos_token"] = "<|image_pad|>"


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl", edit=never_stop)


def prompt_tokens(text):
    return int(re.search(r"(\d+) prompt tokens(?: \(\d+ cached\))? in", text)[1])


def test_the_answer_is_batchs_and_alone_on_stdout(qvl, model, tmp_path):
    picture = write_picture(tmp_path / "a.png", 64, 96)
    clip = write_clip(tmp_path / "b.mkv", draw_frames(64, 64, 8), fps=2)
    flags = (*GREEDY, "--fps=1", "--max-pixels=9000")
    done = qvl("run", "-m", model, "--video", clip, "-i", picture, "--system", "be brief", "what?", *flags)

    content = [
        {"type": "video", "video": clip},
        {"type": "image", "image": picture},
        {"type": "text", "text": "what?"},
    ]
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": content}]
    [reply] = qvl.batch(model, [{"messages": messages}], *flags)
    assert done.stdout.splitlines() == reply["choices"][0]["message"]["content"].splitlines()
    assert prompt_tokens(done.stderr) == reply["usage"]["prompt_tokens"]
    assert reply["media"][0]["frames"] == 4
    assert "the reply was cut short" in done.stderr
    assert "\033" not in done.stderr


def test_a_piped_prompt_is_the_same_as_a_typed_one(qvl, model):
    typed = qvl("run", "-m", model, "red\nblue", *GREEDY)
    piped = qvl("run", "-m", model, *GREEDY, stdin="\ufeffred\r\nblue\r\n")
    assert (piped.stdout, prompt_tokens(piped.stderr)) == (typed.stdout, prompt_tokens(typed.stderr))
    assert "standard input is not read" in qvl("run", "-m", model, "red", *GREEDY, stdin="more").stderr


def test_only_run_shrinks_a_large_photo_and_it_says_so(qvl, model, tmp_path):
    photo = write_picture(tmp_path / "photo.jpg", 1280, 1280)
    # The refusal gives the prompt's length, and saves computing it.
    shrunk = qvl("run", "-m", model, "-i", photo, "what?", "--max-model-len=1030", status=1).stderr
    assert re.search(r"photo\.jpg.*1024 x 1024.*max.pixels", shrunk)
    assert "1600 tokens" in qvl("inspect", "-m", model, "-i", photo).stdout


def test_a_bad_picture_is_named_and_nothing_is_answered(qvl, model, tmp_path):
    whole = write_picture(tmp_path / "cut.png", 200, 200).read_bytes()
    (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])
    done = qvl("run", "-m", model, "-i", tmp_path / "cut.png", "what?", status=1)
    assert "cut.png" in done.stderr
    assert done.stdout == ""


def test_ctrl_c_stops_a_one_shot_reply_and_fails(qvl, model):
    with running(qvl, "run", "-m", model, "hello", stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert b"stopped" in process.communicate(timeout=PATIENCE_S)[1]
        assert process.returncode == 1


@contextmanager
def chatting(qvl, model, *flags):
    terminal, inside = os.openpty()
    with running(
        qvl, "run", "-m", model, *flags, stdin=inside, stdout=PIPE, stderr=inside, bufsize=0
    ) as process:
        os.close(inside)

        def say(line, until=b">>> "):
            os.write(terminal, line.encode())
            return read_until(terminal, until)

        say("")
        yield process, say
    os.close(terminal)


def test_a_chat_keeps_its_history_and_survives_bad_files(qvl, model, tmp_path):
    picture = write_picture(tmp_path / "my photo.png", 256, 256)
    (tmp_path / "bad.png").write_text("no picture")
    [alone] = qvl.batch(model, [ask("what?", images=[picture])])

    with chatting(qvl, model, *GREEDY) as (process, say):
        assert "No such file" in say("/image nowhere.png\n")
        say(f"/image '{picture}'\n")
        first = prompt_tokens(say("what?\n"))
        assert first == alone["usage"]["prompt_tokens"]

        say(f"/image {tmp_path}/bad.png\n")
        assert "bad.png" in say("and this?\n")
        second = say("why?\n")
        assert prompt_tokens(second) > first
        assert "cached" in second

        say("/clear\n")
        say("/image " + str(picture).replace(" ", "\\ ") + "\n")
        assert prompt_tokens(say("what?\n")) == first
        say("\x04", until=b"\n")
        assert process.wait(PATIENCE_S) == 0


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(qvl, model):
    with chatting(qvl, model) as (process, say):
        say("hello\n", until=b"\n")
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert "stopped" in say("")
        say("/exit\n", until=b"\n")
        assert process.wait(PATIENCE_S) == 0
