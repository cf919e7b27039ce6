import re
from mimetypes import guess_type

from chat_page import ENDLESS, emitting, saying
from playwright.sync_api import expect

from support.media import H264, draw_frames, write_clip, write_picture


def user(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def test_a_follow_up_carries_the_history_and_new_chat_drops_it(chat):
    question = "Tell me of this. " * 12 + "Now."
    chat.ask(question, saying("Héllo, 世界"))
    expect(chat.answer).to_have_text("Héllo, 世界")
    expect(chat.page.get_by_role("status")).to_have_text("Héllo, 世界")
    chat.ask("More", saying("No."))
    history = [user(question), {"role": "assistant", "content": "Héllo, 世界"}, user("More")]
    assert chat.requests[-1]["messages"] == history
    expect(chat.reply.get_by_label("Speed")).to_contain_text(
        re.compile(r"\d m?s to first token\d+ prompt tokens \([1-9]\d* cached\)\d+ reply tokens")
    )
    chat.button("New chat").click()
    chat.ask("Again", saying("Yes."))
    assert chat.requests[-1]["messages"] == [user("Again")]
    expect(chat.turns).to_have_count(1)


def test_markup_stays_text(chat):
    markup = '<img src="icon.svg"> <b>bold</b> &amp; [link](/health)'
    chat.ask(markup, saying(markup))
    expect(chat.turns.get_by_text(markup)).to_have_count(2)
    expect(chat.turns.locator("img, b, a")).to_have_count(0)


def test_reasoning_is_folded(chat):
    chat.ask("Hi", emitting("<think>", "red", "</think>", "blue"))
    expect(chat.answer).to_have_text("blue")
    expect(chat.reply.get_by_text("red", exact=True)).to_be_hidden()
    chat.reply.get_by_text("Reasoning").press("Enter")
    expect(chat.reply.get_by_text("red", exact=True)).to_be_visible()


def test_settings_outlive_a_reload_and_a_cut_off_reply_says_so(chat):
    chat.set({"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "5"})
    chat.page.reload()
    chat.ask("Hi", ENDLESS)
    expect(chat.answer).to_have_text("aaaaa")
    expect(chat.notes).to_contain_text(["cut off at 5 tokens"])
    assert chat.requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert chat.requests[0]["temperature"] == 0


def test_stop_keeps_what_was_written_and_new_chat_ends_a_stream(chat):
    chat.send("Go on", ENDLESS)
    expect(chat.reply.get_by_label("Speed")).to_contain_text("tokens/s")
    chat.page.keyboard.press("Escape")
    expect(chat.notes).to_have_text(["Stopped."])
    written = chat.answer.inner_text()
    chat.send("More", ENDLESS)
    expect(chat.answer).to_contain_text("aa")
    assert chat.requests[-1]["messages"][1] == {"role": "assistant", "content": written}
    chat.button("New chat").click()
    expect(chat.button("Send")).to_be_visible()
    expect(chat.turns).to_have_count(0)
    expect(chat.draft).to_be_empty()


def test_the_picker_chooses_an_adapter(chat):
    picker = chat.page.get_by_label("Model or adapter")
    expect(picker.get_by_role("option")).to_have_text(["tiny", "pirate"])
    picker.select_option("pirate")
    chat.ask("Hi", saying("Arr"))
    assert chat.requests[0]["model"] == "pirate"
    expect(chat.reply.get_by_role("heading")).to_have_text("pirate")


def test_files_are_picked_pasted_and_dropped(chat, tmp_path):
    picture = write_picture(tmp_path / "picked.png", 256, 256)
    clip = write_clip(tmp_path / "clip.mp4", draw_frames(64, 64, 4), 2, H264)
    chat.attach(picture, write_picture(tmp_path / "unwanted.png", 32, 32))
    chat.button("Remove unwanted.png").click()
    for event, file, name in ("paste", picture, "pasted.png"), ("drop", clip, "dropped.mp4"):
        chat.draft.evaluate(
            """(draft, [type, bytes, name, mime]) => {
                const data = new DataTransfer();
                data.items.add(new File([new Uint8Array(bytes)], name, {type: mime}));
                const Event = type == "drop" ? DragEvent : ClipboardEvent;
                const options = {bubbles: true, dataTransfer: data, clipboardData: data};
                draft.dispatchEvent(new Event(type, options));
            }""",
            [event, list(file.read_bytes()), name, guess_type(name)[0]],
        )
    expect(chat.tray).to_have_text(["picked.png", "pasted.png", "dropped.mp4"])
    chat.ask("", saying("Three."))
    expect(chat.turns.locator(".facts")).to_contain_text(["256 × 256", "256 × 256", "4 frames"])
    expect(chat.turns.locator("img, video[controls]")).to_have_count(3)
    # The pixel limit stays off the video, whose own budget it would replace.
    (request,) = chat.requests
    assert "mm_processor_kwargs" not in request
    assert [part.get("max_pixels") for part in request["messages"][0]["content"]] == [1048576, 1048576, None]


def test_a_large_picture_is_shrunk_and_the_page_says_so_once(chat, tmp_path):
    chat.attach(
        write_picture(tmp_path / "large.jpg", 1500, 1000), write_picture(tmp_path / "fits.png", 300, 270)
    )
    chat.ask("Look.", saying("Yes."))
    assert chat.requests[0]["mm_processor_kwargs"] == {"max_pixels": 1048576}
    expect(chat.notes).to_have_text([re.compile("large.jpg was shrunk from 1500 × 1000 to 1248 × 832")])
    chat.ask("Again.", saying("Yes."))
    expect(chat.notes).to_have_count(0)


def test_the_default_never_raises_the_servers_pixel_limit(open_chat, tmp_path):
    chat = open_chat("qwen2_vl", "--max-pixels", 280 * 140)
    chat.attach(write_picture(tmp_path / "wide.png", 1120, 560))
    chat.ask("Look.", saying("Yes."))
    expect(chat.notes).to_contain_text(["to 280 × 140"])


def test_an_error_loses_neither_text_nor_files(chat, tmp_path):
    picture = write_picture(tmp_path / "good.png", 64, 64)
    (tmp_path / "torn.png").write_bytes(picture.read_bytes()[:200])
    chat.attach(picture, tmp_path / "torn.png")
    chat.send("What are these?", saying("Fine."))
    expect(chat.error).to_contain_text("torn.png: the PNG is truncated")
    expect(chat.draft).to_have_value("What are these?")
    expect(chat.tray).to_have_text(["good.png", "torn.png"])
    expect(chat.turns).to_have_count(0)
    chat.button("Remove torn.png").click()
    chat.button("Send").click()
    expect(chat.answer).to_have_text("Fine.")
    expect(chat.error).to_be_hidden()


def test_a_narrow_screen_never_scrolls_sideways(chat, tmp_path):
    chat.page.set_viewport_size({"width": 320, "height": 568})
    chat.attach(write_picture(tmp_path / f"{'long' * 30}.png", 600, 100))
    chat.ask("w" * 200, saying(f'{{"bbox_2d": [590, 0, 1000, 900], "label": "{"w" * 100}"}}'))
    for part in "header", "#scroller", "#dock":
        assert chat.page.locator(part).evaluate("part => part.scrollWidth") <= 320
