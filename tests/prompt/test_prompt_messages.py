"""Messages in each of their spellings, control tokens, and what templates would lose."""

import base64
import json

import jinja2
import pytest

from prompt.prompting import IMAGE_PAD, QWEN2, QWEN3, TEXT_ONLY, ask, encode, image, text, user, video
from support.media import write_picture
from support.vocabulary import CHAT_TEMPLATE, TOKEN_IDS

PICTURE = "<|vision_start|><|image_pad|>×64<|vision_end|>"
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"b":1,"a":"é"}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
# Reads only strings, and every field of a message.
TOOL_TEMPLATE = (
    "{{ note }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}:{{ m.reasoning_content }}{{ '|' + m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}"
)


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    write_picture(tmp_path / "a.png", 256, 256)
    write_picture(tmp_path / "b.png", 512, 128, variant=1)


def turn(content):
    return f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"


def test_parts_keep_their_order(prompter):
    request = ask(text("this is"), image("a.png"), text(" and that"), image("b.png", max_pixels=16384))
    table = prompter.build(QWEN3, request)
    rendered = jinja2.Template(CHAT_TEMPLATE, trim_blocks=True, lstrip_blocks=True).render(
        **request, add_generation_prompt=True
    )
    before, between, after = rendered.split("<|image_pad|>")
    assert table.ids == encode(before + "<|image_pad|>" * 64 + between + "<|image_pad|>" * 16 + after)
    pads = table.rows[:, 0] == IMAGE_PAD
    assert table.rows[pads, 4:].tolist() == [[0, i] for i in range(64)] + [[1, i] for i in range(16)]
    assert (table.rows[~pads, 4:] == [-1, 0]).all()
    assert [(entry["source"], entry["field"]) for entry in table.media] == [
        ("a.png", "messages[0].content[1]"),
        ("b.png", "messages[0].content[3]"),
    ]


def test_every_spelling_of_a_picture_gives_one_prompt(prompter, tmp_path):
    payload = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    url = "data:image/png;base64," + payload
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": "a.png"},
        {"type": "image", "url": (tmp_path / "a.png").as_uri()},
        {"type": "image", "path": "a.png", "text": None},
        {"type": "image", "base64": payload},
        {"type": "image", "base64": url},
        {"image": "a.png"},
    ]
    requests = [ask(part, "what") for part in parts] + [
        {"messages": [{"role": "user", "content": "<image>what"}], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": "what"}], "image": "a.png"},
        ask({"text": "<image>what", "image": None}, images=[{"path": "a.png", "bytes": None}]),
    ]
    tables = [prompter.build(QWEN3, request) for request in requests]
    assert {table.text for table in tables} == {turn(PICTURE + "what")}
    assert len({table.digests[0] for table in tables}) == 1


def test_markers_take_side_media_in_order_across_turns(prompter):
    messages = [
        {"role": "user", "content": "is <image> in <video>"},
        {"role": "assistant", "content": "no"},
        user(image("a.png"), text("or <image>")),
    ]
    table = prompter.build(QWEN2, {"messages": messages, "images": ["b.png", "a.png"], "videos": [["a.png"]]})
    fields = [entry["field"] for entry in table.media]
    assert fields == ["images[0]", "videos[0]", "messages[2].content[0]", "images[1]"]


def test_unmarked_media_open_the_first_user_message(prompter):
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}, user("r")]
    table = prompter.build(QWEN2, {"messages": messages, "images": ["a.png"], "video": ["a.png", "a.png"]})
    spans = "".join(f"<|vision_start|><|{kind}_pad|>×81<|vision_end|>" for kind in ("video", "image"))
    assert table.text.startswith(f"<|im_start|>system\ns<|im_end|>\n<|im_start|>user\n{spans}q<|im_end|>")


def test_a_marker_without_side_media_is_text(prompter):
    table = prompter.build(QWEN3, ask("<image> <video>", image("a.png"), images=[]))
    assert table.text == turn("<image> <video>" + PICTURE)


@pytest.mark.parametrize(
    "name", ["im_end", "im_start", "endoftext", "vision_start", "vision_end", "image_pad", "video_pad"]
)
def test_spelled_control_tokens_stay_text(prompter, name):
    spelled = f"<|{name}|>"
    media = [image("a.png"), video(["a.png"] * 2, fps=2)]
    plain = prompter.build(QWEN3, ask("", *media))
    table = prompter.build(QWEN3, ask(spelled, spelled[:4], spelled[4:], *media))
    # Nothing in the test vocabulary merges with "<|" or "|>".
    as_text = [token for piece in ("<|", name, "|>") for token in encode(piece)]
    assert table.ids == plain.ids[:3] + as_text * 2 + plain.ids[3:]


