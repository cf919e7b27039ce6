"""Sizes, token counts, pages and boxes."""

import shutil

import numpy as np
import pytest
from PIL import Image

from prompt.prompting import IMAGE_PAD, QWEN2, QWEN3, QWEN25, ask, image, resized
from support.media import draw_frames, draw_picture, write_clip, write_picture


def write_plain(path, width, height):
    Image.new("RGB", (width, height), "red").save(path, compress_level=1)
    return path


def write_pages(path, count):
    """Page n, from 1, is 64 n pixels wide and 64 high at 72 dpi."""
    first, *rest = (draw_picture(64 * page, 64) for page in range(1, count + 1))
    first.save(path, save_all=True, append_images=rest)
    return path


@pytest.mark.parametrize(
    ("family", "original", "options", "size", "tokens"),
    [
        (QWEN3, (1000, 1000), {}, (992, 992), 961),
        (QWEN25, (1000, 1000), {}, (1008, 1008), 1296),
        (QWEN3, (2000, 2000), {"max_pixels": 200000}, (416, 416), 169),
        (QWEN2, (2000, 2000), {"max_pixels": 200000}, (420, 420), 225),
        (QWEN3, (256, 1024), {}, (256, 1024), 256),
        (QWEN3, (1792, 2560), {}, (1792, 2560), 4480),
        (QWEN3, (336, 368), {}, (320, 384), 120),  # ties go to even
        (QWEN3, (100, 50), {}, (384, 192), 72),
        (QWEN3, (100, 100), {"min_pixels": 262144.0}, (512, 512), 256),
        (QWEN3, (600, 600), {"size": {"shortest_edge": 1024, "longest_edge": 20000}}, (128, 128), 16),
        (QWEN3, (1024, 1024), {"detail": "low"}, (512, 512), 256),
        # Below the checkpoint's minimum of 65,536.
        (QWEN3, (600, 600), {"max_pixels": 20000}, (128, 128), 16),
        (QWEN3, (100, 100), {"max_pixels": 20000}, (96, 96), 9),
    ],
)
def test_a_picture_is_resized_once(prompter, tmp_path, family, original, options, size, tokens):
    path = write_picture(tmp_path / "a.bmp", *original)
    table = prompter.build(family, ask(image(path), mm_processor_kwargs=options))
    assert resized(table.media[0]) == size
    assert table.media[0]["tokens"] == table.ids.count(IMAGE_PAD) == tokens
    assert np.array_equal(table.pixels[0][0], Image.open(path).resize(size, Image.Resampling.BICUBIC))


def test_a_part_overrides_the_request_which_overrides_the_defaults(prompter, tmp_path):
    path = write_plain(tmp_path / "a.png", 640, 640)
    parts = [image(path), image(path, max_pixels=64 * 64), image(path, min_pixels=1280 * 1280)]
    sizes = [
        [resized(entry)[0] for entry in prompter.build(QWEN3, request, max_pixels=160 * 160).media]
        for request in (ask(*parts), ask(*parts, mm_processor_kwargs={"max_pixels": 320 * 320}))
    ]
    assert sizes == [[160, 64, 1280], [320, 64, 1280]]


def test_the_digest_covers_pixels_and_shape(prompter, tmp_path):
    wide, tall = write_plain(tmp_path / "wide.png", 512, 128), write_plain(tmp_path / "tall.png", 128, 512)
    dotted = Image.open(wide)
    dotted.putpixel((511, 127), (254, 0, 0))
    dotted.save(tmp_path / "dotted.png")
    parts = [image(wide), image(tall), image("dotted.png"), image(wide, max_pixels=16384)]
    *digests, again = prompter.build(
        QWEN3, ask(*parts, image(write_plain(tmp_path / "b.bmp", 512, 128)))
    ).digests
    assert len(set(digests)) == 4
    assert again == digests[0]


