"""Video that ffmpeg makes from frames whose content says their number."""

import base64
import struct
import subprocess

import numpy as np
import pytest
from media_support import encode, largest_difference, noise, pillow_pixels
from numpy.testing import assert_allclose, assert_array_equal

HEIGHT, WIDTH, COUNT = 32, 48, 30
H264 = ["-c:v", "libx264", "-pix_fmt", "yuv420p", "-g", "12", "-bf", "2", "-b_strategy", "0"]
LOSSLESS = ["-c:v", "png"]
QUICKENING = ["-vf", "settb=1/1000,setpts='if(lt(N,10),N*200,1800+(N-9)*40)'", "-vsync", "passthrough"]
QUICKENING += ["-enc_time_base", "1:1000"]
QUICKENING_TIMES = [n * 0.2 if n < 10 else 1.8 + (n - 9) * 0.04 for n in range(COUNT)]


def numbered_frames():
    """Frame n is grey 8 n, with a red corner at the top left and a strip of noise at the bottom."""
    frames = np.empty((COUNT, HEIGHT, WIDTH, 3), np.uint8)
    frames[:] = 8 * np.arange(COUNT)[:, None, None, None]
    frames[:, :8, :8] = (255, 0, 0)
    frames[:, -4:] = np.random.default_rng(0).integers(0, 256, (COUNT, 4, WIDTH, 3))
    return frames


def numbers_of(result):
    assert result.error is None, result.error
    return [round(frame[12:20, 16:28].mean() / 8) for frame in result.images]


def ffmpeg(*args, **options):
    subprocess.run(["ffmpeg", "-v", "error", *map(str, args)], check=True, **options)


def make(path, *options, frames=None):
    frames = numbered_frames() if frames is None else frames
    _, height, width, channels = frames.shape
    layout = ["-pix_fmt", "rgba" if channels == 4 else "rgb24", "-s", f"{width}x{height}"]
    options = ["-threads", 2, *options]  # else the file would depend on the number of cores
    ffmpeg("-f", "rawvideo", *layout, "-r", 25, "-i", "-", *options, path, input=frames.tobytes())
    return path


def with_matrix(content, a, b, c, d):
    """Sets the track's display matrix, which shows the stored (x, y) at (a x + c y, b x + d y)."""
    start = content.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return content[:start] + matrix + content[start + 36 :]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", H264),
        ("fragmented.mp4", [*H264, "-movflags", "frag_keyframe+empty_moov"]),
        ("late.mkv", [*H264, "-output_ts_offset", "100"]),
        ("a.ts", H264),
        ("a.avi", H264),
        ("a.mpg", ["-q:v", "2"]),
        ("a.webm", ["-c:v", "libvpx", "-auto-alt-ref", "1"]),
    ],
)
def test_frames_and_times_in_each_container(media, name, options):
    result = media.video(make(media.folder / name, *options), "0,1,13,13,28")
    assert numbers_of(result) == [0, 1, 13, 13, 28]
    assert result.facts["size"] == [HEIGHT, WIDTH]
    assert_allclose(result.facts["times"], np.arange(COUNT) / 25, atol=1e-9)
    assert_allclose([result.facts["duration"], result.facts["fps"]], [COUNT / 25, 25])


def test_a_phone_video_is_upright_with_its_real_times(media):
    content = make(media.folder / "phone.mp4", *QUICKENING, *H264).read_bytes()
    result = media.video(with_matrix(content, 0, 1, -1, 0))
    assert numbers_of(result) == list(range(COUNT))
    assert result.facts["size"] == [WIDTH, HEIGHT]
    assert_allclose(result.facts["times"], QUICKENING_TIMES, atol=1e-9)
    red, green, _ = result.images[5][2, -3]
    assert red > 200
    assert green < 50


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((1, 0, 0, 1), lambda frame: frame),
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
    ],
)
def test_every_display_matrix(media, matrix, turn):
    content = with_matrix(make(media.folder / "a.mov", *LOSSLESS).read_bytes(), *matrix)
    assert_array_equal(media.video(content, "7").image, turn(numbered_frames()[7]))


def test_an_edit_list_hides_frames(media):
    ffmpeg("-ss", 0.2, "-i", make(media.folder / "a.mp4", *H264), "-c", "copy", media.folder / "cut.mp4")
    result = media.video(media.folder / "cut.mp4")
    assert numbers_of(result) == list(range(5, COUNT))
    assert_allclose(result.facts["times"], np.arange(COUNT - 5) / 25, atol=1e-9)