def test_a_spelled_video_does_not_take_the_timestamps(prompter):
    spelled = "<|vision_start|><|video_pad|><|vision_end|>"
    table = prompter.build(QWEN3, ask(spelled, video(["a.png"] * 2, fps=1)))
    assert table.text == turn(f"{spelled}<0.5 seconds><|vision_start|><|video_pad|>×64<|vision_end|>")


def test_control_tokens_stay_text_in_tools_calls_and_variables(prompter):
    spelled = "<|endoftext|>"
    call = {"function": {"name": spelled, "arguments": json.dumps({spelled: spelled})}}
    request = {
        "messages": [{"role": "assistant", "reasoning_content": spelled, "tool_calls": [call]}],
        "tools": [{"description": spelled}],
        "chat_template_kwargs": {"note": spelled},
    }
    table = prompter.build(QWEN3, request, template=TOOL_TEMPLATE)
    assert table.text.count(spelled) == 6
    assert TOKEN_IDS[spelled] not in table.ids


def test_other_added_tokens_tokenize_as_usual(prompter):
    words = "<think><|box_start|>(1,2)<|box_end|><|object_ref_start|>\0"
    assert prompter.build(QWEN3, ask(words)).ids == encode(turn(words))


def test_a_conversation_with_tools(prompter):
    messages = [
        {"role": "developer", "content": "rules"},
        user(text("one"), text("two")),
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": [text("3")]},
    ]
    table = prompter.build(TEXT_ONLY, {"messages": messages, "tools": TOOLS}, template=TOOL_TEMPLATE)
    turns = ["system:|rules", "user:|one\ntwo", 'assistant:hm|add{"b": 1, "a": "é"}', "tool:|3"]
    assert table.text == json.dumps(TOOLS) + "".join(f"<|im_start|>{words}<|im_end|>" for words in turns)
    assert table.positions == [(i, i, i) for i in range(table.next_position)]


@pytest.mark.parametrize("content", ["it is ", [text("it "), text("is ")]])
def test_the_final_message_can_be_continued(prompter, content):
    request = {
        "messages": [user("q"), {"role": "assistant", "content": content}],
        "continue_final_message": True,
    }
    assert prompter.build(QWEN3, request).ids == encode(turn("q") + "it is ")


def test_continuing_follows_a_template_that_trims(prompter):
    request = {"messages": [{"role": "assistant", "content": " it is "}], "continue_final_message": True}
    template = "{% for m in messages %}{{ m.content | trim }}<|im_end|>{% endfor %}"
    assert prompter.build(QWEN3, request, template=template).text == "it is"


def test_the_generation_prompt_can_be_left_out(prompter):
    table = prompter.build(QWEN3, ask("q", add_generation_prompt=False))
    assert table.text == "<|im_start|>user\nq<|im_end|>\n"


def assistant(**fields):
    return {"messages": [{"role": "assistant", **fields}]}