def test_a_turned_photo_has_an_upright_grid(prompter, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    draw_picture(512, 256).save(tmp_path / "a.jpg", exif=exif)
    entry = prompter.build(QWEN3, ask(image("a.jpg"))).media[0]
    assert entry["original_size"] == entry["resized_size"] == {"width": 256, "height": 512}


@pytest.mark.parametrize("family", [QWEN2, QWEN25, QWEN3])
@pytest.mark.parametrize("max_pixels", [200000, 1048576])
def test_boxes_map_back_to_the_original(prompter, tmp_path, family, max_pixels):
    box = (600, 500, 2100, 1700)
    picture = Image.new("L", (3000, 2000))
    picture.paste(255, box)
    picture.save(tmp_path / "a.bmp")
    table = prompter.build(family, ask(image("a.bmp", max_pixels=max_pixels)))
    entry = table.media[0]
    assert entry["original_size"] == {"width": 3000, "height": 2000}

    # What a model that is right about the pixels it sees would write.
    seen = np.array(Image.fromarray(table.pixels[0][0, :, :, 0] > 127).getbbox(), float)
    assert entry["boxes"]["coordinates"] == ("resized_pixels" if family == QWEN25 else "per_mille")
    if family != QWEN25:
        seen *= 1000 / np.array(resized(entry) * 2)
    mapped = seen * ([entry["boxes"]["scale_x"], entry["boxes"]["scale_y"]] * 2)
    assert mapped == pytest.approx(box, abs=3000 / resized(entry)[0])


def test_notices_say_what_was_lost(prompter, tmp_path):
    write_plain(tmp_path / "large.png", 640, 640)
    first, *rest = draw_frames(250, 250, 3)
    first.save(tmp_path / "moving.gif", save_all=True, append_images=rest)
    first.save(tmp_path / "small.png")
    parts = map(image, ["large.png", "small.png", "moving.gif"])
    shrunk, animated = prompter.build(QWEN3, ask(*parts), max_pixels=320 * 320).notices
    assert "large.png was shrunk from 640 x 640 to 320 x 320" in shrunk
    assert "moving.gif is an animation of 3 frames" in animated


def test_a_sliver_is_refused_by_name(prompter, tmp_path):
    message = prompter.error(QWEN3, ask(image(write_plain(tmp_path / "a.png", 402, 2).name)))
    assert message.startswith("messages[0].content[0]: a.png: ")
    assert "200" in message


@pytest.mark.parametrize("name", ["a.pdf", "a.tiff"])
def test_each_page_is_a_picture(prompter, tmp_path, name):
    write_pages(tmp_path / name, 4)

    def pages(request, **defaults):
        table = prompter.build(QWEN2, request, dpi=72, **defaults)
        assert table.text.count("<|vision_start|>") == len(table.media)
        assert all(entry["original_size"]["width"] == 64 * entry["page"] for entry in table.media)
        return [entry["page"] for entry in table.media]

    assert pages(ask("<image>", images=[name])) == [1, 2, 3, 4]
    assert pages(ask(image(name)), pages="3-") == [3, 4]
    assert pages(ask(image(name, pages=2), image(name), mm_processor_kwargs={"pages": "1,4"}), pages="3") == [
        2,
        1,
        4,
    ]
    assert name in prompter.error(QWEN2, ask(image(name, pages=5)))


def test_dpi_sets_the_size_of_a_page(prompter, tmp_path):
    entry = prompter.build(QWEN2, ask(image(write_pages(tmp_path / "a.pdf", 1), dpi=144)), dpi=72).media[0]
    assert entry["original_size"] == {"width": 128, "height": 128}


def test_a_choice_of_pages_leaves_plain_pictures_alone(prompter, tmp_path):
    table = prompter.build(QWEN2, ask(image(write_plain(tmp_path / "a.png", 56, 56))), pages="2")
    assert "page" not in table.media[0]


def test_a_long_document_is_refused_at_the_first_page_that_does_not_fit(prompter, tmp_path):
    page = Image.new("1", (256, 256))
    page.save(tmp_path / "a.tiff", save_all=True, append_images=[page] * 99)
    message = prompter.error(QWEN3, ask(image("a.tiff")), max_tokens=200)
    assert "a.tiff, page 4 of 100" in message
    assert "limit of 200; choose fewer pages" in message


def test_a_long_pdf_is_refused_before_a_page_is_drawn(prompter, tmp_path, monkeypatch):
    page = Image.new("1", (256, 256))
    page.save(tmp_path / "a.pdf", save_all=True, append_images=[page] * 99)
    assert len(prompter.build(QWEN3, ask(image("a.pdf", pages="1,50,99")), dpi=72, max_tokens=230).media) == 3
    (tmp_path / "pdfinfo").symlink_to(shutil.which("pdfinfo"))
    monkeypatch.setenv("PATH", str(tmp_path))  # so there is no pdftoppm
    message = prompter.error(QWEN3, ask(image("a.pdf", pages="2,50-")), dpi=72, max_tokens=230)
    assert "a.pdf, page 52 of 100" in message
    assert "limit of 230; choose fewer pages" in message


def test_a_file_splits_into_parts(prompter, tmp_path):
    write_pages(tmp_path / "a.pdf", 3)
    write_plain(tmp_path / "a.png", 8, 8)
    write_clip(tmp_path / "a.mkv", draw_frames(32, 32, 2), 2)
    assert prompter.run(QWEN3, file="a.pdf", pages="2-") == [image("a.pdf", pages=2), image("a.pdf", pages=3)]
    assert prompter.run(QWEN3, file="a.png", pages="2-") == [image("a.png")]
    assert prompter.run(QWEN3, file="a.mkv") == [{"type": "video", "video": "a.mkv"}]
    assert "absent.png" in prompter.run(QWEN3, file="absent.png")["error"]
