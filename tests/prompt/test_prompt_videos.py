"""Sampling, times and pixel budgets."""

import re
import subprocess

import numpy as np
import pytest
from PIL import Image

from prompt.prompting import QWEN2, QWEN3, QWEN25, VIDEO_PAD, ask, resized, video
from support.media import H264, LOSSLESS, draw_frames, write_clip, write_frames


def numbered_frames(count, size=(64, 64)):
    return [Image.new("RGB", size, (index, 0, 0)) for index in range(count)]


def numbers(table):
    return table.pixels[0][:, 0, 0, 0].tolist()


def timestamps(table):
    return re.findall(r"<([\d.]+) seconds>", table.text)


def time_positions(table):
    """Of each pair, from the first's."""
    times = table.rows[table.rows[:, 0] == VIDEO_PAD, 1]
    return (times.reshape((table.media[0]["frames"] + 1) // 2, -1)[:, 0] - times[0]).tolist()


@pytest.mark.parametrize(
    ("family", "count", "fps", "options", "indices"),
    [
        (QWEN3, 72, 24, {}, [0, 14, 28, 43, 57, 71]),
        (QWEN3, 90, 30000 / 1001, {"fps": 2.5}, [0, 15, 30, 44, 59, 74, 89]),  # 44.5 goes to even
        (QWEN3, 10, 30, {}, [0, 3, 6, 9]),
        (QWEN3, 3, 1, {}, [0, 1, 2]),
        (QWEN3, 1, 1, {}, [0]),
        (QWEN3, 21, 1, {"num_frames": 5}, [0, 5, 10, 15, 20]),
        (QWEN3, 21, 1, {"max_frames": 3}, [0, 10, 20]),
        (QWEN25, 72, 24, {}, [0, 12, 24, 36, 48, 60]),
        (QWEN2, 37, 10, {}, [0, 6, 12, 18, 24, 30]),
        (QWEN2, 3, 1, {}, [0, 1]),
        (QWEN2, 1, 1, {}, [0]),
        (QWEN2, 21, 1, {"nframes": 5}, [0, 5, 10, 15]),
    ],
)
def test_a_constant_rate_gives_transformers_frames(prompter, tmp_path, family, count, fps, options, indices):
    path = write_clip(tmp_path / "a.mkv", numbered_frames(count), fps)  # with times in whole milliseconds
    table = prompter.build(family, ask(video(path, **options)))
    assert numbers(table) == indices
    assert table.media[0]["times"] == pytest.approx([index / fps for index in indices], abs=1e-9)


@pytest.mark.parametrize(
    ("fps", "positions", "stamps"),
    [
        (4, [0, 1, 2, 3], ["0.1", "0.6", "1.1", "1.6"]),
        (1, [0, 4, 8, 12], ["0.5", "2.5", "4.5", "6.5"]),
        (8, [0, 0, 1, 1], ["0.1", "0.3", "0.6", "0.8"]),
        (3, [0, 1, 2, 4], ["0.2", "0.8", "1.5", "2.2"]),
    ],
)
def test_times_follow_the_declared_rate(prompter, tmp_path, fps, positions, stamps):
    frames = numbered_frames(8)
    for source in (write_frames(tmp_path, frames), write_clip(tmp_path / "a.avi", frames, fps)):
        request = ask(video(source), mm_processor_kwargs={"fps": fps})
        assert time_positions(prompter.build(QWEN25, request)) == positions
        assert timestamps(prompter.build(QWEN3, request)) == stamps
    assert time_positions(prompter.build(QWEN2, request)) == [0, 1, 2, 3]


def test_an_odd_last_frame_pairs_with_itself(prompter, tmp_path):
    table = prompter.build(QWEN3, ask(video(write_frames(tmp_path, numbered_frames(3)), fps=1)))
    span = "<|vision_start|><|video_pad|>×4<|vision_end|>"
    assert f"user\n<0.5 seconds>{span}<2.0 seconds>{span}<|im_end|>" in table.text
    assert table.rows[table.rows[:, 4] == 0, 5].tolist() == list(range(8))


def test_frames_without_a_rate_get_a_notice(prompter, tmp_path):
    table = prompter.build(QWEN3, ask(video(write_frames(tmp_path, numbered_frames(5)), max_frames=3)))
    assert numbers(table) == [0, 2, 4]
    assert table.media[0]["times"] == [0, 2 / 24, 4 / 24]
    assert "24 a second" in table.notices[0]


def write_variable_clip(path, frames, codec):
    """Twenty frames in the first second, then two a second."""
    times = "settb=1/1000,setpts='if(lt(N,20),N*50,(N-18)*500)'"
    return write_clip(path, frames, 20, ("-vf", times, "-vsync", "passthrough", *codec))


def test_a_variable_rate_is_sampled_evenly_in_time(prompter, tmp_path):
    path = write_variable_clip(tmp_path / "a.mkv", numbered_frames(27), LOSSLESS)
    table = prompter.build(QWEN3, ask(video(path, num_frames=5)))
    assert numbers(table) == [0, 20, 22, 24, 26]
    assert table.media[0]["times"] == pytest.approx([0, 1, 2, 3, 4])
    assert timestamps(table) == ["0.5", "2.5", "4.0"]

    table = prompter.build(QWEN25, ask(video(path, num_frames=4)))
    assert numbers(table) == [0, 20, 22, 24]
    assert time_positions(table) == [0, 4]

    assert numbers(prompter.build(QWEN3, ask(video(path, num_frames=27)))) == list(range(27))


def test_a_phone_video_is_upright_with_its_real_times(prompter, tmp_path):
    stored = Image.new("RGB", (128, 64))
    stored.paste((255, 255, 255), (0, 0, 64, 64))
    write_variable_clip(tmp_path / "stored.mp4", [stored] * 27, (*H264, "-bf", "0"))
    # A quarter turn clockwise, in the track's matrix.
    data = bytearray((tmp_path / "stored.mp4").read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    (tmp_path / "a.mp4").write_bytes(data)
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", "a.mp4", "-frames:v", "1", "shown.png"], cwd=tmp_path, check=True
    )

    table = prompter.build(QWEN3, ask(video("a.mp4", num_frames=5)))
    assert resized(table.media[0]) == (64, 128)
    assert np.array_equal(table.pixels[0][0] > 127, np.asarray(Image.open(tmp_path / "shown.png")) > 127)
    assert table.media[0]["times"] == pytest.approx([0, 1, 2, 3, 4])


def test_a_file_and_its_frames_give_the_same_pixels(prompter, tmp_path):
    frames = draw_frames(150, 90, 4)
    parts = [
        {"type": "video_url", "video_url": {"url": str(write_clip(tmp_path / "a.mkv", frames, 2))}},
        video(write_frames(tmp_path, frames), sample_fps=2),
    ]
    table = prompter.build(QWEN3, ask(*parts))
    assert table.digests[0] == table.digests[1]
    assert np.array_equal(
        table.pixels[0], [frame.resize((160, 96), Image.Resampling.BICUBIC) for frame in frames]
    )


@pytest.mark.parametrize(
    ("family", "options", "defaults", "side"),
    [
        (QWEN25, {}, {}, 756),  # 768 tokens a pair
        (QWEN25, {}, {"max_pixels": 1048576}, 756),
        (QWEN25, {}, {"max_pixels": 60000}, 224),
        (QWEN25, {"max_pixels": 1048576}, {}, 896),
        (QWEN25, {"total_pixels": 120000}, {}, 224),
        (QWEN3, {}, {}, 896),
        (QWEN3, {}, {"max_pixels": 60000}, 224),
        (QWEN3, {"max_pixels": 60000}, {}, 224),
        (QWEN3, {"max_pixels": 1048576}, {"max_pixels": 60000}, 896),
        (QWEN3, {"min_pixels": 1000000}, {}, 1024),
        (QWEN3, {"size": {"longest_edge": 240000}}, {}, 224),
        (QWEN3, {"total_pixels": 120000}, {}, 224),
    ],
)
def test_pixel_budgets(prompter, tmp_path, family, options, defaults, side):
    frames = write_frames(tmp_path, numbered_frames(1, (896, 896))) * 3
    table = prompter.build(family, ask(video(frames, fps=2), mm_processor_kwargs=options), **defaults)
    assert resized(table.media[0]) == (side, side)


@pytest.mark.parametrize(
    ("family", "size", "tokens"), [(QWEN25, "420 x 420", 22500), (QWEN3, "352 x 352", 12100)]
)
def test_a_long_clip_is_planned_and_refused_before_it_is_decoded(prompter, tmp_path, family, size, tokens):
    frames = [*write_frames(tmp_path, numbered_frames(1, (896, 896))), *["never opened.png"] * 199]
    message = prompter.error(family, ask(video(frames, fps=2)), max_tokens=1000)
    assert f"at {size} it is {tokens} tokens" in message
    assert "max_frames" in message


def test_a_bad_frame_is_named(prompter, tmp_path):
    first, second = write_frames(tmp_path, [*numbered_frames(1), *numbered_frames(1, (64, 32))])
    assert re.search(
        r"content\[0\]: frame 1: .*0001.png is 64 x 32", prompter.error(QWEN3, ask(video([first, second])))
    )
    assert re.search(r"frame 1: .*absent.png", prompter.error(QWEN3, ask(video([first, "absent.png"]))))