@pytest.mark.parametrize(
    ("request_", "start", "cause"),
    [
        ({}, "messages:", "at least one"),
        ({"messages": ["hi"]}, "messages[0]:", "object"),
        ({"messages": [{"role": "human", "content": "x"}]}, "messages[0].role:", "not human"),
        ({"messages": [{"role": "user", "contents": "x"}]}, "messages[0]:", "missing"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content:", "string"),
        ({"messages": [{**user("x"), "images": ["a.png"]}]}, "messages[0].images:", "content"),
        ({"messages": [user("x"), user({"type": "input_audio"})]}, "messages[1].content[0]:", "input_audio"),
        (ask("x", {"type": "text"}), "messages[0].content[1]:", "expected"),
        (ask({**text("x"), "image": "a.png"}), "messages[0].content[0]:", '"image"'),
        (ask({"type": "image"}), "messages[0].content[0]:", "names no image"),
        (ask(image("a.png", url="b.png")), "messages[0].content[0]:", "both"),
        (ask(image("a.png\0b")), "messages[0].content[0]:", "NUL"),
        (ask(image("absent.png")), "messages[0].content[0]:", "absent.png"),
        (ask(image("a.png", zoom=2)), "messages[0].content[0]:", '"zoom"'),
        (ask(video([])), "messages[0].content[0]:", "empty"),
        (ask("<image><image>", images=["a.png"]), "images:", "2 <image> markers"),
        (ask("<image>", images=["a.png", "b.png"]), "images:", "1 <image> markers"),
        (ask("x", images=["a.png"], image="b.png"), "give", "not both"),
        (ask("x", images=["a.png", 7]), "images[1]:", "path or URL"),
        (assistant(content="x") | {"images": ["a.png"]}, "images:", "no user message"),
        (assistant(tool_calls=[{}]), "messages[0].tool_calls[0]:", "name"),
        (assistant(tool_calls=[{"name": "f", "arguments": "{"}]), "messages[0].tool_calls[0]:", "not JSON"),
        (ask("x", tools={}), "tools:", "array"),
        (ask("x", add_generation_prompt=1), "add_generation_prompt:", "true or false"),
        (ask("x", add_generation_prompt=True, continue_final_message=True), "add_generation", "both"),
        (ask(image("a.png"), continue_final_message=True), "continue_final_message:", "end in text"),
        (ask("x", chat_template_kwargs={"messages": []}), "chat_template_kwargs.messages:", "request"),
        (ask("x", mm_processor_kwargs={"do_resize": False}), "mm_processor_kwargs:", '"do_resize"'),
        (ask("x", mm_processor_kwargs={"max_pixels": "9"}), "mm_processor_kwargs:", "whole number"),
        (ask("x", mm_processor_kwargs={"size": {"height": 9}}), "mm_processor_kwargs:", "longest_edge"),
        (ask("x", mm_processor_kwargs={"fps": 0}), "mm_processor_kwargs:", "fps"),
        (ask("x", mm_processor_kwargs={"fps": 1, "num_frames": 2}), "mm_processor_kwargs:", "not both"),
        (ask("x", mm_processor_kwargs={"min_pixels": 9, "max_pixels": 8}), "mm_processor_kwargs:", "above"),
    ],
)
def test_errors_name_the_field(prompter, request_, start, cause):
    message = prompter.error(QWEN3, request_)
    assert message.startswith(start)
    assert cause in message


def test_a_text_model_refuses_media(prompter):
    assert "content[1]: this qwen3 model reads only text" in prompter.error(
        TEXT_ONLY, ask("x", image("a.png"))
    )


def test_a_model_without_a_template_says_so(prompter):
    assert "no chat template" in prompter.error(TEXT_ONLY, ask("x"), template="")


# Shows only a first system message, and only a user's pictures.
CHOOSY_TEMPLATE = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}{% for part in m.content %}"
    "{% if part.type == 'image' and m.role == 'user' %}<|image_pad|>{% endif %}{{ part.text }}"
    "{% endfor %}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("request_", "start"),
    [
        (
            {"messages": [{**user(image("a.png")), "role": "system"}, user(image("b.png"))]},
            "messages[0].content:",
        ),
        (
            {"messages": [user(image("a.png")), {**user(image("b.png")), "role": "tool"}]},
            "messages[1].content:",
        ),
        ({"messages": [user("x"), {**user("x"), "role": "developer"}]}, "messages[1]:"),
        (ask(image("a.png"), video(["a.png"])), "messages[0].content:"),
        ({"messages": [user("x"), {**user(), "tool_calls": [CALL]}]}, "messages[1].tool_calls:"),
        (ask("x", tools=TOOLS), "tools:"),
    ],
)
def test_what_the_template_would_drop_is_an_error(prompter, request_, start):
    assert prompter.error(QWEN3, request_, template=CHOOSY_TEMPLATE).startswith(
        f"{start} this model's chat template leaves"
    )


def test_a_pad_that_no_picture_fills_is_an_error(prompter):
    assert "1 image pads where 0" in prompter.error(
        QWEN3, ask("x"), template="<|image_pad|>" + CHOOSY_TEMPLATE
    )


def test_the_token_limit_is_exact(prompter):
    request = ask(image("a.png"), "what")
    length = len(prompter.build(QWEN3, request).ids)
    assert len(prompter.build(QWEN3, request, max_tokens=length).ids) == length
    assert f"{length} tokens, past the limit of {length - 1}" in prompter.error(
        QWEN3, request, max_tokens=length - 1
    )
