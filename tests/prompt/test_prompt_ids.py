"""Token ids that run as given, and position tables worked out from the definition."""

import numpy as np
import pytest

from prompt.prompting import (
    END,
    IMAGE_PAD,
    QWEN2,
    QWEN3,
    QWEN25,
    START,
    TEXT_ONLY,
    VIDEO_PAD,
    ask,
    encode,
    image,
    video,
)
from support.media import write_picture
from support.vocabulary import EMBEDDING_ROWS

A = ord("a")
UNLIMITED = {"min_pixels": 1}


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    """Grids of 2 x 3 and 1 x 2 tokens in every family."""
    write_picture(tmp_path / "six.png", 90, 60)
    write_picture(tmp_path / "two.png", 60, 30)


def given(*ids, **media):
    return {"prompt_token_ids": list(ids), "mm_processor_kwargs": UNLIMITED, **media}


def counting(start, stop):
    return [(position,) * 3 for position in range(start, stop)]


@pytest.mark.parametrize("family", [QWEN2, QWEN25, QWEN3])
def test_positions_of_pictures(prompter, family):
    table = prompter.build(family, given(A, IMAGE_PAD, A, IMAGE_PAD, images=["six.png", "two.png"]))
    assert table.positions == [
        (0, 0, 0),
        *[(1, 1, 1), (1, 1, 2), (1, 1, 3), (1, 2, 1), (1, 2, 2), (1, 2, 3)],
        (4, 4, 4),
        *[(5, 5, 5), (5, 5, 6)],
    ]
    assert table.next_position == 7


@pytest.mark.parametrize(("family", "times"), [(QWEN2, (1, 2, 3)), (QWEN25, (1, 3, 6))])
def test_text_resumes_after_the_largest_position_of_a_video(prompter, family, times):
    clip = {"video": ["two.png"] * 6, "fps": 1.6}  # 1.25 seconds a pair: 2.5 positions
    table = prompter.build(family, given(A, VIDEO_PAD, A, videos=[clip]))
    rows = [(time, 1, width) for time in times for width in (1, 2)]
    assert table.positions == [(0, 0, 0), *rows, *counting(times[-1] + 1, times[-1] + 2)]


def test_each_pair_is_placed_like_a_picture_after_its_timestamp(prompter):
    table = prompter.build(QWEN3, given(START, VIDEO_PAD, END, videos=[{"video": ["six.png"] * 4, "fps": 1}]))
    stamps = [encode(f"<{time} seconds>") for time in (0.5, 2.5)]
    assert table.ids == [token for stamp in stamps for token in [*stamp, START, *[VIDEO_PAD] * 6, END]]
    assert list(map(len, stamps)) == [6, 6]
    first, second = ([(at, at + y, at + x) for y in range(2) for x in range(3)] for at in (7, 18))
    assert table.positions == [*counting(0, 7), *first, *counting(10, 18), *second, (21, 21, 21)]


def test_ids_that_would_merge_run_as_given(prompter):
    letters = list(b"the picture")
    assert len(encode("the picture")) == 2
    table = prompter.build(QWEN3, given(*letters, START, IMAGE_PAD, END, *letters, images=["two.png"]))
    assert table.ids == [*letters, START, IMAGE_PAD, IMAGE_PAD, END, *letters]


@pytest.mark.parametrize("family", [QWEN25, QWEN3])
def test_the_ids_of_a_prompt_give_that_prompt_again(prompter, family):
    clip, pictures = video(["six.png"] * 3, fps=1), [image("two.png"), image("six.png")]
    chat = prompter.build(
        family, ask(pictures[0], clip, "and", pictures[1], clip, mm_processor_kwargs=UNLIMITED)
    )
    again = prompter.build(family, given(*chat.ids, images=pictures, videos=[clip, clip]))
    assert np.array_equal(again.rows, chat.rows)
    assert again.digests == chat.digests


@pytest.mark.parametrize(
    "pads", [[IMAGE_PAD] * 2, [IMAGE_PAD] * 8, [IMAGE_PAD] * 7, [IMAGE_PAD, A, *[IMAGE_PAD] * 2]]
)
def test_each_item_may_be_expanded_or_not(prompter, pads):
    table = prompter.build(QWEN3, given(*pads, images=["six.png", "two.png"]))
    assert [media for media in table.rows[:, 4] if media >= 0] == [0] * 6 + [1] * 2


def test_ids_need_no_template(prompter):
    ids = [0, A, IMAGE_PAD, EMBEDDING_ROWS - 1]
    assert prompter.build(TEXT_ONLY, given(*ids), template="").ids == ids


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (given(), "prompt_token_ids: expected an array"),
        (given(A, -1), "prompt_token_ids[1]: expected an id"),
        (given(EMBEDDING_ROWS), "prompt_token_ids[0]: expected an id"),
        (given(1.5), "prompt_token_ids[0]: expected an id"),
        (given(A, IMAGE_PAD), "prompt_token_ids[1]: no image is left"),
        (given(A, images=["six.png"]), "for 0 of the 1 images"),
        (given(*[IMAGE_PAD] * 5, images=["six.png"]), "image 0 needs 6 pads here, not 5"),
        (given(*[IMAGE_PAD] * 7, images=["six.png"]), "prompt_token_ids[6]: no image is left"),
        (given(*[VIDEO_PAD] * 6, videos=[["six.png"] * 4]), "for 0 of the 1 videos"),
        (given(A) | ask("x"), "messages: it has no place"),
    ],
)
def test_ids_and_media_must_agree(prompter, request_, message):
    assert message in prompter.error(QWEN3, request_)
