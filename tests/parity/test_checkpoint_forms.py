"""However a checkpoint was saved, it gives the same bits."""

from functools import cache

import pytest

from parity.cases import image, text
from support import media
from support.checkpoints import EXPERT_LAYOUTS
from support.families import FAMILIES


def other_forms():
    """Options that differ from the published form, each alone."""
    for name, family in FAMILIES.items():
        for spelling in family.spellings[1:]:
            yield name, {"spelling": spelling}
        if family.vision:
            yield name, {"naming": "old" if family.is_qwen3 else "new"}
    for name in ("qwen2_5_vl", "qwen3_vl_moe", "llama"):
        yield from ((name, options) for options in ({"dtype": "f16"}, {"dtype": "f32"}, {"shards": 3}))
    yield from (("qwen3_vl_moe", {"experts": layout}) for layout in EXPERT_LAYOUTS[1:])


@pytest.fixture(scope="module")
def answers(qvl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    picture = media.write_picture(folder / "picture.png", 150, 70)
    frames = media.write_frames(folder, media.draw_frames(60, 90, 4))
    parts = [image(picture), text("and"), {"type": "video", "video": frames}]

    @cache
    def in_both_modes(model, has_tower):
        request = {
            "messages": [{"role": "user", "content": parts if has_tower else "What colour is the light?"}],
            "max_tokens": 3,
            "seed": 1,
            "prompt_logprobs": 1,
            "logprobs": True,
        }
        replies = [qvl.batch(model, [request], "--dtype", mode)[0] for mode in ("auto", "float32")]
        return [(reply["prompt_logprobs"], reply["choices"]) for reply in replies]

    return in_both_modes


@pytest.mark.parametrize(("family", "options"), list(other_forms()), ids=str)
def test_same_bits_as_the_published_form(answers, checkpoint, family, options):
    has_tower = bool(FAMILIES[family].vision)
    assert answers(checkpoint(family, **options), has_tower) == answers(checkpoint(family), has_tower)
