"""qvl batch -o, and --resume."""

import os
from subprocess import PIPE

import pytest
from cli_support import answers, as_lines, ask, parse_lines, running, wait_for_lines

from support.media import write_picture

REQUESTS = [ask(f"number {i}", custom_id=i, logprobs=True) for i in range(6)]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(qvl, model, tmp_path, out):
    def run(requests, *flags, status=0):
        (tmp_path / "in.jsonl").write_text(as_lines(requests))
        return qvl("batch", "-m", model, tmp_path / "in.jsonl", "-o", out, *flags, status=status).stderr

    return run


def kill_after(qvl, model, out, requests, watched):
    """Feed some of the input, and send SIGKILL once its replies are in `watched`."""
    with running(qvl, "batch", "-m", model, "-", "-o", out, "--resume", stdin=PIPE, bufsize=0) as process:
        process.stdin.write(as_lines(requests).encode())
        wait_for_lines(watched, len(requests))
        assert "another qvl batch" in qvl("batch", "-m", model, "-", "-o", out, "--resume", status=1).stderr


def test_a_killed_run_carries_on_past_a_torn_line(qvl, model, batch, out):
    kill_after(qvl, model, out, REQUESTS[:4], out)
    before = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(before)[:-40])

    assert "6 answered (3 kept from before)" in batch(REQUESTS, "--resume", "--threads=1")

    assert out.read_bytes().splitlines(keepends=True)[:3] == before[:3]
    assert answers(out.read_text()) == answers(
        qvl("batch", "-m", model, "-", stdin=as_lines(REQUESTS)).stdout
    )
    finished = out.read_bytes()
    assert "(6 kept from before)" in batch(REQUESTS, "--resume")
    assert out.read_bytes() == finished
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.resume"]


def test_failures_are_retried_in_place_and_a_kill_meanwhile_loses_nothing(qvl, model, batch, out, tmp_path):
    late = ask(images=[tmp_path / "late.png"])
    requests = [REQUESTS[0], late, REQUESTS[1], late, REQUESTS[2]]
    batch(requests, status=1)
    first = parse_lines(out.read_text())
    assert ["error" in reply for reply in first] == [False, True, False, True, False]

    write_picture(tmp_path / "late.png", 64, 64)
    kill_after(qvl, model, out, requests[:2], tmp_path / "out.jsonl.resume.new")
    assert "5 answered (4 kept from before)" in batch(requests, "--resume")

    final = parse_lines(out.read_text())
    assert final[::2] == first[::2]
    assert final[1]["choices"] == final[3]["choices"]


def test_a_resume_refuses_whatever_has_changed(qvl, model, checkpoint, batch, out, tmp_path):
    picture = write_picture(tmp_path / "a.png", 64, 64)
    requests = [REQUESTS[0], ask(images=[picture]), REQUESTS[1]]
    batch(requests, "--temperature=0.7")
    before = out.read_bytes()
    resume = ("--resume", "--temperature=0.7")

    def through_a_pipe(piped):
        return qvl("batch", "-m", model, "-", "-o", out, *resume, stdin=as_lines(piped), status=1).stderr

    assert "the input has changed" in batch(requests[::-1], *resume, status=1)
    assert "its line 1 answers" in through_a_pipe(requests[::-1])
    assert "fewer requests" in through_a_pipe(requests[:2])
    assert "temperature has changed (it was 0.7)" in batch(requests, "--resume", status=1)
    assert "dtype has changed" in batch(requests, *resume, "--dtype=float32", status=1)
    assert "quant has changed" in batch(requests, *resume, "--quant=q8", status=1)
    assert "weights" in batch(requests, *resume, "-m", checkpoint("qwen3_vl", seed=1), status=1)
    write_picture(picture, 64, 64, variant=1)
    assert "its line 2 answers, or a file that it names, has changed" in batch(requests, *resume, status=1)

    state = tmp_path / "out.jsonl.resume"
    state.write_text(state.read_text().replace('"format":1', '"format":2'))
    assert "another version of qvl" in batch(requests, *resume, status=1)
    state.unlink()
    assert "no .resume file" in batch(requests, *resume, status=1)
    assert out.read_bytes() == before


def test_the_output_never_replaces_results_or_an_input(qvl, batch, out, tmp_path):
    out.write_text("precious\n")
    assert "already exists" in batch(REQUESTS, status=2)
    assert out.read_text() == "precious\n"

    out.unlink()
    os.link(tmp_path / "in.jsonl", out)
    assert "is an input" in batch(REQUESTS, "--resume", status=2)
    assert "is an input" in qvl("batch", "--prompt", "x", out, "-o", out, "--resume", status=2).stderr
    assert out.read_text() == as_lines(REQUESTS)