def test_wide_pixels_are_made_square(media):
    result = media.video(make(media.folder / "a.mp4", "-vf", "setsar=2", *H264), "3")
    assert result.image.shape == (HEIGHT, 2 * WIDTH, 3)


def test_the_colour_matrix_tag_is_followed(media):
    frames = np.full((2, 16, 16, 3), (30, 200, 90), np.uint8)
    options = ["-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709", "-qp", "0"]
    result = media.video(make(media.folder / "a.mp4", *options, frames=frames), "0")
    assert largest_difference(result.image, frames[0]) <= 2  # read as BT.601, green is 22 off


def test_the_most_frames_that_can_be_chosen(media):
    frames = np.random.default_rng(0).integers(0, 256, (4100, 2, 2, 3), np.uint8)
    result = media.video(make(media.folder / "a.mov", "-c:v", "rawvideo", frames=frames))
    assert result.error is None
    assert_array_equal(result.images, frames[:4096])


@pytest.mark.parametrize(("form", "mode"), [("GIF", "P"), ("PNG", "RGBA")])
def test_an_animation_is_a_video(media, form, mode):
    first, *others = (noise(mode, seed=seed) for seed in range(3))
    content = encode(first, form, save_all=True, append_images=others, duration=[100, 500, 200], loop=0)
    result = media.video(content)
    assert_allclose([*result.facts["times"], result.facts["duration"]], [0, 0.1, 0.6, 0.8])
    assert_array_equal(result.images, [pillow_pixels(content, frame) for frame in range(3)])
    assert "truncated" in media.video(content[:-200]).error


def test_transparent_webm_is_over_white(media):
    frames = np.zeros((2, 16, 16, 4), np.uint8)
    frames[:, :8, :, 3] = 255
    path = make(media.folder / "a.webm", "-pix_fmt", "yuva420p", "-lossless", "1", frames=frames)
    assert_array_equal(media.video(path, "1").image, 255 - frames[1, ..., [3, 3, 3]].transpose(1, 2, 0))


def test_awkward_names_and_data_urls(media):
    content = make(media.folder / "a.mp4", *H264).read_bytes()  # its index comes last, so it must seek
    name = "-i concat:é 'a' %d;$(b).txt"
    (media.folder / name).write_bytes(content)
    url = "data:video/webm;base64," + base64.b64encode(content).decode()
    results = media.run("video", "29", name, url, cwd=media.folder)
    assert [numbers_of(result) for result in results] == [[29], [29]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", H264),
        ("streaming.mp4", [*H264, "-movflags", "faststart"]),
        ("a.mkv", H264),
        ("a.avi", H264),
        ("a.flv", H264),
        ("a.mpg", []),
        ("a.ogv", []),
        ("a.wmv", []),
        ("a.ts", H264),
    ],
)
def test_a_truncated_video_is_an_error(media, name, options):
    content = make(media.folder / name, *options).read_bytes()
    cuts = [media.save(content[: len(content) * tenths // 10 | 1]) for tenths in (5, 9)]
    for path, result in zip(cuts, media.run("video", "0", *cuts), strict=True):
        assert f"{path}: the video is truncated or corrupt" in (result.error or "")


def test_damage_after_the_chosen_frames_is_an_error(media):
    content = make(media.folder / "a.mp4", *H264).read_bytes()
    hole = content.index(b"moov") - 600
    assert "corrupt" in media.video(content[:hole] + bytes(400) + content[hole + 400 :], "0").error


def test_a_playlist_is_refused(media):
    clip = make(media.folder / "a.ts", *H264)
    playlists = [
        f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.2,\n{clip}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.ts\n",
    ]
    paths = [media.save(text.encode()) for text in playlists]
    for result in media.run("video", "0", *paths) + media.decode_all(paths):
        assert "not that of a supported" in result.error
        assert not result.images


def test_wrong_input_says_what_it_is(media):
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", media.folder / "sound.mp4")
    assert "no video stream" in media.video(media.folder / "sound.mp4").error
    assert "give it as an image" in media.video(encode(noise(), "JPEG")).error
    assert "not among its 30" in media.video(make(media.folder / "a.mp4", *H264), "30").error
