import io
import json

import numpy as np
import pytest
from chat_page import emitting, saying
from PIL import Image, ImageOps
from playwright.sync_api import expect

from support.media import draw_frames, draw_picture, write_clip, write_picture

BOX = [0.1, 0.25, 0.5, 0.75]
BOX_REPLY = saying('[{"bbox_2d": [100, 250, 500, 750], "label": "cat"}]')


def assert_marks(chat, expected):
    assert chat.marks() == [[label, pytest.approx(place, abs=0.003)] for label, place in expected]


@pytest.fixture
def picture(tmp_path):
    return write_picture(tmp_path / "cat.png", 300, 200)


def test_qwen3_vl_marks_are_per_mille_and_a_cut_off_list_keeps_its_finished_ones(chat, picture):
    chat.attach(picture)
    reply = """A 5" cat {sic}: {"bbox_2d": [100, 250, 500, 750], "label": "a \\"}\\" <b>", "more": {"age": 3}}
        ```json
        [{"label": "nose", "point_2d": [900, 40]}, {"bbox_2d": [1200, 900, 600, -5]},
         {"bbox_2d": [1, 2, 3], "label": "short"}, {"point_2d": ["x", null]}, {"bbox_2d": [1, 2, 3, 4"""
    chat.ask("Where?", saying(reply))
    assert_marks(chat, [('a "}" <b>', BOX), ("nose", [0.9, 0.04] * 2), ("", [0.6, 0, 1, 0.9])])
    expect(chat.reply.locator(".mark").first).to_contain_text("box from (30, 50) to (150, 150)")
    expect(chat.reply.locator("figcaption")).to_contain_text("2 boxes and 1 point")


def test_qwen2_5_vl_marks_are_pixels_of_the_resized_picture(open_chat, tmp_path):
    chat = open_chat("qwen2_5_vl")
    chat.set({"Pixel limit": str(280 * 140)})
    chat.attach(write_picture(tmp_path / "wide.png", 1120, 560))
    box = json.dumps([{"bbox_2d": [28, 35, 140, 105], "label": "cat"}])
    chat.ask("Where?", saying(box + '<points x1="70" y1="14" x2="210.0" y2="70" alt="eyes">eyes</points>'))
    assert_marks(chat, [("cat", BOX), ("eyes", [0.25, 0.1] * 2), ("eyes", [0.75, 0.5] * 2)])


def test_qwen2_vl_marks_are_between_special_tokens(open_chat, picture):
    chat = open_chat("qwen2_vl")
    chat.attach(picture)
    reply = (
        "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,250),(500,750)<|box_end|>"
        "<|box_start|>(600,100)<|box_end|> and <|object_ref_start|>sign<|object_ref_end|>"
        "<|quad_start|>(10,20),(300,10),(310,200),(20,210)<|quad_end|>"
    )
    chat.ask("Where?", saying(reply))
    assert_marks(chat, [("cat", BOX), ("cat", [0.6, 0.1] * 2), ("sign", [0.01, 0.01, 0.31, 0.21])])
    chat.button("New chat").click()
    chat.attach(picture)
    chat.ask("Where?", emitting("<|box_start|>", *"(9,7)", "<|box_end|>"))
    assert_marks(chat, [("", [0.009, 0.007] * 2)])


@pytest.mark.parametrize(("suffix", "orientations"), [("jpg", [6]), ("png", [7]), ("webp", range(2, 9))])
def test_marks_are_drawn_on_the_upright_picture(chat, tmp_path, suffix, orientations):
    files = [tmp_path / f"{orientation}.{suffix}" for orientation in orientations]
    for orientation, file in zip(orientations, files, strict=True):
        exif = Image.Exif()
        exif[0x0112] = orientation
        draw_picture(150, 100).save(file, exif=exif)
    chat.attach(*files)
    chat.ask("Where?", BOX_REPLY)
    for file in files:
        if len(files) > 1:
            chat.page.get_by_label("Picture to draw on").select_option(file.name)
        image = chat.reply.get_by_role("img", name=file.name)
        image.evaluate("image => image.decode()")
        shown = Image.open(io.BytesIO(image.screenshot())).convert("RGB")
        upright = ImageOps.exif_transpose(Image.open(file))
        assert shown.width / shown.height == pytest.approx(upright.width / upright.height, rel=0.01)
        # The mark and resampling add a few levels; any other turn or flip adds over 60.
        assert np.abs(np.asarray(shown.resize(upright.size), int) - np.asarray(upright)).mean() < 12
        assert_marks(chat, [("cat", BOX)])


def test_marks_go_on_the_latest_picture_or_page_and_never_on_video(chat, picture, tmp_path):
    chat.attach(picture)
    chat.ask("Look.", saying("Yes."))
    expect(chat.page.get_by_role("figure")).to_have_count(0)
    chat.ask("Where?", BOX_REPLY)
    expect(chat.reply.get_by_role("img", name="cat.png")).to_be_visible()

    first, second = draw_frames(60, 90, 2)
    first.save(tmp_path / "two.pdf", save_all=True, append_images=[second])
    chat.attach(tmp_path / "two.pdf")
    chat.ask("And here?", BOX_REPLY)
    expect(chat.reply.get_by_label("Picture to draw on")).to_have_value("two.pdf, page 2")
    expect(chat.reply.get_by_text("the page is blank")).to_be_visible()

    chat.attach(write_clip(tmp_path / "clip.mkv", draw_frames(64, 64, 4), 2))
    chat.ask("And here?", BOX_REPLY)
    expect(chat.reply.get_by_role("figure")).to_have_count(0)
